"""What a `Precision` lets a matrix product lose: operands that are cut to a format, and sums in one."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from labkit import dtypes
from labkit.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, FP8, DType
from labkit.numerics.bounds.bounded import Arithmetic, Bounded, Noise

# A perturbed run, whose spread counts 6 times, moves an operand by this share of what truncation takes off,
# and at random by this share of the most that a cut may lose.
_TRUNCATION, _SCATTER = 0.4, 0.3
# A sum of n roundings may lose this times √n of the largest one. cuBLAS needs 2.25 once in a million.
_DEVIATIONS = 3.25
_TYPICAL = 0.25  # of a sum's allowance, for a perturbed run

_FP8_ADDER_UNIT = 2.0**-13  # Hopper's tensor cores align fp8 products to 13 bits, and truncate each
_TERMS_PER_INSTRUCTION = 16  # a tensor core rounds to float16 once for so many
_PARTIAL_SUMS = 8  # of a split-K product. No tensor core adds in bfloat16, so there these are all


class Format(NamedTuple):
    unit: float  # in the last place of 1
    least: float  # the step between its subnormals
    largest: float

    @classmethod
    def of(cls, dtype: DType, dropped_bits: int = 0) -> "Format":
        info, coarser = dtypes.finfo(dtype), 2.0**dropped_bits
        return cls(float(info.eps) * coarser, float(info.smallest_subnormal) * coarser, float(info.max))

    def truncated(self, values: np.ndarray) -> np.ndarray:
        """NaN for what is not finite."""
        step = np.maximum(np.exp2(np.floor(np.log2(np.abs(values)))) * self.unit, self.least)
        return np.trunc(values / step) * step

    def holds(self, values: np.ndarray) -> bool:
        fits = (self.truncated(values) == values) & (np.abs(values) <= self.largest)
        return bool((fits | ~np.isfinite(values)).all())


_FORMATS = {dtype.name: Format.of(dtype) for dtype in (*FP8, FLOAT16, BFLOAT16, FLOAT32)}
_FORMATS["tf32"] = Format.of(FLOAT32, dropped_bits=13)
_FP8_NAMES = [dtype.name for dtype in FP8]


def _fits(x: Bounded, name: str) -> bool:
    """Whether it is in that format, but for a few values at a quantiser's ties. The two fp8s may be mixed."""
    if name not in _FP8_NAMES and x.arithmetic.operands in (FLOAT32, FLOAT64):
        return False  # or by chance, and then no longer once a kernel has scaled it
    exact = np.where(x.bound > 0, 0.0, x.value)
    if (x.bound > 0).sum() > (exact != 0).sum():
        return False
    return any(_FORMATS[each].holds(exact) for each in (_FP8_NAMES if name in _FP8_NAMES else [name]))


def is_dequantised(result: Bounded, factors: Sequence[Bounded]) -> bool:
    """Whether it is fp8 values times scales. A kernel multiplies those values, and scales their sums."""
    name = result.arithmetic.precision.products
    if name not in _FP8_NAMES:
        return False
    return any(x.is_dequantised or _fits(x, name) for x in factors if x.is_float and x.size == result.size)


def cut(x: Bounded) -> Bounded:
    """A product's operand, rounded or truncated. The loss is relative, as a kernel may scale it first."""
    arithmetic, name = x.arithmetic, x.arithmetic.precision.products
    if name is None or x.is_dequantised:
        return x
    narrow, value = _FORMATS[name], x.value.astype(FLOAT64, copy=False)
    is_cut = np.isfinite(value)
    if _fits(x, name):
        is_cut = is_cut & (x.bound > 0)
    else:
        arithmetic.cut_off = narrow.unit
    if not is_cut.any():
        return x
    reach = np.where(is_cut, np.abs(value) + x.bound, 0)
    loss = np.maximum(narrow.unit * reach, np.minimum(reach, narrow.least))

    def typical(noise: Noise) -> np.ndarray:
        """Values that are cut alike err alike."""
        truncated = narrow.truncated(value)
        alike = np.where(truncated == 0, value, truncated)
        return value + _TRUNCATION * (truncated - value) + _SCATTER * loss * noise(alike)

    given = Bounded(arithmetic, value, x.slack, True)
    return arithmetic.after_loss(given, np.where(reach > narrow.largest, np.inf, loss), typical)


def narrowly_summed(
    arithmetic: Arithmetic,
    function: Callable[..., Any],
    operands: Sequence[np.ndarray],
    value: np.ndarray,
    size: np.ndarray,
    count: Any,
) -> Bounded | None:
    """`value`, with what its running sum may lose in a narrow accumulator. Its terms add up to `size`.

    The worst case would pass zeros. Errors add up in step only as far as the terms have one sign.
    """
    precision = arithmetic.precision
    adders = [(_FP8_ADDER_UNIT, count)] if precision.products in _FP8_NAMES else []
    narrow = _FORMATS[precision.accumulate] if precision.accumulate else None
    if narrow:
        longest = count / _TERMS_PER_INSTRUCTION if precision.accumulate != "bfloat16" else 0
        adders.append((narrow.unit / 2, np.maximum(np.minimum(count, _PARTIAL_SUMS), longest)))
    if not adders:
        return None
    finite = [np.where(np.isfinite(x), x, 0.0) for x in operands]
    known = np.where(np.isfinite(value), value, 0)
    squares = function(*(x * x for x in finite))
    running = np.sqrt((2 * squares + known * known) / 3)  # the RMS of the running sum
    one_signed = np.abs(function(*map(np.sign, finite))) / np.maximum(count, 1)
    bias = running * one_signed * sum(unit * steps for unit, steps in adders)
    spread = running * _DEVIATIONS * sum(unit * np.sqrt(steps) for unit, steps in adders)
    loss = np.minimum(bias + spread, size * sum(unit * steps for unit, steps in adders))
    if narrow:
        loss = loss + np.minimum(size, narrow.least * adders[-1][1] / 2)
        highest = np.minimum(size, np.abs(known) + 3 * np.sqrt(squares))
        loss = np.where(highest + loss > narrow.largest, np.inf, loss)

    def typical(noise: Noise) -> np.ndarray:
        shrinkage = np.minimum(bias, loss)
        return value + _TYPICAL * ((loss - shrinkage) * noise(value) - shrinkage * np.sign(value))

    return arithmetic.after_loss(arithmetic.exact(value), loss, typical)
