"""Which results are close enough."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from labkit import dtypes
from labkit.checks import ulp
from labkit.graph.contract import CallOutput

_FEW_ULP = 4
_ROUNDING = {32: 2.0**-9, 64: 2.0**-20}  # a few roundings to TF32 or float16; to float32


class Judgement(NamedTuple):
    wrong: np.ndarray  # a bool for each element
    distance: np.ndarray  # 0 where an allowance other than the budget lets the element pass
    overflowed: int  # infinite against finite, and yet within the budget


def judge(output: CallOutput, got: np.ndarray, wanted: np.ndarray, inputs: Sequence[np.ndarray]) -> Judgement:
    """All are one-dimensional. `inputs` are the operands of each element, where that has a meaning."""
    if got.dtype == dtypes.BOOL:  # an impl may store only 0 and 1: anything else is poison
        wrong = got.view(np.uint8) != wanted
        return Judgement(wrong, wrong.astype(np.uint64), 0)
    if got.dtype.kind == "c" and output.ulp:
        return _judge_by_modulus(output, got, wanted, inputs)
    distance = ulp.distance(got, wanted)
    wrong = (distance > output.ulp) | ulp.wrong_zero(got, wanted)
    overflowed = ulp.wrong_infinity(got, wanted) & ~wrong
    return _with_allowance(output, got, wanted, Judgement(wrong, distance, int(overflowed.sum())))


@np.errstate(all="ignore")
def beyond_rounding(
    got: np.ndarray, wanted: np.ndarray, inputs: Sequence[np.ndarray], judged: Judgement, is_elementwise: bool
) -> np.ndarray:
    """The wrong elements that neither rounding in a narrower type nor a flushed subnormal explains."""
    beyond = judged.wrong.copy()
    if got.size > 1 and beyond.all() and not got.any():  # zeros alone show no work, however small the results
        return beyond
    for values in inputs:
        beyond &= ~ulp.is_subnormal(values)
    if dtypes.kind(got.dtype) not in "fc":
        return beyond
    info = dtypes.finfo(dtypes.real_part(got.dtype))
    size = np.abs(dtypes.widen(wanted))
    # A sum that cancels keeps the error of its terms: as large as every operand, or as the larger results.
    operands = [np.abs(dtypes.widen(x)) for x in inputs if dtypes.kind(x.dtype) in "fc"]
    terms = reduce(np.minimum, operands) if operands else np.zeros(())
    if not is_elementwise and np.isfinite(size).any():
        median, high = np.percentile(size[np.isfinite(size)], [50, 95])
        terms = np.minimum(high, 16 * median)
    allowed = _ROUNDING.get(info.bits, _FEW_ULP * float(info.eps)) * np.maximum(terms, size)
    # The least normal numbers are flushed too, where an approximation falls just short of them.
    allowed = np.where(np.isfinite(allowed), allowed, 0) + float(info.tiny) * (size < 2 * info.tiny)
    is_near = np.abs(dtypes.widen(got) - dtypes.widen(wanted)) <= allowed
    return beyond & ~is_near & (judged.distance > _FEW_ULP)


def _judge_by_modulus(
    output: CallOutput, got: np.ndarray, wanted: np.ndarray, inputs: Sequence[np.ndarray]
) -> Judgement:
    """Complex products and quotients are promised for finite inputs, and relative to the modulus."""
    largest = dtypes.finfo(dtypes.real_part(got.dtype)).max

    def clipped(values: np.ndarray) -> np.ndarray:
        return np.clip(np.ascontiguousarray(values).view(values.real.dtype), -largest, largest).view(
            values.dtype
        )

    distance = ulp.distance(clipped(got), clipped(wanted))
    promised = np.isfinite(wanted) | np.isfinite(got)
    for operand in inputs:
        if dtypes.kind(operand.dtype) in "fc":
            promised &= np.isfinite(operand)
    distance[~promised] = 0
    overflowed = promised & (np.isfinite(wanted) != np.isfinite(got)) & (distance <= output.ulp)
    return _with_allowance(
        output, got, wanted, Judgement(distance > output.ulp, distance, int(overflowed.sum()))
    )


def _with_allowance(output: CallOutput, got: np.ndarray, wanted: np.ndarray, judged: Judgement) -> Judgement:
    if output.atol and dtypes.kind(got.dtype) in "fc":
        with np.errstate(invalid="ignore"):
            allowed = judged.wrong & (np.abs(dtypes.widen(got) - dtypes.widen(wanted)) <= output.atol)
        judged.wrong[allowed], judged.distance[allowed] = False, 0
    return judged
