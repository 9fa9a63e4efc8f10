"""A user's derivative, against the slope of its op's reference."""

import math
import re

import numpy as np
import pytest

import labkit as lk
from labkit.checks import slopes
from labkit.checks.check import generate, subject_of
from labkit.checks.slopes import judge_derivatives
from tests.numpy_rules import BF16

ONE, TWO = "f32[4x33]; f32[4x33]", "f32[4x33]; f32[4x33]; f32[4x33]"
ROWS, TOTALS = "f32[3x7]; f32[3x7]", "f32[3]; f32[3x7]"
ERF = np.frompyfunc(math.erf, 1, 1)


def own(reference, derivative, inputs="x", **more):
    """Nothing is compiled, so any expression will do."""
    return lk.elementwise("own", "x", inputs=inputs, reference=reference, derivative=derivative, **more)


def found(gradient, case, **params):
    """The traits of the failures, and "no slope" for each doubt."""
    cases = [lk.Case(case, params)] if isinstance(case, str) else case
    outcomes = judge_derivatives(gradient, cases)
    return [trait for each in outcomes for trait in (["no slope"] if each.doubt else each.failure.traits)]


def scaled(derivative, factor):
    return lambda dy, *args, **params: derivative(dy * factor, *args, **params)


def silu_slope(dy, x):
    return dy * lk.sigmoid(x) * (1 + x * (1 - lk.sigmoid(x)))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


COS = lk.elementwise("cos", "cos(x)", inputs="x", reference=np.cos)
SQUARE = own(np.square, lambda dy, x: 2 * dy * x)
HALVED = own(np.square, lambda dy, x: dy * x)

UNARY = {
    "square": (np.square, lambda dy, x: 2 * dy * x),
    "relu": (lambda x: np.maximum(x, 0), lambda dy, x: dy * (x >= 0)),
    "abs": (np.abs, lambda dy, x: lk.where(x < 0, -dy, dy)),
    "clip": (lambda x: np.clip(x, -1, 1), lambda dy, x: dy * (abs(x) < 1)),
    "pole": (lambda x: 1 / (x - 1), lambda dy, x: -dy / (x - 1) ** 2),
    "tan": (np.tan, lambda dy, x: dy / COS(x) ** 2),
    "log": (np.log, lambda dy, x: dy / x),
    "arccosh": (np.arccosh, lambda dy, x: dy * lk.rsqrt(x * x - 1)),
    "exp": (np.exp, lambda dy, x: dy * lk.exp(x)),
    "overflowing": (sigmoid, lambda dy, x: dy * lk.exp(x) / (1 + lk.exp(x)) ** 2),
    "steep": (
        lambda x: np.logaddexp(0, 99 * x),
        lambda dy, x: 99 * dy * lk.exp(99 * x) / (1 + lk.exp(99 * x)),
    ),
    "softplus": (lambda x: np.log(1 + np.exp(x)), lambda dy, x: lk.where(x > 20, dy, dy * lk.sigmoid(x))),
    "cancelling": (lambda x: np.log(1 - sigmoid(x)), lambda dy, x: -dy * lk.sigmoid(x)),
    "underflowing": (lambda x: np.log(np.exp(x)), lambda dy, x: dy),
    "rippled": (lambda x: x + np.sin(100 * x) / 100, lambda dy, x: dy * (1 + COS(100 * x))),
    "huge": (lambda x: 1e30 * x * x, lambda dy, x: 2e30 * dy * x),
    "tiny": (lambda x: 1e-30 * x * x, lambda dy, x: 2e-30 * dy * x),
    "offset": (lambda x: 1e4 + np.tanh(x), lambda dy, x: dy * (1 - lk.tanh(x) ** 2)),
    "opaque": (ERF, lambda dy, x: dy * 2 / math.sqrt(math.pi) * lk.exp(-x * x)),
    "raising": (np.frompyfunc(math.log, 1, 1), lambda dy, x: dy / x),
    "in float32": (lambda x: np.float32(x) * sigmoid(np.float32(x)), silu_slope),
}


@pytest.mark.parametrize("name", UNARY)
def test_a_right_derivative_passes_and_one_that_is_1_percent_off_fails(name):
    reference, derivative = UNARY[name]
    assert found(lk.grad(own(reference, derivative)), ONE) == []
    assert found(lk.grad(own(reference, scaled(derivative, 1.01))), ONE) == ["derivative"]


@pytest.mark.parametrize("dtype", [np.float16, BF16])
@pytest.mark.parametrize(
    ("reference", "derivative"),
    [
        (lambda x, cut: cut(x), lambda dy, x: dy),
        (lambda x, cut: cut(np.tanh(x)), lambda dy, x: dy * (1 - lk.tanh(x) ** 2)),
        (lambda x, cut: x * cut(sigmoid(x)), silu_slope),
    ],
)
def test_a_reference_that_rounds_to_16_bits_still_has_a_slope(reference, derivative, dtype):
    def rounding(x):
        return reference(x, lambda y: y.astype(dtype).astype(float))

    assert found(lk.grad(own(rounding, derivative)), ONE) == []
    assert found(lk.grad(own(rounding, scaled(derivative, 2))), ONE) == ["derivative"]


@pytest.mark.parametrize(
    "derivative",
    [
        lambda dy, x: 2 * x,
        lambda dy, x: 2 * abs(dy) * x,
        lambda dy, x: None,
        lambda dy, x: 2 * dy * abs(x),
        lambda dy, x: 2 * dy * lk.exp(lk.log(x)),
        lambda dy, x: 2 * dy * lk.minimum(x, 1e4),
        lambda dy, x: lk.where(abs(x) < 1e-3, 0, 2 * dy * x),
        lambda dy, x: lk.where((x > 3) & (x < 3.2), 0, 2 * dy * x),
        lk.multiply,
    ],
)
def test_wrong_derivatives_of_a_square(derivative):
    assert found(lk.grad(own(np.square, derivative)), ONE) == ["derivative"]


def test_the_failure_gives_the_point_the_value_and_the_slope():
    (outcome,) = judge_derivatives(lk.grad(HALVED), [lk.Case(ONE)])
    x, dy, value, slope = map(float, re.findall(r"-?\d+\.\d+(?:e-?\d+)?", str(outcome.failure)))
    assert (value, slope) == pytest.approx((dy * x, 2 * dy * x), rel=1e-4)


@pytest.mark.parametrize("shapes", [TWO, "f32[4x33]; f32[4x33]; f32[33]", "bf16[9]; bf16[]; bf16[9]"])
@pytest.mark.parametrize(
    ("derivative", "wrong"),
    [
        (lambda dy, x, y: (dy * y * y, 2 * dy * x * y), ""),
        (lambda dy, x, y: (dy * y * y, dy * x * y), "y"),
        (lambda dy, x, y: (None, 2 * dy * x * y), "x"),
        (lambda dy, x, y: (2 * dy * x * y, dy * y * y), "xy"),
    ],
)
def test_each_input_that_is_asked_for_is_judged(derivative, wrong, shapes):
    op = own(lambda x, y: x * y * y, derivative, "x y")
    assert found(lk.grad(op), shapes) == ["derivative"] * len(wrong)
    assert [name for name in "xy" if found(lk.grad(op, name), shapes)] == list(wrong)


def test_any_convention_passes_at_kinks_and_ties():
    larger = own(np.maximum, lambda dy, x, y: (dy * (x >= y), dy * (y >= x)), "x y")
    ties = np.array([0.0, 1, -1, 0, 2])
    assert found(lk.grad(larger), [lk.Case.of(ties + 3, ties, ties)]) == []
    assert found(lk.grad(lk.fuse(lambda x: larger(larger(x, 0), 0))), ONE) == []


def test_a_users_own_values_are_tried():
    op = own(np.square, lambda dy, x: lk.where(abs(x - 77) < 1e-3, 0, 2 * dy * x))
    assert found(lk.grad(op), [lk.Case.of(np.ones(3), np.full(3, 77.0))]) == ["derivative"]


@pytest.mark.parametrize("levels", [1, 7, 127, 1000])
def test_a_straight_through_estimator_fails_and_a_zero_passes(levels):
    def quantise(x):
        return np.round(x * levels) / levels

    assert found(lk.grad(own(quantise, lambda dy, x: dy)), ONE) == ["derivative"]
    assert found(lk.grad(own(quantise, lambda dy, x: None)), ONE) == []


@pytest.mark.parametrize("reference", [lambda x: x * np.nan, lambda x: 1 / 0])
def test_a_derivative_that_cannot_be_judged_does_not_pass(reference):
    assert found(lk.grad(own(reference, lambda dy, x: dy)), ONE) == ["no slope"]


def norm(x, *, eps=1e-3):
    return x * lk.rsqrt(lk.mean(x * x, -1, keepdims=True) + eps)


def norm_reference(x, *, eps=1e-3):
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + eps)


def norm_slope(dy, x, *, eps):
    scale = lk.rsqrt(lk.mean(x * x, -1, keepdims=True) + eps)
    return scale * (dy - x * scale * scale * lk.mean(dy * x, -1, keepdims=True))


@pytest.mark.parametrize(
    "reference", [None, norm_reference, lambda x, eps: norm_reference(x, eps=eps).astype(BF16)]
)
def test_a_chain_that_reduces_and_has_a_parameter(reference):
    def judged(derivative, case=ROWS, **params):
        return found(lk.grad(lk.fuse(norm, reference=reference, derivative=derivative)), case, **params)

    def with_the_default(dy, x, eps):
        return norm_slope(dy, x, eps=1e-3)

    assert judged(norm_slope, eps=0.5) == judged(with_the_default) == []
    assert judged(with_the_default, eps=0.5) == ["derivative"]
    assert judged(scaled(norm_slope, 1.01), "bf16[4096x4096]; bf16[4096x4096]") == ["derivative"]


def test_a_chain_is_judged_by_its_reference_before_its_steps():
    op = lk.fuse(lambda x: x * x, reference=lambda x: x**3, derivative=lambda dy, x: 2 * dy * x)
    assert found(lk.grad(op), ONE) == ["derivative"]


def test_a_rounding_step_and_a_masked_result_do_not_hide_the_slope():
    def masked(x, mask):
        return lk.masked_fill(x.astype("bfloat16") * 0.1 - lk.max(x, -1, keepdims=True), mask, -np.inf)

    derivative = lk.grad(lk.fuse(masked))
    for factor, wanted in ((1, []), (1.01, ["derivative"])):
        op = lk.fuse(masked, derivative=lambda dy, x, mask, k=factor: (derivative(dy * k, x, mask), None))
        assert found(lk.grad(op), f"{ROWS}; bool[3x7]") == wanted


def test_a_large_case_keeps_the_length_of_its_rows():
    op = lk.fuse(lambda x: lk.mean(x, -1), derivative=lambda dy, x: dy[:, None] / 2048)
    assert found(lk.grad(op), "f32[2048]; f32[2048x2048]") == []
    assert found(lk.grad(op), "f32[2048]; f32[2048x2000]") == ["derivative"]


def test_an_input_with_a_value_for_each_row():
    def judged(derivative):
        op = lk.fuse(lambda x, s: x * s[:, None], derivative=derivative)
        return found(lk.grad(op), f"{ROWS}; f32[3]")

    assert judged(lambda dy, x, s: (dy * s[:, None], lk.sum(dy * x, -1))) == []
    assert judged(lambda dy, x, s: (dy, lk.mean(dy * x, -1))) == ["derivative"] * 2


def test_a_cotangent_that_underflows_is_no_fault():
    assert found(lk.grad(SQUARE), [lk.Case.of(np.full(2, 3e-323), np.array([0.3, 1.7]))]) == []


def test_each_result_of_a_chain_counts():
    def judged(derivative):
        op = lk.fuse(lambda x: (x * x, lk.sum(x, -1), x > 0), derivative=derivative)
        return found(lk.grad(op), "f32[3x7]; f32[3]; f32[3x7]; f32[3x7]")

    assert judged(lambda dys, x: 2 * x * dys[0] + dys[1][:, None]) == []
    assert judged(lambda dys, x: 2 * x * dys[0]) == ["derivative"]


def test_a_step_of_another_chain_is_judged_on_the_values_that_it_meets():
    def inside(step, before=lambda x: x):
        return lk.grad(lk.fuse(lambda x: lk.sum(1e-9 * step(before(x)) + x, -1)))

    if_positive = own(np.abs, lambda dy, x: dy)
    assert found(inside(SQUARE), TOTALS) == found(inside(if_positive, lk.exp), TOTALS) == []
    assert found(inside(HALVED), TOTALS) == found(inside(if_positive), TOTALS) == ["derivative"]
    wrong_chain = lk.fuse(norm, derivative=lambda dy, x, eps: dy)
    assert found(inside(wrong_chain), TOTALS) == ["derivative"]


def test_a_derivative_that_does_not_change_the_gradient_passes():
    detach = lk.fuse(lambda x: x, derivative=lambda dy, x: None)

    def shifted(x):
        return x - detach(lk.max(x, -1, keepdims=True))

    assert found(lk.grad(lk.fuse(lambda x: lk.softmax(shifted(x)))), ROWS) == []
    assert found(lk.grad(lk.fuse(shifted)), ROWS) == ["derivative"]
    replaced = lk.fuse(lambda x: HALVED(x), derivative=lambda dy, x: 2 * dy * x)
    assert found(lk.grad(replaced), ONE) == []


def test_a_second_gradient_rests_on_both_derivatives():
    def cube(square):
        return lk.grad(lk.grad(own(lambda x: x**3, lambda dy, x: 3 * dy * square(x))))

    assert found(cube(SQUARE), TWO) == []
    assert found(cube(HALVED), TWO) == found(lk.grad(lk.grad(HALVED)), TWO) == ["derivative"]


def test_generated_cases_show_a_wrong_axis():
    def judged(axis):
        op = lk.fuse(lambda x: lk.mean(x, -1, keepdims=True), derivative=lambda dy, x: dy / x.shape[axis])
        gradient = lk.grad(op)
        return found(gradient, generate(gradient, subject_of(gradient, None), "float32", None, 0)[0])

    assert (judged(-1), judged(0)) == ([], ["derivative"])


def test_the_derivatives_of_builtins_are_not_sampled(monkeypatch):
    monkeypatch.setattr(slopes, "draw_arrays", None)
    chain = lk.fuse(lambda x: lk.max(lk.softmax(x.astype("float64")) * x, -1))
    assert found(lk.grad(chain), TOTALS) == found(lk.grad(lk.softmax), ROWS) == found(HALVED, "f32[3]") == []
