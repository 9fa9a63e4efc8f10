"""A verdict passes only where the same cases would have shown a fault."""

import numpy as np
import pytest

import labkit as lk


def row_sum(x):
    return x.astype("f4").sum(-1).astype(x.dtype)


def declare(reference=lambda x: x.sum(-1), **more):
    return lk.declare("op", inputs="x[n, d]", reference=reference, **more)


def check(op, impl, **more):
    return lk.check(op, impl, **{"dtypes": "f32", "backend": "host", **more})


def only(takes, impl=row_sum):
    def declining(x):
        if not takes(x):
            raise lk.Unsupported("not this one")
        return impl(x)

    return declining


def assert_inconclusive(verdict, advice):
    assert (verdict.ok, bool(verdict), verdict.inconclusive, verdict.failures) == (False, False, True, [])
    assert advice in str(verdict)
    assert "inconclusive" in verdict._repr_html_()
    for mark in (verdict.require, verdict.expect_failure):
        with pytest.raises(AssertionError):
            mark()


@pytest.mark.parametrize(
    "takes",
    [
        lambda x: x.shape == (1, 1),
        lambda x: x.shape[0] == 1,
        lambda x: x.shape[1] < 8,
        lambda x: x.shape[1] == 128,
    ],
)
def test_an_impl_that_declines_most_sizes(takes):
    assert_inconclusive(check(declare(), only(takes)), "sizes=")


def test_an_impl_that_declines_only_the_extremes_passes():
    check(declare(), only(lambda x: x.size and max(x.shape) <= 4096)).require()


def test_an_elementwise_impl_that_declines_all_hard_values():
    assert check(lk.abs, only(lambda x: np.isfinite(x).all(), np.abs)).inconclusive


def test_cases_of_your_own_need_no_coverage():
    lk.check(declare(), only(lambda x: x.size == 1), cases=lk.Case("f32[1x1]"), backend="host").require()


WEAK = {
    "atol": declare(lambda x: np.tanh(x), atol=2),
    "ulp": declare(lambda x: x.sum(-1), ulp=2**32),
    "cancelling": declare(lambda x: (np.tanh(x) + 1e9) - 1e9),
}


@pytest.mark.parametrize("name", WEAK)
def test_a_tolerance_that_passes_zeros_in_a_check_and_in_a_sweep(name):
    def zeros(x):
        return np.zeros_like(right := WEAK[name].reference(x)) + 0 * right

    case = lk.Case("f32[8x100]")
    assert_inconclusive(lk.check(WEAK[name], zeros, cases=case, backend="host"), "values=")
    run = lk.sweep(WEAK[name], zeros, cases=[case], backend="host")
    assert [(row["status"], row["time_us"]) for row in run.rows] == [("inconclusive", None)]
    assert not run.ok


def test_a_bound_that_is_strong_only_on_small_cases():
    op = declare(lambda x: (np.tanh(x) + 1e3 * x.size) - 1e3 * x.size)
    assert_inconclusive(check(op, np.tanh), "values=")


def test_each_output_needs_its_own_proof():
    op = declare(lambda x: (x.sum(-1), x.max(-1)), outputs="total[n] top[n]", atol={"top": 1e30})
    assert_inconclusive(check(op, lambda x: (row_sum(x), x.max(-1))), "for top")


def test_what_a_call_leaves_unchanged_is_no_proof():
    def write(x, cache):
        cache[0] = (np.tanh(x) + 1e9) - 1e9
        return cache

    op = lk.declare("write", inputs="x[d] cache[n, d]", outputs="", mutates="cache", reference=write)
    case = lk.Case("f32[64]; f32[32x64]")
    assert lk.check(op, lambda x, cache: cache[0].fill(0), cases=case, backend="host").inconclusive


@pytest.mark.parametrize(
    ("rows", "ok", "status"), [(0, True, "ok"), (3, True, "inconclusive"), (8, False, "inconclusive")]
)
def test_a_few_good_results_do_not_vouch_for_the_others(rows, ok, status):
    def reference(x):
        offset = np.where(np.arange(len(x)) < rows, 1e9, 0)[:, None]
        return (np.tanh(x) + offset) - offset

    op, case = declare(reference), lk.Case("f32[10x64]")
    verdict = lk.check(op, np.tanh, cases=case, backend="host")
    assert (verdict.ok, "30%" in str(verdict).splitlines()[0]) == (ok, rows == 3)
    assert lk.sweep(op, np.tanh, cases=[case], backend="host", rounds=1).rows[0]["status"] == status


def test_an_op_that_gives_only_zeros_can_pass():
    check(declare(np.zeros_like), np.zeros_like).require()


def test_the_headline_gives_the_share_that_was_not_judged():
    op, x = declare(lambda x: np.sqrt(x * x)), np.ones((1, 25), "f4")
    x[:, :7] = 1e30
    verdict = lk.check(op, op.reference, cases=lk.Case.of(x), backend="host").require()
    assert "28%" in str(verdict).splitlines()[0]


def test_the_headline_names_a_dtype_that_was_not_checked():
    verdict = check(declare(), only(lambda x: x.dtype == "f4"), dtypes=["f16", "f32"]).require()
    assert "float16" in str(verdict).splitlines()[0]


@pytest.mark.slow
def test_a_dtype_that_is_asked_for_must_be_judged():
    op = lk.fuse(lambda x: lk.sum(x * x, axis=-1))
    assert check(op, None, dtypes=["int8", "complex64"]).inconclusive


def raising(on):
    def reference(x):
        if on(x.shape):
            raise RuntimeError("not this shape")
        return x.sum(-1)

    return declare(reference)


def test_a_reference_that_raises_costs_that_case_alone():
    whole = check(declare(), row_sum)
    verdict = check(raising(lambda shape: shape == (3, 33)), row_sum).require()
    assert verdict.passed == whole.passed - 1
    assert [n for reason, n in verdict.left_out.items() if "not this shape" in reason] == [1]
    assert check(raising(lambda shape: shape == (3, 33)), lambda x: row_sum(x[:, :4000])).failures


def test_a_bug_of_the_reference_under_another_parameter_is_counted():
    def reference(x, flag=False):
        return x.sum(-1).misspelt if flag else x.sum(-1)

    verdict = check(declare(reference), lambda x, flag=False: row_sum(x))
    assert any("misspelt" in reason for reason in verdict.left_out)


def test_a_reference_that_nearly_always_raises_proves_nothing():
    assert_inconclusive(check(raising(lambda shape: shape[1] > 4), row_sum), "sizes=")


def test_a_reference_that_always_raises_gives_its_own_error():
    with pytest.raises(RuntimeError, match="not this shape"):
        check(raising(all), row_sum)


def test_tune_picks_no_candidate_that_is_not_proved():
    def build(rows):
        return only(lambda x: rows == "any" or x.shape in ((1, 1), (8, 100)))

    tuned = lk.tune(
        declare(), build, grid={"rows": ["one", "any"]}, shapes="8x100", dtypes="f32", backend="host"
    )
    assert list(tuned.df.sort_values("rows").status) == ["ok", "inconclusive"]
