"""Each ATen rule: eager PyTorch lies within its bound, and a result that is slightly off does not."""

import pytest

import labkit as lk

torch = pytest.importorskip("torch")

from tests.pytorch.functions import FUNCTIONS, examples  # noqa: E402

# With a relative error that must show in a result of that dtype.
DTYPES = {"float32": 1e-3, "bfloat16": 0.25, "float16": 0.04, "float64": 1e-9}


# PyTorch's CPU kernels for these keep a running sum or product in 16 bits, which is a fault.
NARROW_ON_THE_CPU = ("prod", "conv_transpose3d")
NARROW_BACKWARD = (
    *NARROW_ON_THE_CPU,
    "layer_norm",
    "conv1d",
    "conv2d",
    "avg_pool",
    "pads",
    "patches",
    "embedding",
)
NO_BACKWARD = ("tests", "out", "masked select", "bilinear", "logcumsumexp")


def members(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def off_by(share, function, output):
    def wrong(*args):
        results = members(function(*args))
        x = results[output]
        if x.is_floating_point():
            results[output] = x * (1 + max(share, DTYPES[str(x.dtype).removeprefix("torch.")]))
        else:
            results[output] = ~x if x.dtype == torch.bool else x + 1
        return tuple(results)

    return wrong


def in_float32(function):
    def wide(*args):
        results = function(*(x.float() if x.is_floating_point() else x for x in args))
        return [x.to(args[0].dtype) for x in members(results)]

    return wide


def assert_judged(op, function, case, share):
    verdict = lk.check(op, function, cases=[case], backend="host")
    assert (verdict.passed, verdict.failures) == (1, []), str(verdict)
    for output in range(len(op.definition.outputs)):
        assert lk.check(op, off_by(share, function, output), cases=[case], backend="host").failures, output


@pytest.mark.parametrize(
    "dtype", [pytest.param(x, marks=[pytest.mark.slow] * (x != "bfloat16")) for x in DTYPES]
)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_forward(name, dtype):
    function, *shapes = FUNCTIONS[name]
    given = examples(shapes, getattr(torch, dtype))
    op = lk.from_torch(function, *given)
    if name in NARROW_ON_THE_CPU and given[0].itemsize == 2:
        function = in_float32(function)
    assert_judged(op, function, lk.Case.of(*given), max(DTYPES[dtype], DTYPES["float32"] * (name == "rope")))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name not in NO_BACKWARD])
def test_backward(name, dtype):
    function, *shapes = FUNCTIONS[name]
    given = examples(shapes, getattr(torch, dtype))
    results = members(function(*given))
    drawn = examples([x.shape for x in results], given[0].dtype, seed=1)
    cotangents = [
        dy.to(x.dtype) if x.is_floating_point() else dy for x, dy in zip(results, drawn, strict=True)
    ]
    op = lk.grad(lk.from_torch(function, *given))
    if name in NARROW_BACKWARD and given[0].itemsize == 2:
        function = in_float32(function)
    both_passes, case = lk.impl(function, autograd=True), lk.Case.of(*cotangents, *given)
    verdict = lk.check(op, both_passes, cases=[case], backend="host")
    assert (verdict.passed, verdict.failures) == (1, []), str(verdict)
    if name not in ("sign", "floor", "round"):
        assert lk.check(op, off_by(DTYPES[dtype], both_passes, 0), cases=[case], backend="host").failures
