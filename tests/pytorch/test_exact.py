"""A PyTorch reference that rounds once at most is held to 0 ULP. Any other keeps the derived bound."""

import pytest

import labkit as lk
from labkit.cases.calls import infer

torch = pytest.importorskip("torch")


def example(dtype=torch.float32):
    return torch.randn(4, 8).to(dtype)


def ties_away(x):
    rounded = ((x.contiguous().view(torch.int32) + 0x8000) & -0x10000).view(torch.float32)
    return torch.where(x.isnan(), x, rounded).bfloat16()


def one_ulp_up(x):
    return torch.where(x.isfinite() & (x != 0), torch.nextafter(x, 2 * x), x)


PAIRS = {
    "a cast": (lambda x, y: x.bfloat16(), lambda x, y: ties_away(x), torch.float32),
    "a sum in 16 bits": (lambda x, y: x + y, lambda x, y: ties_away(x.float() + y.float()), torch.bfloat16),
    "a sum by way of float32": (
        lambda x, y: (x.float() + y.float()).to(x.dtype),
        lambda x, y: ties_away(x.float() + y.float()),
        torch.bfloat16,
    ),
    "a product": (lambda x, y: x * y, lambda x, y: one_ulp_up(x * y), torch.float32),
    "the sign of zero": (lambda x, y: -x, lambda x, y: 0 - x, torch.float32),
    "one output of two": (
        lambda x, y: ((x + y).softmax(-1), x + y),
        lambda x, y: ((x + y).softmax(-1), one_ulp_up(x + y)),
        torch.float32,
    ),
    "a mutated input": (lambda x, y: x.add_(y), lambda x, y: x.copy_(one_ulp_up(x + y)), torch.float32),
}


@pytest.mark.parametrize(("right", "wrong", "dtype"), PAIRS.values(), ids=PAIRS)
def test_another_rounding_fails(right, wrong, dtype):
    op = lk.from_torch(right, example(dtype), example(dtype))
    shapes = "; ".join([f"{dtype}[5x1031]".removeprefix("torch.")] * 2)
    cases = [lk.Case(shapes, values=values) for values in ("signed", "zero", "nearly constant", "offset")]
    assert lk.check(op, right, cases=cases, backend="host")
    assert lk.check(op, wrong, cases=cases, backend="host").failures


def flushed(x):
    return torch.where(x.abs() < torch.finfo(x.dtype).tiny, 0 * x, x)


def saturated(result, x, y):
    largest = torch.finfo(x.dtype).max
    return torch.where(x.isfinite() & y.isfinite(), result.clamp(-largest, largest), result)


AT_THE_ENDS_OF_THE_RANGE = {
    "a transpose": (lambda x, y: x.t().contiguous(), lambda x, y: flushed(x).t().contiguous()),
    "a join": (lambda x, y: torch.cat([x, y], 1), lambda x, y: torch.cat([x, flushed(y)], 1)),
    "a maximum": (lambda x, y: x.amax(1), lambda x, y: flushed(x).amax(1)),
    "a sort": (lambda x, y: tuple(x.sort()), lambda x, y: (flushed(x).sort().values, x.argsort())),
    "a sum": (lambda x, y: x + y, lambda x, y: saturated(x + y, x, y)),
    "a product": (lambda x, y: x * y, lambda x, y: saturated(x * y, x, y)),
    "a small product": (lambda x, y: x * y, lambda x, y: flushed(x * y)),
}


@pytest.mark.parametrize(("right", "wrong"), AT_THE_ENDS_OF_THE_RANGE.values(), ids=AT_THE_ENDS_OF_THE_RANGE)
def test_to_flush_or_to_saturate_fails(right, wrong):
    op = lk.from_torch(right, example(), example())
    assert lk.check(op, right, backend="host")
    assert "special" in {x.case.values for x in lk.check(op, wrong, backend="host").failures}


def running_mean(x, y):
    torch.nn.functional.batch_norm(x, y[0], torch.ones_like(y[0]), training=True)


def after_a_write_to_a_view(x, y):
    copy = x.clone()
    copy[:, :1] /= 3
    return copy


INEXACT = {
    "two steps": lambda x, y: x * y + y,
    "a division": lambda x, y: x / y,
    "a constant that is not held": lambda x, y: x * 0.1,
    "alpha": lambda x, y: torch.add(x, y, alpha=3),
    "a product with a mask": lambda x, y: x * (y > 0),
    "a rounding that a fused kernel skips": lambda x, y: x.half().float(),
    "a sum that is rounded twice": lambda x, y: (x + y).bfloat16(),
    "a sum of casts": lambda x, y: x.half() + y.half(),
    "a threshold that is not held": lambda x, y: torch.where(x > 0.1, x, y),
    "a branch on a sum": lambda x, y: torch.where(x + y > 1, x, y),
    "a wider out": lambda x, y: torch.add(x, y, out=torch.empty_like(x, dtype=torch.float64)),
    "a write to a view": after_a_write_to_a_view,
    "a write that the schema hides": running_mean,
}


@pytest.mark.parametrize("function", INEXACT.values(), ids=INEXACT)
def test_where_right_kernels_differ_the_bound_stays(function):
    op = lk.from_torch(function, example(), example())
    (output,) = infer(op, lk.Case("f32[4x8]; f32[4x8]")).outputs
    assert output.auto


def test_either_zero_passes_after_a_maximum():
    op = lk.from_torch(lambda x: x.relu(), example())
    case = lk.Case("f32[5x67]", values="signed")
    assert lk.check(op, lambda x: x * (x > 0), cases=[case], backend="host")
    assert lk.check(op, lambda x: one_ulp_up(x.relu()), cases=[case], backend="host").failures


def test_either_of_two_values_in_one_place_passes():
    def place(x, y, order=slice(None)):
        rows = torch.tensor([0, 0, 1])
        return y.index_put((rows[order],), x[:3][order])

    op = lk.from_torch(lambda x, y: place(x, y), example(), example())
    case = lk.Case("f32[8x67]; f32[8x67]", values="signed")
    assert infer(op, case).outputs[0].is_exact
    special = lk.Case("f32[8x67]; f32[8x67]", values="special")
    assert lk.check(op, lambda x, y: place(x, y, [2, 1, 0]), cases=[case, special], backend="host")


def test_a_large_case_in_which_a_loop_takes_more_steps_gets_the_bound():
    def sums(x):
        first, *rest = (part.amax(-1) for part in x.split(128, -1))
        return sum(rest, first), x.sum(0)

    run = lk.sweep(
        lk.from_torch(sums, example()), sums, cases=[lk.Case("f32[8192x1000]")], peers=[], backend="host"
    )
    assert {row["status"] for row in run.rows} == {"ok"}


def test_an_atol_counts_from_the_unrounded_result():
    op = lk.from_torch(lambda x, y: x + y, example(torch.bfloat16), example(torch.bfloat16), atol=1e-2)
    case = lk.Case("bf16[5x1031]; bf16[5x1031]", values="signed")
    assert lk.check(op, lambda x, y: (x.float() + y + 1e-3).bfloat16(), cases=[case], backend="host")
    assert lk.check(op, lambda x, y: (x.float() + y + 0.1).bfloat16(), cases=[case], backend="host").failures


def test_a_wide_integer_may_reach_16_bits_by_way_of_float32():
    whole = torch.arange(-8, 8, dtype=torch.int32)[None] + 2**30 + 2**22  # around a tie of bfloat16
    op, cases = lk.from_torch(lambda x: x.bfloat16(), whole), [lk.Case.of(whole.numpy())]
    assert lk.check(op, lambda x: x.bfloat16(), cases=cases, backend="host")
    assert lk.check(op, lambda x: (x + 2**23).bfloat16(), cases=cases, backend="host").failures


@pytest.mark.parametrize(
    "cast", [lambda x: x.half(), lambda x: torch.empty(x.shape, dtype=torch.half).copy_(x)]
)
def test_a_float64_may_reach_16_bits_by_way_of_float32(cast):
    past_a_tie = (2049 + 2.0**-20) * 2.0 ** torch.arange(-4, 4, dtype=torch.float64)[None]
    op, cases = lk.from_torch(cast, past_a_tie), [lk.Case.of(past_a_tie.numpy())]
    assert lk.check(op, lambda x: x.float().half(), cases=cases, backend="host")
    assert lk.check(op, lambda x: torch.from_numpy(x.numpy().astype("e")), cases=cases, backend="host")
    assert lk.check(op, lambda x: (x * 1.002).half(), cases=cases, backend="host").failures


EXACT = {
    **{name: (right, dtype) for name, (right, _, dtype) in PAIRS.items() if name != "one output of two"},
    "a choice": (lambda x, y: torch.where(x > y, 1 - x, y), torch.float16),
    "a clamp": (lambda x, y: (x * y).clamp(-0.5, 6), torch.float16),
}


@pytest.mark.slow
@pytest.mark.parametrize(("function", "dtype"), EXACT.values(), ids=EXACT)
def test_pytorch_and_labkit_pass_the_whole_check(function, dtype, backend):
    op = lk.from_torch(function, example(dtype), example(dtype))
    verdict = lk.check(op, function, backend=backend.name).require()
    assert verdict.max_ulp == 0
    if op.definition.has_kernel:
        lk.check(op, backend=backend.name).require()


@pytest.mark.filterwarnings("error")
def test_an_infinite_result_is_declared_with_no_warning():
    op = lk.from_torch(lambda x: x.masked_fill(x > 0, float("-inf")), example())
    assert infer(op, lk.Case("f32[4x8]")).outputs[0].is_exact
