"""A trace is reused only for a call that would have traced the same."""

import argparse
import contextvars
import copy
import dataclasses
import enum
import functools
import importlib
import itertools
import math
import numbers
import os
import pickle
import subprocess
import sys
import threading
from collections import OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Iterable
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

import labkit as lk
from labkit.harness.pickling import dumps
from tests.transfer import run

X = np.ones(2)
FACTOR = 2.0
THIS = sys.modules[__name__]


@dataclasses.dataclass
class Settings:
    scale: object


@dataclasses.dataclass(frozen=True)
class Frozen:
    scale: object


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: object


class Layer:
    def __init__(self, scale):
        self.scale = scale

    @property
    def gain(self):
        return self.scale

    def get(self):
        return self.gain

    def forward(self, x):
        return x * self.get()

    def __call__(self, x):
        return x * self.scale


class Derived(Layer):
    def forward(self, x):
        return super().forward(x)


class Mode(enum.IntEnum):
    ONE = 1
    TWO = 2


Pair = namedtuple("Pair", "scale shift")


def factor():
    return FACTOR


def times(x, *, by):
    return x * by.scale


def through_import(x):
    from os import environ

    return x * float(environ["SCALE"])


def in_cell():
    scale = 2.0

    def change(value):
        nonlocal scale
        scale = value

    return lambda x: x * scale, change


def in_attribute(owner, make):
    owner.scale = 2.0
    return make(owner), functools.partial(setattr, owner, "scale")


def in_item(container, key, make=None):
    function = make(container) if make else lambda x: x * float(container[key])
    return function, functools.partial(container.__setitem__, key)


def in_global(function):
    return function, functools.partial(setattr, THIS, "FACTOR")


def in_class():
    class Base:
        scale = 2.0

    class Child(Base):
        @classmethod
        def get(cls):
            return cls.scale

    return lambda x: x * Child().get(), functools.partial(setattr, Base, "scale")


def in_empty_slot():
    owner = Slotted(0)
    del owner.scale
    return lambda x: x * getattr(owner, "scale", 2.0), functools.partial(setattr, owner, "scale")


def in_replaced_method():
    layer = Layer(2.0)
    return layer.forward, lambda value: setattr(layer, "get", Layer(value).get)


def in_keywords():
    function = functools.partial(lambda x, *, by: x * by, by=2.0)
    return lambda x: function(x), functools.partial(function.keywords.__setitem__, "by")


def in_code():
    def helper():
        return 2.0

    return lambda x: x * helper(), lambda _: setattr(helper, "__code__", (lambda: 3.0).__code__)


def in_context():
    variable = contextvars.ContextVar("scale", default=2.0)
    return lambda x: x * variable.get(), variable.set


def in_environment():
    return lambda x: x * float(os.environ["SCALE"]), lambda value: os.environ.update(SCALE=str(value))


def reading(owner):
    return lambda x: x * owner.scale


INNER = lk.fuse(lambda x: x * FACTOR)
# Each gives a function that multiplies by 2, and a way to change that.
PLACES = {
    "global": lambda: in_global(lambda x: x * FACTOR),
    "helper": lambda: in_global(lambda x: x * factor()),
    "comprehension": lambda: in_global(lambda x: sum(x * FACTOR for _ in "a")),
    "inner op": lambda: in_global(lambda x: INNER(x)),
    "listed helper": lambda: in_global(lambda x, *, helpers=(factor,): x * helpers[0]()),
    "globals()": lambda: in_global(lambda x: x * globals()["FACTOR"]),
    "import": lambda: (through_import, in_environment()[1]),
    "vectorize": lambda: in_global(lambda x, *, f=np.frompyfunc(factor, 0, 1): x * f()),  # noqa: B008
    "cell": in_cell,
    "class": in_class,
    "code": in_code,
    "empty slot": in_empty_slot,
    "replaced method": in_replaced_method,
    "partial's keywords": in_keywords,
    "module": lambda: in_attribute(ModuleType("config"), reading),
    "namespace": lambda: in_attribute(SimpleNamespace(), reading),
    "slots": lambda: in_attribute(Slotted(0), reading),
    "function's attribute": lambda: in_attribute(lambda: 0, reading),
    "thread's attribute": lambda: in_attribute(threading.local(), reading),
    "vars": lambda: in_attribute(Settings(0), lambda owner: lambda x: x * vars(owner)["scale"]),
    "asdict": lambda: in_attribute(Slotted(0), lambda o: lambda x: x * dataclasses.asdict(o)["scale"]),
    "method": lambda: in_attribute(Layer(0), lambda owner: owner.forward),
    "super": lambda: in_attribute(Derived(0), lambda owner: owner.forward),
    "callable": lambda: in_attribute(Layer(0), lambda owner: owner),
    "partial": lambda: in_attribute(Settings(0), lambda owner: functools.partial(times, by=owner)),
    "dict": lambda: in_item({"a": 2.0}, "a"),
    "dict's method": lambda: in_item({"a": 2.0}, "a", lambda d: lambda x, *, get=d.get: x * get("a")),
    "new key": lambda: in_item({}, "a", lambda d: lambda x: x * d.get("a", 2.0)),
    "ordered dict": lambda: in_item(OrderedDict(a=2.0), "a"),
    "defaultdict": lambda: in_item(defaultdict(lambda: 2.0), "a"),
    "deque": lambda: in_item(deque([2.0]), 0),
    "list default": lambda: in_item([2.0], 0, lambda items: lambda x, *, by=items: x * by[0]),
    "nested": lambda: in_item([2.0], 0, lambda items: lambda x, *, by=(items,): x * by[0][0]),
    "array": lambda: in_item(np.array([2.0]), 0),
    "0-d array": lambda: in_item(np.array(2.0), (), lambda array: lambda x: x * array),
    "large array": lambda: in_item(np.full(100_000, 2.0), 99_999),
    "context": in_context,
    "environment": in_environment,
}


@pytest.fixture(autouse=True)
def _restore(monkeypatch):
    monkeypatch.setattr(THIS, "FACTOR", 2.0)
    monkeypatch.setenv("SCALE", "2")


@pytest.mark.parametrize("place", PLACES)
def test_every_way_to_call_follows_a_change(place):
    function, change = PLACES[place]()
    op = lk.fuse(function)
    prepared = op.prepare(X)

    def results():
        return {x[0] for x in (op(X), op.unfused(X), prepared(), op.steps(X)[-1][1], lk.grad(op)(X, X))}

    assert results() == results() == {2}
    change(3.0)
    assert results() == {3}


def test_a_changed_global_reaches_the_kernel_and_its_gradient(backend):
    op = lk.fuse(lambda x: x * FACTOR)
    for THIS.FACTOR in (2.0, 3.0, 2.0):
        assert run(backend, op, X).tolist() == run(backend, lk.grad(op), X, X).tolist() == [FACTOR] * 2


def test_a_check_follows_a_change():
    op = lk.fuse(lambda x: x * FACTOR)
    options = {"cases": [lk.Case("f32[8]")], "backend": "host"}
    lk.check(op, lambda x: x * 2, **options).require()
    THIS.FACTOR = 3.0
    lk.check(op, lambda x: x * 3, **options).require()
    assert lk.check(op, lambda x: x * 2, **options).failures


def test_the_functions_of_a_declaration_are_followed():
    settings = Settings("float32")
    op = lk.elementwise(
        "same",
        "x",
        inputs="x",
        reference=lambda x: x,
        out_dtype=lambda _: settings.scale,
        derivative=lambda dy, x: dy * FACTOR,
    )
    chain = lk.fuse(lambda x: x, derivative=lambda dy, x: dy * FACTOR)
    for THIS.FACTOR, settings.scale in ((2.0, "float32"), (3.0, "float64")):
        assert op(X).dtype == settings.scale
        assert lk.grad(op)(X, X)[0] == lk.grad(chain)(X, X)[0] == FACTOR


def test_a_function_with_a_state_of_its_own_runs_at_every_call():
    counter = itertools.count(1)
    op = lk.fuse(lambda x: x * next(counter))
    assert [op(X)[0] for _ in range(3)] == [1, 2, 3]
    op = lk.fuse(lambda x: x * np.random.rand())
    assert op(X)[0] != op(X)[0]


def test_what_is_unchanged_is_traced_once():
    traces, layer, table, pair, frozen = [], Layer(2.0), {"a": [1.0]}, Pair(1.0, 0.0), Frozen(1.0)
    large = np.ones((1, 100_000))

    @lk.fuse
    def op(x, s, *, by, mode=Mode.ONE, flip=False):
        traces.append(large.shape)
        x = lk.maximum(layer.forward(x), -np.inf) * math.sqrt(np.square(table["a"][0])) * factor()
        x = x.astype(np.float32) * pair[0] * dataclasses.replace(frozen).scale * by.scale * mode
        return -x if flip is True or not isinstance(s, float) else x * s

    for s in (1.0, 2.0, 3.0):
        layer.calls = s
        assert op(X, s, by=Frozen(5.0))[0] == 20 * s
    assert len(traces) == 1


def test_settings_with_paths_and_pytorchs_values_are_traced_once(torch, tmp_path):
    traces, model = [], torch.nn.Sequential(OrderedDict(norm=torch.nn.LayerNorm(4, eps=2.0)))
    settings = argparse.Namespace(scale=1.0, out=tmp_path, device=torch.device("cpu"), shape=torch.Size([1]))

    @lk.fuse
    def op(x, *, by):
        traces.append(1)
        return x * by.scale * model.norm.eps * model.norm.weight.shape[0] * torch.finfo(torch.half).bits

    assert [op(X, by=settings)[0] for _ in range(3)] == [128] * 3
    assert len(traces) == 1
    settings.scale = 2.0
    assert op(X, by=settings)[0] == 256
    model.norm = torch.nn.LayerNorm(2, eps=1.0)
    assert op(X, by=settings)[0] == 64


def test_a_file_behind_a_path_is_followed(tmp_path):
    op = lk.fuse(lambda x, *, by: x * float((by.scale / "scale").read_text()))
    for value in (2, 3):
        (tmp_path / "scale").write_text(str(value))
        assert op(X, by=Settings(tmp_path))[0] == value


def test_settings_are_told_from_their_equal_by_is():
    usual, equal = Frozen(1.0), Frozen(1.0)
    op = lk.fuse(lambda x, *, by: x * (2 if by is usual else 3))
    assert [op(X, by=each)[0] for each in (usual, equal, usual)] == [2, 3, 2]


def test_nested_settings_are_told_from_their_equal_by_is():
    usual, equal = Frozen(1.0), Frozen(1.0)
    op = lk.fuse(lambda x, *, by: x * (2 if by.scale is usual else 3))
    assert [op(X, by=Frozen(each))[0] for each in (usual, equal, usual)] == [2, 3, 2]


def test_a_file_is_followed_through_a_numpy_that_is_an_argument(tmp_path):
    op, file = lk.fuse(lambda x, *, xp=np: x * xp.load(file)), str(tmp_path / "scale.npy")
    for value in (2, 3):
        np.save(file, value)
        assert op(X)[0] == value


def test_a_class_attribute_between_underscores_is_followed():
    class Own:
        _scale_ = 2.0

    op, own = lk.fuse(lambda x, *, by: x * by._scale_), Own()
    for Own._scale_ in (2.0, 3.0):
        assert op(X, by=own)[0] == Own._scale_


def test_a_replaced_default_is_refused():
    def function(x, *, by=2.0):
        return x * by

    op = lk.fuse(function)
    assert op(X)[0] == 2
    function.__kwdefaults__["by"] = 3.0
    with pytest.raises(lk.TraceError, match="default of by"):
        op(X)


@pytest.mark.parametrize("kind", [Settings, Slotted, Layer, lambda scale: SimpleNamespace(scale=scale)])
def test_a_settings_object_may_change_between_calls(kind):
    op, settings = lk.fuse(times, name="by"), kind(2.0)
    assert op(X, by=settings)[0] == 2
    settings.scale = 3.0
    assert [op(X, by=each)[0] for each in (settings, kind(2.0))] == [3, 2]


ALIKE = [
    0.0,
    -0.0,
    0,
    False,
    1,
    1.0,
    True,
    np.float32(1),
    np.float32(0),
    np.float32(-0.0),
    math.nan,
    -math.nan,
]


@pytest.mark.parametrize("wrap", [Frozen, Settings, Layer, lambda x: Pair(x, 0)])
def test_equal_settings_that_trace_differently_are_told_apart(wrap):
    op, x = lk.fuse(times), np.ones(1, bool)
    for value in ALIKE:
        got, wanted = op(x, by=wrap(value)), lk.multiply(x, value)
        assert (got.dtype, got.tobytes()) == (wanted.dtype, wanted.tobytes())


def test_arrays_in_a_list_are_told_apart_by_every_bit():
    op = lk.fuse(lambda x, *, by: x * by[0][-1000])
    for value in (1.0, 1 + 1e-12):
        assert op(X, by=[np.full(2000, value)])[0] == value


def test_parameters_that_claim_to_be_equal_are_told_apart():
    class Alike(Layer):
        def __eq__(self, other):
            return True

    op = lk.fuse(times)
    assert [op(X, by=Alike(value))[0] for value in (2.0, 3.0, 4.0)] == [2, 3, 4]


def test_a_function_as_a_parameter_is_followed():
    op = lk.fuse(lambda x, *, get: x * get())
    for THIS.FACTOR in (2.0, 3.0):
        assert op(X, get=factor)[0] == FACTOR


def by_class(s):
    match s:
        case bool():
            return True
    return False


def by_singleton(s):
    match s:
        case True:
            return True
    return False


@functools.singledispatch
def dispatched(s):
    return False


dispatched.register(float, lambda s: True)
NUMBERS = [True, False, 1, 2, 1.0, 0.0, -0.0, math.inf, np.float32(1), np.int64(2), Mode.ONE, Mode.TWO]
ANSWERED = {
    "is": lambda s: s is True,
    "is not": lambda s: s is not False,
    "is a member": lambda s: s is Mode.TWO,
    "is a global": lambda s: s is math.inf,
    "type": lambda s: type(s) is int,
    "type's name": lambda s: type(s).__name__ == "float",
    "class": lambda s: s.__class__ == Mode,
    "isinstance": lambda s: isinstance(s, int),
    "abstract class": lambda s: isinstance(s, numbers.Integral | Iterable),
    "isscalar": np.isscalar,
    "hasattr": lambda s: hasattr(s, "dtype"),
    "match a class": by_class,
    "match True": by_singleton,
    "dispatch": dispatched,
    "str": lambda s: str(s) == "-0.0",
    "repr": lambda s: repr([s]) == "[1]",
    "format": lambda s: f"{s:.1f}" == "1.0",
}


@pytest.mark.parametrize("name", ANSWERED)
def test_a_test_of_a_positional_number_takes_the_right_branch(name):
    test = ANSWERED[name]
    op = lk.fuse(lambda x, s: x * (2 if test(s) else 3))
    outer = lk.fuse(lambda x, s: op(x, s))
    for s in NUMBERS:
        assert {op(X, s)[0], outer(X, s)[0], lk.grad(op)(X, X, s)[0]} == {2 if test(s) else 3}, s


def test_a_functions_own_argument_may_be_tested_with_is():
    op = lk.fuse(lambda x, s: x * 2 if s is True else x * s)
    own = lk.fuse(lambda x, s: x, derivative=lambda dy, x, s: (dy * 2 if s is True else dy * s, None))
    for s, wanted in ((True, 2), (False, 0), (1, 1), (5, 5)):
        assert op(X, s)[0] == lk.grad(own)(X, X, s)[0] == wanted


ARRAYS = (list, np.ndarray)
EITHER = list | np.ndarray


@pytest.mark.parametrize(
    "test",
    [lambda y: isinstance(y, np.ndarray), lambda y: isinstance(y, ARRAYS), lambda y: isinstance(y, EITHER)],
)
def test_an_array_cannot_be_tested_for_a_librarys_class(test):
    op = lk.fuse(lambda x, y: x * (2 if test(y) else 3))
    assert op(X, 1.0)[0] == 3
    with pytest.raises(lk.TraceError, match=r"(?s)array class.*test_outside_state\.py, line"):
        op(X, X)


def test_an_array_can_be_told_from_a_number():
    @lk.fuse
    def op(x, y, *, table=(3,)):
        return x * (2 if is_number(y) or isinstance(table, np.ndarray) else 3)

    def is_number(y):
        return isinstance(y, float | numbers.Number)

    assert [op(X, y)[0] for y in (1.0, X)] == [2, 3]


def test_two_arrays_cannot_be_tested_with_is():
    op = lk.fuse(lambda x, y: x * (2 if y is x else 3))
    with pytest.raises(lk.TraceError, match="whether y is x"):
        op(X, X)
    assert op(X, 1.0)[0] == op(X, X[:1])[0] == 3
    assert lk.fuse(lambda x: op(x, x))(X)[0] == 2


def forgiving(s):
    try:
        return s > 0 and 2
    except TypeError:
        return 3


@pytest.mark.parametrize("s", [1, np.int64(1)])
@pytest.mark.parametrize(
    "test",
    [
        lambda s: s in {1, 2},
        lambda s: s + 1 in {1, 2},
        lambda s: s in (1, 2),
        lambda s: {1: 2}.get(s, 3),
        lambda s: getattr(s, "imag", 3),
        hash,
        forgiving,
    ],
)
def test_a_positional_number_cannot_be_looked_up(test, s):
    with pytest.raises(lk.TraceError, match=r"test_outside_state\.py, line"):
        lk.fuse(lambda x, s: x * test(s))(X, s)


def test_another_process_computes_the_same_or_refuses(tmp_path, monkeypatch):
    (tmp_path / "changing_config.py").write_text("scale = 2.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    config = importlib.import_module("changing_config")
    op = lk.fuse(lambda x: x * config.scale * FACTOR)
    THIS.FACTOR = 5.0

    def in_child():
        code = "import pickle, sys; print(pickle.load(sys.stdin.buffer)(1.0, backend='host'))"
        env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        return subprocess.run([sys.executable, "-c", code], input=dumps(op), capture_output=True, env=env)

    assert float(in_child().stdout) == 10
    config.scale = 3.0
    assert pickle.loads(dumps(op))(X)[0] == 15
    assert b"config.scale" in in_child().stderr.partition(b"TraceError: ")[2]


def test_an_op_that_its_own_function_reaches_can_be_copied():
    layer = Layer(2.0)
    layer.op = lk.fuse(lambda x: x * vars(layer)["scale"])
    assert copy.deepcopy(layer).op(X)[0] == pickle.loads(dumps(layer)).op(X)[0] == 2


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_to_torch_follows_a_change(torch):
    function = lk.to_torch(lk.fuse(lambda x: x[:, None] * lk.positions(int(FACTOR))))
    for THIS.FACTOR, slope in ((2.0, 1), (3.0, 3)):
        x = torch.ones(1, requires_grad=True)
        y = function(x)
        y.sum().backward()
        assert (y.tolist(), x.grad.item()) == ([list(range(int(FACTOR)))], slope)


@pytest.mark.parametrize("kind", [Settings, Layer])
def test_to_torch_follows_its_settings(torch, kind):
    function, settings, x = lk.to_torch(lk.fuse(times)), kind(2.0), torch.ones(1)
    assert function(x, by=settings).item() == 2
    settings.scale = 3.0
    assert [function(x, by=each).item() for each in (kind(2.0), settings)] == [2, 3]
    assert [function(x, by=Frozen(zero)).signbit().item() for zero in (0.0, -0.0)] == [False, True]


def test_to_torch_keeps_a_numbers_type(torch):
    unseen = enum.IntEnum("Unseen", "ONE TWO")  # no other call has met this type
    function = lk.to_torch(lk.fuse(lambda x, s: x * (2 if s is unseen.ONE else 3)))
    assert [function(torch.ones(1), s).item() for s in (1, unseen.ONE, unseen.TWO)] == [3, 2, 3]


def test_a_change_between_the_passes_is_refused_if_it_matters(torch):
    settings, x = Settings(2.0), torch.ones(1, requires_grad=True)
    function = lk.to_torch(lk.fuse(lambda x, *, by: lk.softmax(x) + x * by.scale * FACTOR))
    y = function(x, by=settings)
    settings.unread = 1
    assert torch.autograd.grad(y, x, retain_graph=True)[0].item() == 4
    for settings.scale, THIS.FACTOR in ((3.0, 2.0), (2.0, 3.0)):
        with pytest.raises(lk.TraceError, match="since the forward pass"):
            y.backward(retain_graph=True)


def test_a_change_after_compiling_is_refused(torch):
    function, x = lk.to_torch(lk.fuse(lambda x: x * FACTOR)), torch.ones(2, requires_grad=True)
    compiled = torch.compile(lambda x: function(x).sum(), fullgraph=True, backend="aot_eager")
    y = compiled(x)
    assert y.item() == 4
    THIS.FACTOR = 3.0
    for step in (y.backward, lambda: compiled(x)):
        with pytest.raises(lk.TraceError, match="since it was compiled"):
            step()
    torch.compiler.reset()
    assert compiled(x).item() == 6
