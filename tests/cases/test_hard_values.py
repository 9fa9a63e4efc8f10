"""Hard values reach every input, and every dimension that is written as a number."""

import numpy as np
import pytest

import labkit as lk
from labkit.cases.calls import infer
from labkit.cases.drawing import draw_arrays
from labkit.cases.hard_rows import hard_rows
from labkit.checks.check import generate


def hard_cases(op, dtype="f32"):
    cases = generate(op, lk.impl(np.copy), dtype, None, 0)[0]
    return [x for x in cases if hard_rows(x.values) and max(each.nbytes for each in x.arrays) < 8000]


def drawn(op, dtype="f32"):
    rng = np.random.default_rng(0)
    return [draw_arrays(rng, case, infer(op, case).arrays) for case in hard_cases(op, dtype)]


def check(op, impl):
    return lk.check(op, impl, cases=hard_cases(op), backend="host")


def merge(a, lse_a, b, lse_b):
    top = np.maximum(lse_a, lse_b)
    top = np.where(top == -np.inf, 0, top)
    x, y = np.exp(lse_a - top), np.exp(lse_b - top)
    total = np.where(x + y == 0, 1, x + y)
    return a * (x / total)[..., None] + b * (y / total)[..., None]


@pytest.mark.parametrize("lead", ["", "n", "4"])
def test_merging_states_meets_one_empty_state_and_two(lead):
    row = f"{lead}, d" if lead else "d"
    inputs = f"a[{row}] lse_a[{lead}] b[{row}] lse_b[{lead}]"
    op = lk.declare("merge", inputs=inputs, reference=merge, values={"a": "finite", "b": "finite"})

    def wrong_if(count):
        def impl(a, lse_a, b, lse_b):
            empty = 1 * (lse_a == -np.inf) + (lse_b == -np.inf)
            return np.where((empty == count)[..., None], np.float32(np.nan), merge(a, lse_a, b, lse_b))

        return impl

    assert check(op, merge).ok
    assert check(op, wrong_if(2)).failures
    assert {"lse_a", "lse_b"} <= {hard_rows(x.case.values).operand for x in check(op, wrong_if(1)).failures}


def test_stacked_states_are_all_empty_in_some_row():
    op = lk.declare("op", inputs="o[n, s, d] lse[n, s]", reference=lambda o, lse: o * np.exp(lse)[..., None])
    assert any((lse == -np.inf).all(-1).any() for _, lse in drawn(op))


@pytest.mark.parametrize("inputs", ["x[n, 16, d]", "x[16, n, d]", "x[n, 16, 4]", "x[n, d, 16]"])
def test_a_number_gets_hard_rows_in_any_position(inputs):
    op = lk.declare("op", inputs=inputs, reference=np.copy)
    axis = inputs[2:-1].split(", ").index("16")
    assert any(np.isinf(x).sum(axis).max() == 15 and not np.isinf(x).all(axis).any() for (x,) in drawn(op))


def test_constraints_hold_and_a_lower_rank_masks_no_whole_row():
    def softmax(x, bias, shift, scale, gain):
        weights = np.exp((z := (x + bias + shift[:, None]) * scale) - z.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True) * gain

    values = {"x": "finite", "scale": "positive", "gain": "finite"}
    op = lk.declare("op", inputs="x[n, d] bias[d] shift[n] scale[] gain[d]", reference=softmax, values=values)
    _, biases, shifts, scales, gains = zip(*drawn(op), strict=True)
    assert any(np.isinf(x).any() for x in biases)
    assert any(np.isnan(x).any() for x in shifts)
    assert not any(np.isinf(x).any() for x in shifts)
    assert 0 < min(scales) < 0.01 < 1e6 < max(scales) < np.inf
    assert all(np.isfinite(x).all() for x in gains)
    assert any(not x.any() for x in gains)


@pytest.mark.parametrize(("dtype", "level"), [("f32", -1e7), ("f16", -60_000)])
def test_some_rows_are_constant_and_far_from_zero(dtype, level):
    assert any((x == level).all(-1).any() for (x,) in drawn(lk.log_softmax, dtype))
