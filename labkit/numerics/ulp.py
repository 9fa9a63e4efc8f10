"""Distances in units in the last place, counted on bit patterns."""

from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from labkit import dtypes
from labkit.backends import backend_of, is_array
from labkit.backends.base import Array
from labkit.dtypes import UINT64, DType
from labkit.frameworks import adopt

FARTHEST = 2**64 - 1  # from NaN to a number


def on_host(value: Any) -> np.ndarray:
    value = adopt(value)
    return backend_of([value]).download(value) if is_array(value) else np.asarray(value)


def ulp_distance(actual: Array, expected: Array | ArrayLike) -> np.ndarray:
    """Count how many representable values apart two arrays are, for each element.

    Args:
        actual: The array to measure.
        expected: An array of the same dtype, or Python numbers and lists, as for `lk.assert_close`.

    Returns:
        A uint64 array of distances, counted on the bit patterns. NaN to NaN is 0, and NaN to a number is the
        largest uint64. Complex numbers count in ULP of the modulus of `expected`.
    """
    actual, expected = _pair(actual, expected)
    if actual.dtype != expected.dtype:
        raise TypeError(
            f"ULPs are counted within one dtype, but these are {actual.dtype} and {expected.dtype}."
        )
    dtypes.as_dtype(actual.dtype)
    actual, expected = np.broadcast_arrays(actual, expected)
    return distance(actual.ravel(), expected.ravel()).reshape(actual.shape)


def assert_close(actual: Array, expected: Array | ArrayLike, *, ulp: int = 0) -> None:
    """Raise `AssertionError` unless two arrays agree to within `ulp`.

    Another dtype or shape, a zero of the wrong sign, and an infinity against a finite value fail at any
    `ulp`.

    Args:
        actual: The array to test.
        expected: An array, or Python numbers and lists. Numbers are rounded to the dtype of `actual`, unless
            that would turn one into zero or infinity, or saturate it.
        ulp: The distance allowed, as `lk.ulp_distance` counts it.
    """
    __tracebackhide__ = True
    if not ulp >= 0:
        raise ValueError(f"ulp must be 0 or more, not {ulp}.")
    actual, expected = _pair(actual, expected)
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        raise AssertionError(
            f"Got {actual.dtype} of shape {actual.shape}, wanted {expected.dtype} of shape {expected.shape}."
        )
    got, wanted = actual.ravel(), expected.ravel()
    apart = ulp_distance(got, wanted)
    wrong = (apart > min(ulp, FARTHEST - 1)) | wrong_zero(got, wanted) | wrong_infinity(got, wanted)
    if wrong.any():
        first = int(wrong.argmax())
        index = tuple(map(int, np.unravel_index(first, actual.shape)))
        gap = show_distance(int(apart[first]), got.dtype)
        raise AssertionError(
            f"{wrong.sum()} of {wrong.size} elements are wrong, with {ulp} ULP allowed. "
            f"At {index}: got {show(got[first])}, wanted {show(wanted[first])} ({gap})."
        )


def _pair(actual: Any, expected: Any) -> tuple[np.ndarray, np.ndarray]:
    """Python numbers and lists have no dtype of their own, so they take that of `actual` if they fit it."""
    actual = on_host(actual)
    if hasattr(expected, "dtype"):
        return actual, on_host(expected)
    plain = np.array(expected)
    if actual.dtype.kind not in "biu":
        if not dtypes.can_cast(plain.dtype, actual.dtype):
            return actual, plain
        rounded = dtypes.cast(plain, actual.dtype)
        wide = dtypes.widen(rounded)
        lost = False
        if plain.dtype != object:
            lost = (np.isinf(wide) & ~np.isinf(plain)).any() or ((wide == 0) & (plain != 0)).any()
            if actual.dtype == dtypes.FLOAT8_E4M3FN:  # past its last tie, it has saturated
                lost = lost or (np.abs(plain) > 464).any()
        return actual, plain if lost else rounded
    exact = np.array(expected, object)  # NumPy would make floats of [1, 2**64 - 1]
    with suppress(OverflowError, TypeError, ValueError):
        if (exact.astype(actual.dtype) == exact).all():
            return actual, exact.astype(actual.dtype)
    return actual, plain


def distance(got: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """`ulp_distance` for one-dimensional arrays of one dtype."""
    kind = dtypes.kind(got.dtype)
    if kind == "c":
        return _complex_distance(got, wanted)
    if kind == "b":
        return (dtypes.widen(got) != dtypes.widen(wanted)).astype(UINT64)
    if kind != "f":
        return _apart(got, wanted)
    distances = np.zeros(got.shape, UINT64)
    differing = np.flatnonzero(dtypes.bits(got) != dtypes.bits(wanted))  # most results are exact
    got, wanted = got[differing], wanted[differing]
    apart = _apart(_ordinal(got), _ordinal(wanted))
    with np.errstate(invalid="ignore"):
        a, b = np.isnan(got), np.isnan(wanted)
    apart[a | b] = FARTHEST
    apart[a & b] = 0
    distances[differing] = apart
    return distances


def _apart(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.maximum(a, b).astype(UINT64) - np.minimum(a, b).astype(UINT64)


def _ordinal(values: np.ndarray) -> np.ndarray:
    """Each float's place on the number line, with both zeros at 0."""
    signed = values.view(f"i{values.itemsize}")
    sign = signed >> (8 * values.itemsize - 1)
    return ((signed & np.iinfo(signed.dtype).max) ^ sign) - sign


def _complex_distance(got: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    info = dtypes.finfo(dtypes.real_part(got.dtype))
    apart = np.maximum(distance(got.real, wanted.real), distance(got.imag, wanted.imag))
    # Long doubles are slow, and most results are exact.
    differing = (apart > 0) & np.isfinite(got) & np.isfinite(wanted)
    with np.errstate(all="ignore"):
        exact = dtypes.widen(wanted[differing])
        _, exponent = np.frexp(np.maximum(np.abs(exact), info.tiny))
        units = np.ceil(np.ldexp(np.abs(dtypes.widen(got[differing]) - exact), info.nmant + 1 - exponent))
        apart[differing] = np.minimum(units, 2.0**63).astype(UINT64)
    return apart


def wrong_zero(got: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    if got.dtype.kind == "c":
        return wrong_zero(got.real, wanted.real) | wrong_zero(got.imag, wanted.imag)
    if dtypes.kind(got.dtype) != "f":
        return np.zeros(got.shape, bool)
    return (_ordinal(got) == 0) & (_ordinal(wanted) == 0) & (dtypes.bits(got) != dtypes.bits(wanted))


def wrong_infinity(got: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    if got.dtype.kind == "c":
        return wrong_infinity(got.real, wanted.real) | wrong_infinity(got.imag, wanted.imag)
    with np.errstate(invalid="ignore"):
        return (np.isinf(got) | np.isinf(wanted)) & (got != wanted)


def is_subnormal(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "c":
        return is_subnormal(values.real) | is_subnormal(values.imag)
    if dtypes.kind(values.dtype) != "f":
        return np.zeros(values.shape, bool)
    with np.errstate(invalid="ignore"):
        return (values != 0) & (np.abs(values) < dtypes.finfo(values.dtype).tiny)


def show(value: Any) -> str:
    """A number with enough digits to tell it from its neighbours."""
    if isinstance(value, np.generic) and value.dtype in dtypes.NARROW_FLOATS:
        return f"{float(value):.6g}" if value != 0 else str(float(value))
    return str(value)


def show_distance(ulps: int, dtype: DType) -> str:
    if ulps == FARTHEST and dtype.kind not in "iu":
        return "NaN against a number"
    return f"{ulps} ULP apart" if ulps else "the sign of zero"
