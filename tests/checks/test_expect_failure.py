import pytest

import labkit as lk
from labkit.errors import Unsupported

CASES = [lk.Case("float32[8]"), lk.Case("float32[9]")]


def check(impl):
    return lk.check(lk.negative, impl, cases=CASES, backend="host")


def raising(error):
    def impl(x):
        raise error

    return impl


@pytest.mark.parametrize(
    "impl",
    [lambda x: x + 0, lambda x: -x.reshape(2, 4).ravel(), raising(lk.LaunchError("out of bounds"))],
    ids=["wrong values", "raises on one case", "faults"],
)
def test_a_real_failure_is_marked_and_the_verdict_returned(impl):
    verdict = check(impl)
    assert not verdict.record()["expected"]
    assert verdict.expect_failure() is verdict
    assert verdict.record()["expected"]


@pytest.mark.parametrize(
    ("impl", "cause"),
    [
        (lambda x: -x, "there was none.\nPASSED"),
        (raising(Unsupported("not today")), "there was none.\nNOTHING WAS CHECKED"),
        (raising(NameError("kernel")), "never gave a result"),
        (raising(lk.CompileError("a typo")), "never gave a result"),
    ],
)
def test_a_pass_or_an_impl_that_never_ran_is_refused(impl, cause):
    verdict = check(impl)
    with pytest.raises(AssertionError, match=cause):
        verdict.expect_failure()
    assert not verdict.record()["expected"]
