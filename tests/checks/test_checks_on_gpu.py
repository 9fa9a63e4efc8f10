"""The checks that need a GPU: compute-sanitizer, sizes past 2^32, and all 2^32 pairs."""

import pytest

import labkit as lk
from tests.checks.impls import dense

CASES = [lk.Case("float32[0]; float32[0]"), lk.Case("float32[1024]; float32[1024]")]


@pytest.mark.parametrize(
    ("kernel", "finding"),
    [("add_reading_past_the_end", "memcheck: Invalid __global__ read"), ("add_with_a_race", "racecheck: ")],
)
def test_the_sanitizer_finds_what_values_cannot_show(cuda, kernel, finding):
    lk.check(lk.add, dense(kernel), cases=CASES).require()
    verdict = lk.check(lk.add, dense(kernel), cases=CASES, sanitize=True)
    (failure,) = verdict.failures
    assert failure.what.startswith(finding)
    assert failure.case is CASES[1]
    assert verdict.replay.endswith("sanitize=True)")


def test_the_sanitizer_passes_each_of_the_engines_walks(cuda):
    others = ["[259x136] offset", "[136]", "[259x1]", "[259x136] transposed", "[259x136] reversed"]
    cases = [lk.Case(f"float16[259x136]; float16{other}") for other in others]
    cases.append(lk.Case("float16[264x136]; float16[264x136] transposed"))
    verdict = lk.check(lk.add, cases=cases, sanitize=True).require()
    assert "memcheck and racecheck are clean on 6 cases" in str(verdict)


def test_huge_cases_find_a_32_bit_index(cuda, much_memory):
    try:
        assert not lk.check(lk.abs, dtypes="int8", huge=True).require().left_out
        verdict = lk.check(lk.abs, dense("abs_with_32_bit_index"), dtypes="int8", huge=True)
    finally:
        cuda.release()
    (failure,) = verdict.failures
    assert failure.index[0] >= 2**32
    assert "an index is too narrow" in verdict.hints[-1]


def test_all_pairs(cuda):
    try:
        survey = lk.check_exhaustive(lk.divide, dtype="float16").require()
    finally:
        cuda.release()
    assert survey.histogram.tolist() == [2**32] + [0] * 7


def test_cupys_own_kernels_flush_subnormals(cuda):
    verdict = lk.check(lk.add, cuda.xp.add, dtypes="float32")
    assert str(verdict).startswith("FAILED: cupy.add as add")
    assert "only subnormals" in verdict.hints[0]
    lk.check(lk.add, cuda.xp.add, dtypes="float64").require()
