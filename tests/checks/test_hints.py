"""A hint or a note must not name a fault that the impl does not have."""

import itertools
import warnings

import numpy as np
import pytest

import labkit as lk

ROWS = lk.Case("float32[67x5]", values="masked along n")


def check(op, impl, *cases):
    return lk.check(op, impl, cases=cases, backend="host")


def traits(verdict):
    return verdict.expect_failure().failures[0].traits


@pytest.mark.parametrize(("call", "values"), [(0, [91]), (0, [91, -91]), (1, [-1])])
def test_a_wrong_value_that_equals_the_poison_was_written(call, values):
    calls = itertools.count()

    def wrong(x, *, out):
        out[...] = np.abs(x)
        if next(calls) >= call:
            out[: len(values)] = values

    verdict = check(lk.abs, wrong, lk.Case("int8[100]"))
    assert "unwritten" not in traits(verdict)
    assert verdict.failures[0].got == values[0]
    assert "wrong" in verdict.failures[0].what


def test_a_byte_that_is_left_out_is_still_unwritten():
    def skips(x, *, out):
        out[1:] = np.abs(x[1:])

    assert "unwritten" in traits(check(lk.abs, skips, lk.Case("int8[100]")))


def test_the_largest_number_for_an_infinity_is_no_rounding_error():
    op = lk.declare("top", reference=lambda x: x.max(-1), inputs="x[n, d]", outputs="y[n]")
    verdict = check(op, lambda x: x.max(-1, initial=np.finfo(x.dtype).min), ROWS)
    (hint,) = verdict.hints
    assert "FLT_MAX" in hint


def test_the_least_integer_raises_no_warning():
    op = lk.declare("least", reference=lambda x: x.min(-1), inputs="x[n, d]", outputs="y[n]", dtypes="int8")
    cases = [lk.Case("int8[3x5]", values=values) for values in ("least", "tied")]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert check(op, lambda x: x.min(-1).clip(-127), *cases).hints


def test_a_small_error_in_float32_is_not_put_down_to_16_bits():
    op = lk.declare("scaled", reference=lambda x: x / 3 * x, inputs="x[n]", outputs="y[n]")
    (hint,) = check(op, lambda x: x / 3.001 * x, lk.Case("float32[800]")).hints
    assert "constant" in hint
    assert "lk.rounded" not in hint


def test_a_pytorch_reference_is_told_to_cast():
    torch = pytest.importorskip("torch")

    def reference(x, midway=torch.float32):
        return ((x.float() / 3).to(midway).float() * x.float()).to(x.dtype)

    def rounds(x):
        return reference(x, x.dtype)

    example, case = torch.randn(800).half(), lk.Case("float16[800]")
    hint = check(lk.from_torch(lambda x: reference(x), example), rounds, case).hints[-1]
    assert "cast" in hint
    assert "lk.rounded" not in hint
    assert check(lk.from_torch(rounds, example), rounds, case)
