"""labkit's own kernel for an op from PyTorch."""

import math
import subprocess
import sys

import numpy as np
import pytest

import labkit as lk
from labkit.dtypes import as_dtype
from labkit.layout import Layout, dense_strides
from labkit.numerics.bounds.rounding import as_stored
from labkit.trace.nodes import stand_ins
from labkit.trace.step_references import StepReferences

torch = pytest.importorskip("torch")

from labkit.api.from_torch import kernel  # noqa: E402
from labkit.trace.aten.tracing import trace_torch  # noqa: E402
from tests.api.torch_functions import FUNCTIONS, llama_norm  # noqa: E402

F, nn = torch.nn.functional, torch.nn
FLOATS = ("float16", "bfloat16", "float32", "float64")


def fused(function):
    return lk.fuse(lambda x, y: trace_torch(function, (x, y), {}))


def each(results):
    return results if isinstance(results, tuple) else (results,)


def with_kinks():
    """Two matrices that hold the points where activations bend, and ties."""
    x, y = torch.randn(2, 5, 7, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    x[0, :5], y[1, :4] = torch.tensor([0, 1, -1, 0.5, 1.5]), torch.tensor([0, 0.5, 1.5, -0.5])
    y[2, 1] = y[2, 3] = 2.5
    return x.requires_grad_(), y.requires_grad_()


def graph_of(op, tensors):
    layouts = [
        x if x is False else Layout(as_dtype(x.dtype), tuple(x.shape), dense_strides(x.shape))
        for x in tensors
    ]
    return op.definition.trace(stand_ins(layouts), {})


def interpreted(op, *args):
    """The op's graph in NumPy, which spares a compile."""
    given = [False if x is None else x for arg in args for x in each(arg)]
    taking = op._taking(args) if hasattr(op, "primal") else op
    steps = StepReferences([x if x is False else x.detach().numpy() for x in given], as_stored)
    with np.errstate(all="ignore"):
        return tuple(np.array(steps.value(root), root.dtype) for root in graph_of(taking, given))


def launched_on(backend):
    def run(op, *args):
        def upload(x):
            return (
                tuple(map(upload, x))
                if type(x) is tuple
                else x
                if x is None
                else backend.upload(x.detach().numpy())
            )

        return tuple(map(backend.download, each(op(*map(upload, args)))))

    return run


def assert_as_pytorch(function, run):
    """Both passes, in float64."""
    inputs, op = with_kinks(), fused(function)
    wanted = each(function(*inputs))
    for got, want in zip(run(op, *inputs), wanted, strict=True):
        np.testing.assert_allclose(got, want.detach().numpy(), rtol=1e-6, atol=1e-12, strict=True)
    cotangents = tuple(torch.randn_like(x) if x.requires_grad else None for x in wanted)
    if used := [(x, dy) for x, dy in zip(wanted, cotangents, strict=True) if dy is not None]:
        results, seeds = zip(*used, strict=True)
        wanted = torch.autograd.grad(results, inputs, seeds, materialize_grads=True)
        gradients = run(lk.grad(op), cotangents if len(cotangents) > 1 else cotangents[0], *inputs)
        for got, want in zip(gradients, wanted, strict=True):
            np.testing.assert_allclose(got, want.numpy(), rtol=1e-6, atol=1e-6, strict=True)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_trace_has_pytorchs_values_and_gradients(name):
    assert_as_pytorch(FUNCTIONS[name], interpreted)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["circular", "fmod", "remainders", "integers", "bce", "views", "in_place", "squeezed"]
)
def test_the_steps_that_no_built_in_has_run_on_the_host(name, host):
    assert_as_pytorch(FUNCTIONS[name], launched_on(host))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_rule_runs_on_the_gpu(name, cuda):
    assert_as_pytorch(FUNCTIONS[name], launched_on(cuda))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_trace_has_pytorchs_dtypes_and_shapes(dtype):
    x = torch.ones(3, 4, dtype=getattr(torch, dtype))
    for name, function in FUNCTIONS.items():
        got = [(root.dtype, root.shape) for root in graph_of(fused(function), (x, x))]
        assert got == [(as_dtype(y.dtype), tuple(y.shape)) for y in each(function(x, x))], name


@pytest.mark.parametrize(
    "function",
    [torch.add, torch.div, torch.lt, torch.maximum, lambda x, y: x * y.sum(), lambda x, y: x * 0.5 + y.exp()],
)
def test_promotion_is_pytorchs(function):
    kinds = [torch.bool, torch.uint8, torch.int64, torch.float16, torch.bfloat16, torch.float64]
    for x, y in ((torch.ones(2, dtype=a), torch.ones(2, dtype=b)) for a in kinds for b in kinds):
        assert graph_of(fused(function), (x, y))[0].dtype == as_dtype(function(x, y).dtype)


def test_a_cast_that_the_author_wrote_rounds():
    x = torch.tensor([1 + 2.0**-10, 1 + 2.0**-7])
    op = lk.from_torch(lambda x: x - x.bfloat16().float(), x)
    assert op(x).tolist() == [2.0**-10, 0]


@pytest.mark.slow
def test_integers_divide_and_shift_at_their_limits():
    def function(x, y):
        return x // y, x % y, x << y, x >> y

    x, y = torch.cartesian_prod(torch.tensor([-128, -7, 0, 7, 127]), torch.tensor([-128, -1, 3, 8])).char().T
    assert [z.tolist() for z in fused(function)(x, y)] == [z.tolist() for z in function(x, y)]


def cross_entropy(x, target):
    return F.cross_entropy(x, target, reduction="none")


@pytest.mark.parametrize(
    ("function", "builtin", "others"),
    [
        (lambda x: x.softmax(-1), lk.softmax, ()),
        (lambda x, w, b: F.layer_norm(x, w.shape, w, b), lk.layer_norm, ("weight", "weight")),
        (lambda x, w: F.rms_norm(x, w.shape, w), lk.rms_norm, ("weight",)),
        (llama_norm, lk.rms_norm, ("weight",)),
        (cross_entropy, lk.cross_entropy, ("target",)),
    ],
)
def test_a_layer_takes_as_few_launches_and_passes_as_its_built_in(function, builtin, others):
    x = torch.ones(64, 1024, dtype=torch.bfloat16)
    inputs = [x, *({"weight": x[0], "target": torch.ones(64, dtype=torch.int64)}[name] for name in others)]
    op, dy = lk.from_torch(function, *inputs), function(*inputs)

    def cost(op, *args):
        stages = op._ready(args, None, {})[0].stages
        return len(stages), sum(stage.launch.source.count("thread.pass(") for stage in stages)

    assert cost(op, *inputs) == cost(builtin, *inputs)
    assert cost(lk.grad(op), dy, *inputs) == cost(lk.grad(builtin), dy, *inputs)


TABLE, SCALE = torch.arange(6.0), nn.Parameter(torch.tensor(2.0))


def through_an_expanded_view(x):
    total = x.sum(0, keepdim=True)
    total.expand_as(x).fill_(1)
    return total


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x: x @ x.T, "aten.mm"),
        (lambda x: x.as_strided((2, 2), (1, 2)), "aten.as_strided"),
        (lambda x: x.view(torch.int32), "aten.view"),
        (lambda x: x.cumsum(-1), "aten.cumsum"),
        (lambda x: x * x.max().item(), "item()"),
        (lambda x: x.relu_(), "writes to an input"),
        (lambda x: x[None].detach().mul_(2), "writes to an input"),
        (through_an_expanded_view, "twice"),
        (lambda x: torch.neg(x, out=torch.empty_like(x)), "`out`"),
        (lambda x: x.to(torch.uint8) == -1, "does not fit"),
        (lambda x: x * TABLE, "not an argument"),
        (lambda x: x * SCALE, "requires grad"),
    ],
)
def test_the_step_in_the_way_is_named(function, named):
    with pytest.raises(lk.TraceError) as raised:
        lk.fuse(lambda x: trace_torch(function, (x,), {}))(np.ones((4, 6), "float32"))
    assert named in str(raised.value)


def test_an_assignment_to_data_is_refused_and_a_write_is_followed():
    def rounded(x, assigns):
        y = x * 4
        if assigns:
            y.data = y.data.round()
        else:
            y.data.copy_(y.data.round())
        return y

    x = torch.linspace(0, 1, 24).view(4, 6)
    with pytest.raises(lk.TraceError, match=r"\.data"):
        lk.from_torch(lambda x: rounded(x, True), x)
    assert torch.equal(lk.to_torch(lk.from_torch(lambda x: rounded(x, False), x))(x), rounded(x, True))


def test_an_op_without_a_kernel_says_why():
    op = lk.from_torch(lambda x: x.cumsum(-1), torch.ones(4, 6))
    assert "aten.cumsum" in str(op)
    for use in (lk.to_torch, lk.check, lambda op: op(torch.ones(4, 6))):
        with pytest.raises(TypeError, match=r"aten\.cumsum"):
            use(op)


def test_too_many_numbers_for_one_launch_are_in_the_way():
    def function(x):
        return sum(x * (n + 0.5) + n for n in range(70))

    assert not lk.from_torch(function, torch.ones(4, 6)).definition.has_kernel


def test_a_custom_backward_pass_is_not_replaced_by_the_engines():
    class StraightThrough(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.round())
        backward = staticmethod(lambda ctx, dy: dy)

    x = torch.ones(4, 6)
    op = lk.from_torch(lambda x: StraightThrough.apply(x), x)
    assert op.definition.has_kernel
    with pytest.raises(lk.TraceError, match=r"autograd\.Function"):
        lk.grad(op)(x, x)


def test_a_case_out_of_reach_is_skipped():
    op = lk.from_torch(
        lambda x: x * 2 if x.shape[1] < 9 else x.cumsum(1), torch.ones(4, 8), inputs="x[rows, d]"
    )
    verdict = lk.check(op, cases=[lk.Case("f32[4x8]"), lk.Case("f32[4x9]")], backend="host")
    assert verdict.ok
    assert "aten.cumsum" in str(verdict)


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8, dtype=torch.float64))
        self.eps, self.gain, self.activation = 1e-6, torch.tensor(2.0), nn.LeakyReLU()

    def scale(self, x):
        return torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)

    def forward(self, x):
        return self.activation(F.silu(x * self.scale(x)) * self.weight) * self.gain / math.sqrt(2)


@pytest.fixture
def traces(monkeypatch):
    made = []
    monkeypatch.setattr(kernel, "trace_torch", lambda *args: made.append(args) or trace_torch(*args))
    return made


@pytest.mark.parametrize(
    "change",
    [
        lambda module: setattr(module, "eps", 0.5),
        lambda module: setattr(module.activation, "negative_slope", 0.5),
        lambda module: module.gain.data.fill_(3),
        lambda module: setattr(module, "activation", nn.LeakyReLU(0.25)),
        lambda module: setattr(module, "scale", lambda x: 0.5),
        lambda module: module.activation.register_forward_hook(lambda _, inputs, result: -result),
    ],
)
def test_a_module_is_traced_again_only_when_it_changes(change, traces):
    module, x = Norm(), torch.randn(3, 8, dtype=torch.float64)
    op = lk.from_torch(module, x)
    before = op(x, module.weight.detach())
    change(module)
    assert not np.allclose(before, module(x).detach())
    np.testing.assert_allclose(op(x, module.weight.detach()), module(x).detach())
    traces.clear()
    module.weight.data.add_(1)
    np.testing.assert_allclose(op(x, module.weight.detach()), module(x).detach())
    assert not traces


def test_a_function_is_traced_again_only_when_a_number_changes(traces):
    settings, x = {"scale": 2.0}, torch.ones(2, 3)

    def function(x, activation=F.relu):
        return torch.abs(activation(x)) * math.sqrt(settings["scale"] ** 2)

    op = lk.from_torch(function, x)
    chain = lk.fuse(lambda x: op(x) + 1)
    for scale in (2.0, 3.0):
        settings["scale"] = scale
        for _ in range(2):
            traces.clear()
            assert (op(x)[0, 0], chain(x)[0, 0], lk.grad(op)(x, x)[0, 0]) == (scale, scale + 1, scale)
        assert not traces


def test_the_callers_modes_do_not_reach_a_trace():
    x = torch.randn(3, 8)
    op = lk.from_torch(lambda x: F.prelu(x, x.new_ones(1)), x)
    with torch.autocast("cpu"), torch.inference_mode(), torch.device("meta"):
        assert graph_of(op, [x])[0].dtype == "float32"


@pytest.mark.slow
def test_a_trace_imports_neither_dynamo_nor_sympy():
    program = """
import sys, torch
from tests.api.test_from_torch_kernels import FUNCTIONS, fused, graph_of
del FUNCTIONS["bce"]  # PyTorch imports them itself, to broadcast its weight
for function in FUNCTIONS.values():
    graph_of(fused(function), [torch.ones(3, 4)] * 2)
print([name for name in ("sympy", "torch._dynamo") if name in sys.modules])
"""
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert ran.stdout.strip() == "[]"


@pytest.mark.slow
def test_to_torch_passes_gradcheck_and_compiles(backend):
    device = "cuda" if backend.name == "cuda" else "cpu"
    module = Norm().to(device)
    x = torch.randn(3, 8, dtype=torch.float64, device=device, requires_grad=True)
    layer, inputs = lk.to_torch(lk.from_torch(module, x)), (x, module.weight)
    assert torch.autograd.gradcheck(layer, inputs)
    assert torch.autograd.gradgradcheck(layer, inputs)
    compiled = torch.compile(
        lambda x: layer(x, module.weight).square().sum(), backend="aot_eager", fullgraph=True
    )
    got, wanted = compiled(x), module(x).square().sum()
    torch.testing.assert_close(got, wanted)
    torch.testing.assert_close(torch.autograd.grad(got, inputs), torch.autograd.grad(wanted, inputs))


@pytest.mark.slow
def test_a_module_that_calls_its_own_kernel_is_refused():
    module, x = nn.ReLU(), torch.ones(2, 3)
    module.forward = lk.to_torch(lk.from_torch(module, x))
    with pytest.raises(lk.TraceError, match="to_torch"):
        module(x)


def assert_within_bounds(function, backend, dtypes):
    op = lk.from_torch(function, torch.ones(6, 40), torch.ones(6, 40))
    styles = ("plain", "signed", "constant", "tied")
    cases = [lk.Case(f"{dtype}[9x70]; {dtype}[9x70]", values=style) for dtype in dtypes for style in styles]
    lk.check(op, cases=cases, backend=backend.name).require()
    return op


@pytest.mark.slow
@pytest.mark.parametrize("name", ["swiglu", "llama_norm"])
def test_both_passes_are_within_the_bound_of_their_reference(name, backend):
    op = assert_within_bounds(FUNCTIONS[name], backend, FLOATS)
    cases = [lk.Case("; ".join([f"{dtype}[9x70]"] * 3), values="signed") for dtype in FLOATS[1:3]]
    lk.check(lk.grad(op), cases=cases, backend=backend.name).require()


WITHOUT_BOUND = ("fmod", "copied_or_shared")


def test_a_write_that_depends_on_a_temporarys_strides_has_no_bound():
    with pytest.raises(lk.TraceError, match="no bound can be derived"):
        lk.from_torch(FUNCTIONS["copied_or_shared"], torch.ones(6, 40), torch.ones(6, 40))


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name not in WITHOUT_BOUND])
def test_every_rule_is_within_its_bound_on_the_gpu(name, cuda):
    assert_within_bounds(FUNCTIONS[name], cuda, FLOATS[1:3])
