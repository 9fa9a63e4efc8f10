"""Which results are close enough: by a budget in ULP, or by the derived bound."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from labkit import dtypes
from labkit.numerics import ulp
from labkit.numerics.bounds.bounded import Bounded
from labkit.numerics.bounds.rounding import half_ulp
from labkit.numerics.evidence import Proof, proof_of
from labkit.spec.call import CallOutput

_FEW_ULP = 4
_TELLING_SHARE = 0.02
_NEAR_TIES = 0.2
_ROUNDING = {32: 2.0**-9, 64: 2.0**-20}  # a few roundings to TF32 or float16; to float32


class Judgement(NamedTuple):
    wrong: np.ndarray  # a bool for each element
    distance: np.ndarray  # in ULPs; 0 where the element is not judged
    overflowed: int  # infinite against finite, and yet within the budget
    used: float = 0  # the largest share of the bound, or of `atol` where the budget is exceeded
    unjudged: int = 0
    is_weak: bool = False  # hardly any element could have shown a fault
    bound: np.ndarray | None = None
    proof: Proof = Proof()
    is_statistical: bool = False
    has_unseen_ties: bool = False  # the reference has broken ties that no output shows
    is_unwidened: bool = False  # a budget stood alone, as what the precision adds could not be derived


def judge_by_budget(
    output: CallOutput, got: np.ndarray, wanted: np.ndarray, inputs: Sequence[np.ndarray]
) -> Judgement:
    """All are one-dimensional. `inputs` are the operands of each element, where that has a meaning."""
    if got.dtype == dtypes.BOOL:  # an impl may store only 0 and 1: anything else is poison
        wrong = got.view(np.uint8) != wanted
        return Judgement(wrong, wrong.astype(np.uint64), 0)
    if got.dtype.kind == "c" and output.ulp:
        return _judge_by_modulus(output, got, wanted, inputs)
    distance = ulp.distance(got, wanted)
    wrong = (distance > output.ulp) | (ulp.wrong_zero(got, wanted) & (not output.any_zero))
    overflowed = ulp.wrong_infinity(got, wanted) & ~wrong
    return _with_allowance(output, got, wanted, Judgement(wrong, distance, int(overflowed.sum())))


@np.errstate(all="ignore")
def judge_by_bound(output: CallOutput, got: np.ndarray, wanted: np.ndarray, bounded: Bounded) -> Judgement:
    """An element passes if it is the rounding of some number within the bound. No whole ULP is granted."""
    value, unjudged = bounded.value, np.isinf(bounded.bound)
    # Terms that underflow round to whole subnormals, however small their difference is.
    underflow = 2 * float(np.finfo(bounded.arithmetic.dtype).smallest_subnormal) * (bounded.bound > 0)
    bound = np.where(np.isfinite(value), np.maximum(bounded.bound + underflow, output.atol), 0)
    distance = np.where(unjudged, 0, ulp.distance(got, wanted))
    differs = np.flatnonzero(distance)
    if got.dtype in dtypes.FLOATS:
        excess = _excess(got[differs], value[differs])
        is_vague = ~np.isfinite(value[differs]) & (bounded.bound[differs] > 0)
        excess[is_vague & ~np.isfinite(got[differs])] = 0
        share = np.where(excess == 0, 0, excess / bound[differs])
        telling = np.isfinite(wanted) & (wanted != 0) & (bound < np.abs(value))
    else:  # a cast cuts towards zero, so a value near a whole number may give either neighbour
        unjudged |= np.isnan(value)
        ends = (dtypes.cast(value[differs] + by, got.dtype) for by in (-bound[differs], bound[differs]))
        reach = np.maximum(*(ulp.distance(end, wanted[differs]) for end in ends)) * (bound[differs] > 0)
        share = np.where(unjudged[differs], 0, distance[differs] / np.maximum(reach, output.atol))
        telling = ~unjudged
    wrong = np.zeros(got.shape, bool)
    wrong[differs] = ~(share <= 1)
    if got.dtype == dtypes.BOOL:
        wrong |= got.view(np.uint8) > 1
    used = float(np.where(np.isnan(share), np.inf, share).max(initial=0))
    is_weak = bool(telling.sum() < _TELLING_SHARE * got.size)
    allowed = np.where(unjudged | bounded.may_swap, np.inf, bound)
    # What a call leaves as it was proves nothing of what it computes. In fp8, as in integers, both are exact.
    is_partial = not output.returned and got.dtype in dtypes.FLOATS_BUT_FP8 and allowed.any()
    counted = allowed > 0 if is_partial else slice(None)
    judged = Judgement(wrong, distance, 0, used, int(unjudged.sum()), is_weak, bound)
    return judged._replace(
        proof=proof_of(wanted[counted], value[counted], allowed[counted], bounded.arithmetic.cut_off),
        is_statistical=bounded.arithmetic.is_statistical,
        has_unseen_ties=bounded.arithmetic.ties.are_unseen,
    )


@np.errstate(all="ignore")
def widened(
    judged: Judgement, output: CallOutput, got: np.ndarray, wanted: np.ndarray, more: Bounded
) -> Judgement:
    """The judgement by a budget, where each element may be off by the bound of `more` besides."""
    if more.is_exact:
        return judged
    step = 2 * half_ulp(np.abs(more.value), got.dtype) if got.dtype in dtypes.FLOATS else 1
    bound = more.bound + np.maximum(output.ulp * np.where(np.isfinite(step), step, 0), output.atol)
    wider = judge_by_bound(output, got, wanted, Bounded(more.arithmetic, more.value, bound))
    return judged._replace(
        wrong=judged.wrong & (wider.wrong | (more.bound == 0)),
        distance=wider.distance,
        used=wider.used if output.atol else 0,
        unjudged=wider.unjudged,
        proof=wider.proof,
    )


def _excess(got: np.ndarray, value: np.ndarray) -> np.ndarray:
    """From `value` to the nearest number that rounds to `got`. NaN if there is none."""
    info, wide = dtypes.finfo(got.dtype), got.astype(dtypes.FLOAT64)
    if got.dtype == dtypes.FLOAT64:
        return np.abs(wide - value)
    past_largest = 2.0 ** int(info.maxexp)  # rounding treats infinity as the next number
    toward = dtypes.cast(np.where(value > wide, np.inf, -np.inf), got.dtype)
    pair = np.clip([wide, np.nextafter(got, toward).astype(dtypes.FLOAT64)], -past_largest, past_largest)
    excess = np.maximum(np.sign(value - wide) * (value - pair.mean(0)), 0)
    return np.where(np.isfinite(value), excess, np.nan)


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
    if got.dtype in dtypes.FP8:  # a rounding to 16 bits moves only the few that are near a tie
        return beyond & ((judged.distance > 1) | (judged.wrong.mean() > _NEAR_TIES))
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
    beyond = np.flatnonzero(judged.wrong)
    if not output.atol or not beyond.size:
        return judged
    error = judged.distance[beyond].astype(float)
    if dtypes.kind(got.dtype) in "fc":
        with np.errstate(invalid="ignore"):
            error = np.abs(dtypes.widen(got[beyond]) - dtypes.widen(wanted[beyond]))
    judged.wrong[beyond] = ~(error <= output.atol)
    return judged._replace(used=float(np.where(np.isnan(error), np.inf, error).max() / output.atol))
