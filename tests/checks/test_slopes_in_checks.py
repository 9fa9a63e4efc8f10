"""`check` and `sweep` of a gradient whose derivative is the user's."""

import numpy as np
import pytest

import labkit as lk


def gradient(factor):
    op = lk.elementwise(
        "square", "x * x", inputs="x", reference=np.square, derivative=lambda dy, x: factor * dy * x
    )
    return lk.grad(op), lambda dy, x: factor * dy * x


@pytest.mark.parametrize("factor", [1, 2])
def test_an_impl_does_not_pass_by_agreeing_with_a_wrong_derivative(factor):
    verdict = lk.check(*gradient(factor), cases=[lk.Case("f32[33]; f32[33]")], backend="host")
    assert verdict.passed == 1
    assert [each.traits for each in verdict.failures] == ([] if factor == 2 else [{"derivative"}])


@pytest.mark.parametrize(("factor", "status"), [(1, "wrong"), (2, "ok")])
def test_a_sweep_does_not_time_a_wrong_derivative(factor, status):
    results = lk.sweep(*gradient(factor), shapes=[64], dtypes="float32", backend="host")
    assert {row["status"] for row in results.rows} == {status}


def test_a_reference_with_no_slope_is_inconclusive():
    op = lk.elementwise("same", "x", inputs="x", reference=lambda x: x * np.nan, derivative=lambda dy, x: dy)
    case = lk.Case("f32[33]; f32[33]")
    assert lk.check(lk.grad(op), cases=case, backend="host").inconclusive
    assert lk.sweep(lk.grad(op), cases=[case], backend="host").rows[0]["status"] == "inconclusive"


@pytest.mark.parametrize("step", [1, -1])
def test_the_derivative_of_a_flip_is_not_judged_element_by_element(step):
    op = lk.fuse(lambda x: x[:, ::-1] * 2, derivative=lambda dy, x: dy[:, ::step] * 2)
    verdict = lk.check(lk.grad(op), cases=[lk.Case("f32[4x8]; f32[4x8]")], backend="host")
    assert bool(verdict) == (step == -1)
