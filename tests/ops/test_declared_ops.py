"""A user's own ops, and what every op can do: prepare, explain, pickle."""

import inspect
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import cloudpickle
import numpy as np
import pytest

import labkit as lk
from tests.transfer import run, upload_views

relu = lk.elementwise("relu", "x < T(0) ? T(0) : x", inputs="x", reference=lambda x: np.where(x < 0, 0, x))


def test_a_users_op_takes_any_layout(backend):
    x = np.array([[-1, 2], [3, -4]], "f2")
    lk.assert_close(run(backend, relu, x.T[::-1]), np.array([[2, 0], [0, 3]], "f2"))
    with pytest.raises(TypeError, match="relu does not take complex64"):
        run(backend, relu, x.astype("c8"))


def test_16_bit_floats_compute_in_float_and_round_once(backend):
    op = lk.elementwise("square_less", "x * x - y", inputs="x y", reference=lambda x, y: x * x - y)
    lk.assert_close(run(backend, op, np.array([256], "f2"), 65504), np.array([32], "f2"))


def test_roles_header_and_out_dtype(backend):
    op = lk.elementwise(
        "pick",
        "keep ? twice(x) + at : other",
        inputs="x keep:mask at:index other:fill",
        reference=lambda x, keep, at, other: np.where(keep, 2 * x + at, other),
        out_dtype="float64",
        header="template <class T> __device__ T twice(T x) { return x + x; }",
    )
    x, keep, at = np.array([1, 2], "f4"), np.array([256, 0]), np.array([[10], [20]], "i1")
    lk.assert_close(run(backend, op, x, keep, at, 0.5), np.array([[12, 0.5], [22, 0.5]]))
    with pytest.raises(OverflowError):
        run(backend, op, x, keep, at, 1e300)


def test_declaring_again_never_runs_the_old_expression(backend):
    for number in (1, 2):
        op = lk.elementwise("same_name", f"x + {number}", inputs="x", reference=np.positive)
        assert run(backend, op, np.array([0])).tolist() == [number]


def test_a_compile_error_names_the_op(backend):
    with pytest.raises(lk.CompileError, match=r"(?s)typo[(:]1.*sine"):
        run(backend, lk.elementwise("typo", "sine(x)", inputs="x", reference=np.sin), np.ones(1))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"inputs": "x:msk"}, "Did you mean 'mask'"),
        ({"inputs": "x x"}, "different name"),
        ({"inputs": ""}, "at least one"),
        ({"inputs": "out"}, "cannot be called"),
        ({"ulp": -1}, "negative"),
        ({"atol": np.nan}, "finite"),
        ({"dtypes": "float24"}, "Unsupported dtype"),
        ({"dtypes": []}, "at least one dtype"),
        ({"reference": None}, "reference must be"),
    ],
)
def test_a_bad_declaration_is_refused_at_once(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lk.elementwise("bad", "x", **{"inputs": "x", "reference": np.positive, **keywords})


def test_an_op_declared_by_its_reference_cannot_be_called():
    with pytest.raises(TypeError, match="reference alone"):
        lk.declare("total", inputs="x[n]", reference=np.sum)(np.ones(3))


def test_ops_show_their_signature_and_pickle():
    assert str(inspect.signature(lk.add)) == "(x, y, *, axis=None, out=None, backend=None, tuning=None)"
    assert pickle.loads(pickle.dumps(lk.add)) is lk.add
    assert pickle.loads(cloudpickle.dumps(relu))(x=np.array([-1, 1])).tolist() == [0, 1]


def test_threads_may_make_the_first_call_together():
    def first_call(op):
        together.wait(60)
        return op(np.ones(1), 1).item()

    together, interval = threading.Barrier(8), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as pool:
            for _ in range(20):
                assert list(pool.map(first_call, [lk.fuse(lambda x, y: x + y)] * 8)) == [2] * 8
    finally:
        sys.setswitchinterval(interval)


def test_a_prepared_call_sees_new_data_at_the_same_addresses(backend):
    (x,) = upload_views(backend, np.arange(4))
    add = lk.add.prepare(x, 10)
    for wanted in ([10, 11, 12, 13], [10, 9, 8, 7]):
        assert backend.download(add()).tolist() == wanted
        lk.negative(x, out=x)
    assert add() is add()


def test_a_prepared_call_keeps_overlap_validation_and_empty_results(backend):
    a, indices, nothing = upload_views(backend, np.arange(1, 6), np.array([1]), np.ones((0, 2)))
    lk.add.prepare(a[:-1], a[1:], out=a[1:])()
    assert backend.download(a).tolist() == [1, 3, 5, 7, 9]
    assert lk.abs.prepare(nothing)().shape == (0, 2)
    encode = lk.one_hot.prepare(indices, 2, out_of_range="raise")
    assert backend.download(encode()).tolist() == [[0, 1]]
    lk.negative(indices, out=indices)
    with pytest.raises(IndexError):
        encode()


def test_explain_shows_the_plan_and_compiles_nothing(backend, monkeypatch):
    monkeypatch.setattr(backend, "launcher", None)
    x, row, indices = upload_views(backend, np.ones((512, 256), "f2"), np.ones(256, "f2"), np.arange(9))
    explained = lk.add.explain(x, row)
    assert f"add -> float16[512, 256] on {backend.name}" in repr(explained)
    assert "sum<Stored>(x, y)" in repr(explained)
    assert "__global__" in explained.source
    assert explained.tuning.vector == 8
    assert "the op's own" in repr(lk.one_hot.explain(indices, 5))
    assert "no launch" in repr(lk.add.explain(x[:0], row))


def test_a_budget_may_be_a_numpy_integer_and_a_dtype_rule_any_callable():
    rule = partial(np.promote_types, "float32")
    op = lk.elementwise("same", "x", inputs="x", reference=np.copy, ulp=np.int64(2), out_dtype=rule)
    assert op.budget(np.dtype("float32")) == op.budget("f32") == 2
    assert op(np.empty(0, "float16")).dtype == "float32"
