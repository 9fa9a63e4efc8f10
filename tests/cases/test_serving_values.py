"""The values and sizes that the kernels of serving and training need."""

import numpy as np
import pytest

import labkit as lk
from labkit.cases.hard_rows import hard_rows
from labkit.checks.check import generate


def cases_of(op, seed=0):
    return generate(op, lk.impl(np.copy), "f32", None, seed)[0]


def hard_cases(op, seed=0):
    return [x for x in cases_of(op, seed) if hard_rows(x.values) and x.arrays[0].nbytes < 8000]


@pytest.mark.parametrize(("constraint", "meets_zero"), [("positive", False), ("nonnegative", True)])
def test_a_nonnegative_input_has_zeros_and_nothing_below(constraint, meets_zero):
    def root(v):
        assert (np.isfinite(v) & (v >= 0)).all()
        return np.sqrt(v)

    op = lk.declare("root", inputs="v[n]", reference=np.sqrt, values={"v": constraint})
    lk.check(op, root, cases=hard_cases(op), backend="host").require()
    verdict = lk.check(op, lambda v: np.where(v, root(v), np.nan), cases=hard_cases(op), backend="host")
    assert bool(verdict.failures) == meets_zero


def test_an_op_that_only_mutates_has_no_case_about_out():
    op = lk.declare("negate", inputs="x[n, d]", outputs="", mutates="x", reference=np.negative)
    assert {case.out for case in cases_of(op)} == {"dense"}


def test_no_hard_row_is_shorter_than_a_top_k():
    op = lk.declare("top", inputs="x[n, d]", outputs="y[n, k]", reference=lambda x, k=4: np.sort(x)[:, -k:])
    assert min(case.arrays[0].shape[1] for case in hard_cases(op)) >= 4


def test_no_hard_row_runs_along_a_dimension_that_only_indices_have():
    op = lk.declare("bag", inputs="x[n, d] ids[b]:index(n)", reference=lambda x, ids: x[ids].sum(0))
    cases = cases_of(op)
    assert not any(case.values.endswith("along b") for case in cases)
    assert max(case.arrays[1].shape[0] for case in cases) > 2**17


def test_a_parameter_with_no_default_needs_params():
    op = lk.declare("scale", inputs="x[n]", reference=lambda x, step: x / step)
    with pytest.raises(TypeError, match=r"step.*params"):
        lk.check(op, op.reference, backend="host")


@pytest.mark.parametrize("seed", range(3))
def test_a_nan_past_a_length_must_not_reach_the_result(seed):
    def live(x, lengths):
        return (np.arange(x.shape[1]) < lengths[:, None])[..., None]

    def reference(x, lengths):
        return np.where(live(x, lengths), x, 0).sum((1, 2))

    values = {"lengths": lambda rng, shape, t: rng.integers(0, t + 1, shape)}
    op = lk.declare("pool", inputs="x[b, t, d] lengths[b]:index", reference=reference, values=values)
    cases = [case for case in cases_of(op, seed) if case.values.startswith("rare NaN")]
    cases.append(lk.Case("f32[3x3x3]; i64[3]"))
    lk.check(op, reference, cases=cases, backend="host").require()
    verdict = lk.check(op, lambda x, n: (x * live(x, n)).sum((1, 2)), cases=cases, backend="host")
    assert any("by zero" in hint for hint in verdict.hints)
