"""Bounds through a rounding to a float format, which a kernel must or may make."""

from functools import singledispatch
from typing import Any

import numpy as np

from labkit import dtypes
from labkit.dtypes import FLOAT64, DType
from labkit.numerics.bounds.bounded import Bounded
from labkit.numerics.bounds.exact_steps import (
    are_held,
    as_whole,
    still_scaled,
)
from labkit.numerics.bounds.formats import to_fp8
from labkit.numerics.fp8 import binade


@singledispatch
def rounded(value: Any) -> Any:
    """In a NumPy reference, mark a value that a kernel may round to the operands' dtype.

    The derived bound then allows for that rounding. Llama's RMSNorm, for example, is
    `lk.rounded(x * rstd) * weight`. An `astype` in its place allows less: only the rounding of exactly the
    reference's values. `lk.rounded` has no effect unless `ulp` is `"auto"`.

    Args:
        value: An intermediate value of the reference.
    """
    return value


@rounded.register
def _(value: Bounded) -> Bounded:
    stored = value.arithmetic.stored
    return maybe_rounded(value, stored) if stored in dtypes.FLOATS_BUT_FP8 else value


def as_stored(value: Any, dtype: DType, ulp: int, atol: float, rounds: bool) -> Any:
    """A step of a chain, as the next one gets it. Floats stay in float64."""
    if not isinstance(value, Bounded):
        if dtype not in dtypes.FLOATS:
            return dtypes.cast(value, dtype)
        return (dtypes.cast(value, dtype) if rounds else value).astype(FLOAT64)
    if dtype not in dtypes.FLOATS:
        return value.astype(dtype)
    x = value.astype(dtype if rounds and dtype in dtypes.FP8 else FLOAT64)
    if ulp or atol:  # a budget counts from the reference's rounded result
        with np.errstate(all="ignore"):
            allowed = np.maximum((2 * ulp + 1) * half_ulp(np.abs(x.value) + x.bound, dtype), atol)
        bound = np.where(np.isfinite(x.value), x.bound + allowed, x.bound)
        return x.arithmetic.after_rounding(Bounded(x.arithmetic, x.value, bound, True), dtype)
    return maybe_rounded(x, dtype) if rounds and dtype not in (FLOAT64, *dtypes.FP8) else x


def half_ulp(size: np.ndarray, dtype: DType) -> np.ndarray:
    info = dtypes.finfo(dtype)
    power = binade(np.fmax(size, float(info.tiny)))
    return np.where(size > float(info.max), np.inf, power * (float(info.eps) / 2))


def maybe_rounded(x: Bounded, dtype: DType) -> Bounded:
    value = x.value.astype(FLOAT64)
    bound = x.bound + half_ulp(np.abs(value) + x.bound, dtype)
    unchanged = ~np.isfinite(value)
    if (is_exact := x.bound == 0).any():
        unchanged |= is_exact & (value.astype(dtype) == value)
    result = Bounded(x.arithmetic, value, np.where(unchanged, x.bound, bound), x.has_slack)
    result = x.arithmetic.after_rounding(result, dtype)
    result.is_dequantised = x.is_dequantised
    return still_scaled(result, [x], dtype)


def _maybe_cast(x: Bounded, dtype: DType) -> Bounded:
    """As far as rounding to nearest moves these very values. Half an ULP would let truncation pass."""
    moves = [np.abs((x.value + by).astype(dtype).astype(FLOAT64) - x.value) for by in (-x.bound, x.bound)]
    bound = np.where(np.isfinite(x.value), np.maximum(x.bound, np.maximum(*moves)), x.bound)
    return x.arithmetic.after_rounding(Bounded(x.arithmetic, x.value, bound, x.has_slack), dtype)


def as_float(x: Bounded, dtype: DType) -> Bounded:
    bound = x.bound if x.is_float else x.arithmetic.after_jump(x.bound)
    wide = Bounded(
        x.arithmetic, x.value.astype(FLOAT64), bound, x.has_slack if x.is_float else are_held(x.value)
    )
    wide.if_scaled = x.if_scaled if x.is_float else as_whole(wide).if_scaled
    wide.scaled = x.scaled
    if dtype.itemsize >= 8:
        return wide
    result = (
        to_fp8(wide, dtype) if dtype in dtypes.FP8 else still_scaled(_maybe_cast(wide, dtype), [x], dtype)
    )
    result.cast_to, result.is_dequantised = dtype, x.is_dequantised
    result.if_scaled = wide.if_scaled
    return result
