"""Bounds through what depends on a format's bits: casts to fp8, views as another dtype, masks and shifts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from labkit import dtypes
from labkit.dtypes import FLOAT32, FLOAT64, INT64, DType
from labkit.numerics.bounds.bounded import Arithmetic, Bounded, cannot_follow, rule
from labkit.numerics.bounds.exact_steps import before_jump, settled
from labkit.numerics.fp8 import nearest_fp8

BIT_OPS = (np.right_shift, np.bitwise_and, np.bitwise_or)
_BY_WIDTH: dict[int, DType] = {4: FLOAT32, 8: FLOAT64}


def to_fp8(x: Bounded, dtype: DType) -> Bounded:
    """Every kernel rounds here. Near a tie it gets either neighbour, so the value is then midway."""
    x = before_jump(x)
    low, high = (nearest_fp8(end, dtype) for end in (x.value - x.bound, x.value + x.bound))
    is_known = np.isfinite(x.value + x.bound) & np.isfinite(high - low)
    is_sure = (x.bound == 0) | ((low == high) & np.isfinite(x.value))
    bound = np.where(is_sure, 0, np.where(is_known, (high - low) / 2, np.inf))
    value = np.where(is_known & ~is_sure, (low + high) / 2, nearest_fp8(x.value, dtype))
    # A zero may then have either sign, which a view as bytes would show.
    least = np.where((x.bound > 0) & (x.bound >= np.abs(x.value)), x.arithmetic.tiny, 0)
    return Bounded(x.arithmetic, value, np.maximum(x.arithmetic.after_jump(bound), least))


@rule("view")
def _view(arithmetic: Arithmetic, x: Bounded, dtype: Any) -> Bounded:
    """A reference's floats are wide, so their format is that of their cast, or as wide as the view's."""
    target = np.dtype(dtype)
    if target not in dtypes.REAL:
        cannot_follow(f"a view as {target}", "Unpack it with bit operations.")
    source = (x.cast_to or _BY_WIDTH.get(target.itemsize)) if x.is_float else x.dtype
    if source is None:
        cannot_follow(f"a view as {target} of these floats", "Write x.astype(...).view(...), in one.")
    return viewed(x, source, target)


def viewed(x: Bounded, source: DType, target: DType) -> Bounded:
    """The bits that `x` has as `source`, read as `target`."""
    arithmetic = x.arithmetic
    if source == target:
        return x
    if x.is_float:
        x = _bits(settled(x), source)
    value, bound = x.value.copy().view(target), x.bound
    if target.itemsize < source.itemsize:
        bound = np.repeat(bound, source.itemsize // target.itemsize, -1)
    elif target.itemsize > source.itemsize:
        bound = bound.reshape(*value.shape, target.itemsize // source.itemsize).max(-1)
    if source in dtypes.FLOATS and target in dtypes.INTEGERS and target.itemsize == source.itemsize:
        return Bounded(arithmetic, value, bound)
    arithmetic.has_powers |= target in dtypes.FLOATS
    return Bounded(arithmetic, value, np.where(bound > 0, np.inf, 0))


def _bits(x: Bounded, dtype: DType) -> Bounded:
    """Among floats of one sign they ascend with the size. A NaN may have any."""
    size = np.abs(x.value)
    least, own, most = (dtypes.bits(dtypes.cast(size + by, dtype)) for by in (-x.bound, 0, x.bound))
    is_known = np.where(x.bound == 0, ~np.isnan(size), np.isfinite(size) & (x.bound <= size))
    bound = np.where(is_known, np.maximum(own - least, most - own), np.inf)
    return Bounded(x.arithmetic, dtypes.bits(dtypes.cast(x.value, dtype)), bound)


def through_bits(ufunc: np.ufunc, operands: Sequence[Bounded]) -> Any:
    """The bound of a shift or a mask. It is known if the bits in doubt are all kept, or all dropped."""
    x, other = operands if ufunc is np.right_shift or operands[1].is_exact else operands[::-1]
    is_known = np.isfinite(x.bound) & (other.bound == 0)
    own, by = x.value.astype(INT64), np.where(is_known, x.bound, 0).astype(INT64)
    low, high, mask = own - by, own + by, other.value.astype(INT64)
    if ufunc is np.right_shift:
        moved = np.maximum((high >> mask) - (own >> mask), (own >> mask) - (low >> mask))
        return np.where(is_known, moved, np.inf)
    kept, in_doubt = mask if ufunc is np.bitwise_and else ~mask, low ^ high
    is_known &= in_doubt >= 0
    bound = np.where(in_doubt < _lowest_bit(~kept), x.bound, np.inf)
    return np.where(is_known, np.where((in_doubt < _lowest_bit(kept)) | (by == 0), 0, bound), np.inf)


def _lowest_bit(values: np.ndarray) -> Any:
    return values & -values
