"""Kernels that leave elements out, or never end."""

import numpy as np
import pytest

import labkit as lk


def first_failure(impl, case):
    verdict = lk.check(lk.exp if case.startswith("f") else lk.abs, impl, cases=lk.Case(case), backend="host")
    return verdict, verdict.failures[0]


@pytest.mark.parametrize("dtype", ["f16", "f32"])
def test_a_dropped_tail_is_named_beside_a_rounding_error(dtype):
    def both(x, *, out):
        out[:4096] = np.exp(x[:4096]) * 1.004

    verdict, failure = first_failure(both, f"{dtype}[4099]")
    assert str(failure).startswith(
        "3 of 4,099 elements were never written, and 4,096 more are wrong; at (4096,)"
    )
    assert "got" not in str(failure)
    assert "never written" in verdict.hints[0]
    assert verdict.max_ulp < 70_000


def test_noise_that_looks_like_the_poison_is_not_called_unwritten():
    def noise(x, *, out):
        out[...] = np.arange(x.size).astype("int8")

    assert "never written" not in str(first_failure(noise, "i8[4099]")[0])


def test_a_sum_into_what_was_there_is_not_called_unwritten():
    def accumulate(x, *, out):
        out += np.exp(x)

    verdict, failure = first_failure(accumulate, "f32[100]")
    assert "depends on what `out` held" in failure.what
    assert "never written" not in str(verdict)


def test_the_first_time_out_ends_a_check():
    source = (
        "__global__ void spin(const float* x, float* out) { while (*(volatile const float*)x != 1e30f) {} }"
    )
    kernel, calls = lk.Kernel(source, host_timeout=0.05), []

    @lk.dense_only
    def endless(x, *, out):
        if x.size:
            calls.append(x.size)
            kernel[1, 1](x, out)

    verdict = lk.check(lk.abs, endless, dtypes="f32", backend="host").expect_failure()
    assert len(calls) == len(verdict.failures) == 1
    assert "ran past the time limit" in verdict.failures[0].what
    assert verdict.left_out["an earlier case ran past the time limit"] > 20
