"""Kernels that are wrong only where the reference jumps or saturates, which random floats never reach."""

import numpy as np
import pytest

import labkit as lk
from labkit.checks.check import generate

torch = pytest.importorskip("torch")
F = torch.nn.functional


def half_away(x):
    return x.trunc() + x.sign() * (x.frac().abs() >= 0.5)


def fixed_point(rounding):
    return lambda x: rounding((x * 16).clamp(-128, 127)).nan_to_num().to(torch.int8)


def in_place(rounding):
    return lambda x: rounding(x.float().div(4).clamp_(-100, 100))


def levels(right):
    return lambda x: torch.bucketize(x, torch.tensor([-1.25, 0.75, 3.5]), right=right)


PAIRS = {
    "half away from zero": (torch.round, half_away),
    "floor of x + 0.5": (lambda x: x.abs().round(), lambda x: (x.abs() + 0.5).floor()),
    "after a literal power of two": (fixed_point(torch.round), fixed_point(half_away)),
    "after a step in place": (in_place(torch.round), in_place(half_away)),
    "a threshold": (lambda x: F.hardshrink(x), lambda x: torch.where(x.abs() < 0.5, 0, x)),
    "a mask before a sum": (lambda x: (x * (x > 2.75)).sum(-1), lambda x: (x * (x >= 2.75)).sum(-1)),
    "a threshold in a table": (
        lambda x: (x[..., None] > torch.tensor([0.25, 2.75])).sum(-1),
        lambda x: (x[..., None] >= torch.tensor([0.25, 2.75])).sum(-1),
    ),
    "a threshold after a power of two": (lambda x: x * (x * 4 > 11), lambda x: x * (x * 4 >= 11)),
    "the side of a level": (levels(False), levels(True)),
    "+inf": (
        lambda x: x.nan_to_num(),
        lambda x: torch.where(x == torch.inf, x, x.nan_to_num()),
    ),
}


def check(op, impl, seed=0):
    """With only the cases that tell the pairs apart."""
    cases, _ = generate(op, lk.impl(print), "float32", None, seed)
    chosen = [x for x in cases if x.name == "jumps" or x.values.startswith("infinite")]
    return lk.check(op, impl, cases=chosen, backend="host")


@pytest.mark.parametrize(("right", "wrong"), PAIRS.values(), ids=PAIRS)
def test_a_fault_at_a_jump_fails(right, wrong):
    op = lk.from_torch(lambda x: right(x), torch.randn(4, 8))
    assert check(op, lambda x: right(x))
    assert check(op, lambda x: wrong(x)).failures


OF_TWO_INPUTS = {
    "a token": (lambda x, y: torch.where(y == 50256, 0, x), lambda x, y: x.clone(), torch.randint(9, (4, 8))),
    "an integer's threshold": (
        lambda x, y: x * (y > 50_000),
        lambda x, y: x * (y >= 50_000),
        torch.randint(9, (4, 8), dtype=torch.int32),
    ),
    "a threshold for each column": (lambda x, y: x * (x > y), lambda x, y: x * (x >= y), torch.randn(8)),
    "one threshold for all": (lambda x, y: x * (x > y), lambda x, y: x * (x >= y), torch.tensor(0.5)),
    "a tie in a value for each row": (
        lambda x, y: x + y.round()[:, None],
        lambda x, y: x + half_away(y)[:, None],
        torch.randn(4),
    ),
}


@pytest.mark.parametrize(("right", "wrong", "second"), OF_TWO_INPUTS.values(), ids=OF_TWO_INPUTS)
def test_a_fault_at_a_jump_of_another_input_fails_on_every_seed(right, wrong, second):
    op = lk.from_torch(right, torch.randn(4, 8), second)
    assert check(op, right)
    assert all(check(op, wrong, seed=seed).failures for seed in range(6))


def test_a_large_quotient_may_lose_its_units():
    op = lk.from_torch(lambda x: x // 3, torch.randn(4, 8))
    assert check(op, lambda x: x // 3)
    assert check(op, lambda x: (x / 3).trunc()).failures


def test_a_threshold_beyond_float16_leaves_finite_values_judged():
    op = lk.from_torch(lambda x: torch.where(x < -1e9, 0, x), torch.randn(4, 8).half())
    cases = [lk.Case("f16[5x67]", values=values) for values in ("signed", "masked")]
    assert lk.check(op, lambda x: torch.where(x < -1e9, 0, x), cases=cases, backend="host")
    assert lk.check(op, lambda x: torch.where(x.float() < -1e9, 0, x), cases=cases, backend="host")
    assert lk.check(op, lambda x: x.relu(), cases=cases, backend="host").failures


def test_an_exact_numpy_reference_lets_a_kernel_hold_its_threshold_in_float32():
    op = lk.declare("cut", inputs="x[n, d]", outputs="y[n, d]", reference=lambda x: np.where(x > 0.1, x, 0))
    assert check(op, lambda x: np.where(x > np.float32(0.1), x, 0))
    assert lk.check(op, lambda x: np.where(x > 0.11, x, 0), dtypes="float32", backend="host").failures


def test_a_gradient_gets_the_thresholds_of_its_backward_pass():
    op = lk.grad(lk.from_torch(lambda x: F.relu6(x), torch.randn(4, 8)))
    assert check(op, lambda dy, x: torch.where((x <= 0) | (x >= 6), 0, dy))
    assert check(op, lambda dy, x: torch.where((x <= 0) | (x > 6), 0, dy)).failures


def test_a_softmax_gets_no_infinity_and_may_still_fold_its_scale():
    op = lk.from_torch(lambda x: (x * 0.125).softmax(-1), torch.randn(4, 8))
    cases, _ = generate(op, lk.impl(print), "float32", None, 0)
    assert not [x for x in cases if x.values.startswith("infinite")]

    def folded(x):  # as a fused multiply-add gives it
        scale = float(np.float32(0.125 * np.log2(np.e)))
        return (x.double() * scale - x.amax(-1, keepdim=True) * scale).exp2()

    op = lk.from_torch(lambda x: (x * 0.125 - (x * 0.125).amax(-1, keepdim=True)).exp(), torch.randn(4, 8))
    case = lk.Case("float32[3x67]", values="offset")
    assert lk.check(op, lambda x: folded(x).float(), cases=[case], backend="host")
