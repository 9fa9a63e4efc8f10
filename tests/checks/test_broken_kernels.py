"""Each broken kernel is rejected for its own reason, and the right ones beside them pass."""

import re
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pytest

import labkit as lk
from tests.checks import impls
from tests.checks.impls import dense


class Subject(NamedTuple):
    op: lk.Op
    impl: Any
    dtype: str = "float32"
    params: dict | None = None

    def check(self, backend):
        return lk.check(self.op, self.impl, dtypes=self.dtype, params=self.params, backend=backend.name)


def adding(name, **keywords):
    return Subject(lk.add, dense(name, **keywords))


RIGHT = {
    "add": adding("add"),
    "add, one element a thread": adding("add_once_a_thread"),
    "add in float16": Subject(lk.add, dense("add_half"), "float16"),
    "divide": Subject(lk.divide, dense("divide")),
    "equal": Subject(lk.equal, dense("equal")),
    "not_equal": Subject(lk.not_equal, dense("not_equal"), "float16"),
    "less, in any layout": Subject(lk.less, impls.less_strided()),
    "complex abs": Subject(lk.abs, dense("complex_abs"), "complex64"),
    "astype": Subject(lk.astype, dense("to_bfloat16"), params={"dtype": "bfloat16"}),
    "masked_fill": Subject(lk.masked_fill, impls.masked_fill("float64"), "float64"),
    "one_hot": Subject(lk.one_hot, impls.one_hot(), "int64"),
}


def gave(function):
    """The smallest failure's result is this function of its inputs."""
    return lambda failure: failure.got == function(*failure.inputs.values())


def says(pattern):
    return lambda failure: re.search(pattern, str(failure))


def off_by_one(failure):
    return failure.ulp == 1


NEVER_WRITTEN, LAST_BIT, SCALARS = "never written", "only the last bit", "only with some scalars"
MILLION = "over a million"

# The subject, what must be true of its smallest failure, and the start or a part of each hint.
BROKEN = {
    # The five original kernels' mistakes.
    "divide that adds": (Subject(lk.divide, dense("divide_that_adds")), gave(np.add), []),
    "grid and block swapped": (
        adding("add", grid=lambda count: (256, impls.blocks(count))),
        says("raised LaunchError.*4097"),
        [MILLION],
    ),
    "rank fixed at 4": (
        Subject(lk.less, impls.less_strided(most_dims=4)),
        lambda failure: len(failure.index) == 5,
        ["5 or more dimensions"],
    ),
    "int64 fill through a float": (
        Subject(lk.masked_fill, impls.masked_fill("float32"), "int64"),
        says("value = 16777217, got 16777216"),
        [SCALARS],
    ),
    "float64 fill through a float": (
        Subject(lk.masked_fill, impls.masked_fill("float32"), "float64"),
        says("value = 0.1, got 0.10000000149"),
        [SCALARS],
    ),
    "equality with a tolerance": (
        Subject(lk.equal, dense("equal_with_tolerance")),
        lambda failure: failure.got and 0 < abs(np.subtract(*failure.inputs.values())) < 1e-8,
        [],
    ),
    "swapped and negated when the shorter is first": (
        Subject(lk.less, impls.less_strided(negate_if_swapped=True)),
        says("got True, wanted False"),
        ["only ties and NaN", "operands differ in shape"],
    ),
    "row * depth overflows": (
        Subject(lk.one_hot, impls.one_hot(Offset="uint16"), "int64"),
        lambda failure: failure.case.text == "int64[9x31]" and failure.case.params["depth"] == 1000,
        [NEVER_WRITTEN],
    ),
    "bad indices clamped": (
        Subject(lk.one_hot, impls.one_hot(kClamp=True), "int64"),
        lambda failure: failure.got == 1 and not 0 <= failure.inputs["indices"] < 10,
        [],
    ),
    # Values.
    "int64 fill through a double": (
        Subject(lk.masked_fill, impls.masked_fill("float64"), "int64"),
        says("got 9007199254740992, wanted 9007199254740993"),
        [SCALARS],
    ),
    "fill by memset": (
        Subject(lk.masked_fill, impls.masked_fill("float64", kZeroByMemset=True), "float64"),
        says("got 0.0, wanted -0.0"),
        ["sign of zero", SCALARS],
    ),
    "reciprocal for a division": (
        Subject(lk.divide, dense("divide_by_reciprocal")),
        gave(lambda x, y: x * (1 / y)),
        [],
    ),
    "negated ties": (
        Subject(lk.less, dense("less_as_negated_greater")),
        says("got True"),
        ["only ties and NaN"],
    ),
    "equality of bits": (
        Subject(lk.equal, dense("equal_bits")),
        says(r"x = -?0.0, y = -?0.0, got False"),
        ["only ties"],
    ),
    "int64 compared as doubles": (
        Subject(lk.equal, dense("equal_through_double"), "int64"),
        lambda failure: failure.got and abs(int(failure.inputs["x"])) >= 2**53,
        [],
    ),
    "ordered not_equal": (
        Subject(lk.not_equal, dense("not_equal_ordered"), "float16"),
        says("nan.*got False"),
        ["involve NaN"],
    ),
    "maximum that drops NaN": (
        Subject(lk.maximum, dense("maximum_dropping_nan")),
        says("NaN against a number"),
        ["involve NaN"],
    ),
    "saturating add": (Subject(lk.add, dense("add_saturating"), "int8"), says("got (127|-128),"), []),
    "negated subtraction": (
        Subject(lk.subtract, dense("subtract_negated")),
        says("got -0.0"),
        ["sign of zero"],
    ),
    "product through a double": (
        Subject(lk.multiply, dense("multiply_through_double"), "int64"),
        gave(lambda x, y: int(float(x) * float(y))),
        [],
    ),
    "squares overflow": (
        Subject(lk.abs, dense("complex_abs_by_squares"), "complex64"),
        says("got (inf|0.0),"),
        [],
    ),
    "rounding twice": (
        Subject(lk.astype, dense("to_half_through_float"), "float64", {"dtype": "float16"}),
        off_by_one,
        [LAST_BIT],
    ),
    "truncation to bfloat16": (
        Subject(lk.astype, dense("to_bfloat16_truncating"), params={"dtype": "bfloat16"}),
        lambda failure: abs(failure.got) < abs(failure.wanted),
        [LAST_BIT],
    ),
    "flushed subnormals": (
        adding("add", options=("-ftz=true",)),
        says(r"e-(3[89]|4\d)"),
        ["only subnormals"],
    ),
    "labels cut to 32 bits": (
        Subject(lk.one_hot, impls.one_hot(Label="int32"), "int64"),
        lambda failure: failure.got == 1 and abs(int(failure.inputs["indices"])) >= 2**31,
        [],
    ),
    # Places.
    "dropped tail": (adding("add_without_tail"), says("1 of 1 elements"), [NEVER_WRITTEN, "only the tail"]),
    "grid rounded down": (
        adding("add_once_a_thread", grid=lambda count: (max(1, count // 256), 256)),
        lambda failure: failure.index == (256,),
        [NEVER_WRITTEN, "only the tail"],
    ),
    "grid capped with no loop": (
        adding("add_once_a_thread", grid=lambda count: (min(1024, impls.blocks(count)), 256)),
        lambda failure: failure.index == (1024 * 256,),
        [NEVER_WRITTEN, MILLION],
    ),
    "output taken to be zeroed": (
        Subject(lk.one_hot, impls.one_hot(kZeroFirst=False), "int64"),
        says("wanted 0.0"),
        [NEVER_WRITTEN],
    ),
    "output read before it is written": (adding("add_to_what_was_there"), says(r"got 6\.17\d*e\+16"), []),
    "write past the end": (adding("add_past_the_end"), says("at byte 4 of an array of 4 bytes"), []),
    "copy past the end": (
        Subject(lk.astype, dense("copy_past_the_end"), params={"dtype": "float32"}),
        says("at byte 4 of an array of 4 bytes"),
        [],
    ),
    "write before the start": (adding("add_before_the_start"), says("outside its output, at byte -4 "), []),
    "clobbered input": (adding("add_clobbering"), says("changed its input `y`"), ['overwrites="y"']),
    "alignment assumed": (
        adding("add_assuming_alignment"),
        lambda failure: failure.case.arrays[1].layout == "offset",
        ["only when misaligned"],
    ),
    "ignored strides": (
        Subject(lk.less, impls.less_strided(read_strides=False)),
        lambda failure: any(x.layout != "dense" for x in failure.case.arrays),
        ["are strides ignored"],
    ),
    "one wrong element in a million": (
        adding("add_with_one_wrong"),
        says(r"^1 of 1,048,614 elements is wrong; at \(777777,\)"),
        [MILLION],
    ),
    "stale result": (
        Subject(lk.add, impls.cached_by_address()),
        lambda failure: "stale" in failure.traits,
        ["the call before"],
    ),
}


@cache
def verdict_on(name, backend):
    return BROKEN[name][0].check(backend)


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_kernel_passes(backend, name):
    assert RIGHT[name].check(backend).require().passed >= 50


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_kernel_is_rejected_for_its_own_reason(backend, name):
    _, is_the_reason, hints = BROKEN[name]
    verdict = verdict_on(name, backend)
    assert not verdict.ok
    with np.errstate(all="ignore"):
        assert is_the_reason(verdict.failures[0]), verdict
    assert len(verdict.hints) == len(hints), verdict
    assert all(part in hint for part, hint in zip(hints, verdict.hints, strict=True)), verdict


@pytest.mark.parametrize(
    "name", ["fill by memset", "alignment assumed", "rounding twice", "bad indices clamped"]
)
def test_the_replay_line_gives_the_same_failure(backend, name):
    verdict = verdict_on(name, backend)
    again = eval(verdict.replay)
    assert [str(failure) for failure in again.failures] == [str(verdict.failures[0])]
