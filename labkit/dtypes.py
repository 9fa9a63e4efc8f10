"""The dtype table, promotion, and rounding that happens once."""

from collections.abc import Iterable
from functools import reduce
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]
# A Python scalar's type stands for a weak operand: it sets the kind of a result, never its width.
Weak: TypeAlias = type[bool] | type[int] | type[float] | type[complex]

# Name: the C++ type in engine/numbers.cuh, then the other spellings.
_TABLE = {
    "bool": ("boolean", "b8", "bool_"),
    "int8": ("int8", "i8", "s8"),
    "int16": ("int16", "i16", "s16", "short"),
    "int32": ("int32", "i32", "s32"),
    "int64": ("int64", "i64", "s64", "long"),
    "uint8": ("uint8", "u8"),
    "uint16": ("uint16", "u16"),
    "uint32": ("uint32", "u32"),
    "uint64": ("uint64", "u64"),
    "float16": ("half", "f16", "fp16", "half"),
    "bfloat16": ("bfloat16", "bf16", "bfp16"),
    "float32": ("float", "f32", "fp32", "single"),
    "float64": ("double", "f64", "fp64", "double"),
    "complex64": ("Complex<float>", "c64", "cfloat"),
    "complex128": ("Complex<double>", "c128", "cdouble"),
}

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
ALL: tuple[DType, ...] = tuple(BFLOAT16 if name == "bfloat16" else np.dtype(name) for name in _TABLE)
BOOL, INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64 = ALL[:9]
FLOAT16, _, FLOAT32, FLOAT64, COMPLEX64, COMPLEX128 = ALL[9:]
INTEGERS, FLOATS, COMPLEX = ALL[1:9], ALL[9:13], ALL[13:]
REAL = (BOOL, *INTEGERS, *FLOATS)

C_TYPE = {dtype: row[0] for dtype, row in zip(ALL, _TABLE.values(), strict=True)}
SPELLINGS = {name: dtype for dtype in ALL for name in (dtype.name, *_TABLE[dtype.name][1:])}
WEAK_TYPES = (bool, int, float, complex)


def as_dtype(spec: Any) -> DType:
    """The supported dtype that `spec` names: a NumPy or PyTorch dtype, a type, or text such as "fp16"."""
    if isinstance(spec, str) or type(spec).__module__ == "torch":
        name = str(spec).strip().lower().rpartition(".")[2]
        if name in ("float", "int", "complex"):
            raise TypeError(
                f"The dtype {spec!r} is ambiguous: NumPy, PyTorch and C give it different widths. "
                f"Write the width, as in '{name}64'."
            )
        dtype = SPELLINGS.get(name)
    else:
        dtype = None if spec is None else np.dtype(spec)
    if dtype is None or dtype not in C_TYPE:
        shown = repr(spec) if dtype is None else str(dtype)
        raise TypeError(f"Unsupported dtype {shown}. Use, or convert the array to, one of: {names(ALL)}.")
    return dtype


def names(dtypes: Iterable[DType]) -> str:
    return ", ".join(dtype.name for dtype in dtypes)


def kind(dtype: DType) -> str:
    """NumPy's kind letter, with bfloat16 among the floats."""
    return "f" if dtype == BFLOAT16 else dtype.kind


def finfo(dtype: DType) -> Any:
    return ml_dtypes.finfo(dtype)


def real_part(dtype: DType) -> DType:
    return np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype


def bits(values: np.ndarray) -> np.ndarray:
    """A real array's bit patterns, as unsigned integers."""
    return values.view(f"u{values.itemsize}")


def promote(*operands: DType | Weak) -> DType:
    """The result dtype under NEP 50, with labkit's own rule for bfloat16."""
    strong = [operand for operand in operands if isinstance(operand, np.dtype)]
    weak = [operand() for operand in operands if not isinstance(operand, np.dtype)]
    if BFLOAT16 not in strong:
        return np.result_type(*strong, *weak)
    # bfloat16 holds every bool and 8-bit integer; beyond those it promotes as float32 does.
    wider = [dtype for dtype in strong if dtype.itemsize > 1 and dtype != BFLOAT16]
    if not wider and complex not in operands:
        return BFLOAT16
    return np.result_type(reduce(np.promote_types, wider, FLOAT32), *weak)


def can_cast(source: DType, target: DType) -> bool:
    """NumPy's `same_kind` rule."""
    order = "buifc"
    return order.index(kind(source)) <= order.index(kind(target))


def widen(values: np.ndarray) -> np.ndarray:
    """Floats in a wider type, exactly; bools as 0 or 1 whatever their bytes; integers as they are."""
    if values.dtype == BOOL:
        return np.asarray(values.view(UINT8) != 0)
    if kind(values.dtype) not in "fc":
        return values
    with np.errstate(invalid="ignore"):  # signalling NaNs
        if values.dtype.kind == "c":
            return values.astype(np.clongdouble if values.dtype == COMPLEX128 else COMPLEX128)
        return values.astype(np.longdouble if values.dtype == FLOAT64 else FLOAT64)


def cast(values: np.ndarray, dtype: DType) -> np.ndarray:
    """`values` as `dtype`, by labkit's rules: floats round once; to an integer they saturate, NaN to 0."""
    values = np.asarray(values)
    with np.errstate(all="ignore"):
        if values.dtype in (BOOL, BFLOAT16, FLOAT16):
            values = widen(values)
        if dtype == BOOL:
            return np.asarray(values != 0)
        if values.dtype.kind == "c" and dtype.kind != "c":
            values = values.real
        if dtype in (FLOAT16, BFLOAT16):
            return _round_to_odd_float32(values).astype(dtype)
        if values.dtype.kind == "f" and dtype.kind in "iu":
            return _saturate(values, dtype)
        return values.astype(dtype)


def _round_to_odd_float32(values: np.ndarray) -> np.ndarray:
    """Keep "inexact" in the last bit, so that a second rounding to 16 bits acts as the only one."""
    if values.dtype.kind in "iu" and values.itemsize == 8:
        # Too long for float64: fold the bits that it would drop into one that it keeps.
        low = values & 0x7FF
        folded = np.where(low != 0, (values - low) | 0x800, values)
        values = np.where(np.abs(values.astype(FLOAT64)) >= 2.0**53, folded, values)
    if values.dtype.kind != "f":
        values = values.astype(FLOAT64)
    nearest = values.astype(FLOAT32)
    inexact = (nearest != values) & ~np.isnan(values)
    toward_zero = bits(nearest) - (np.abs(nearest) > np.abs(values)).astype(UINT32)
    return np.asarray(toward_zero | inexact.astype(UINT32)).view(FLOAT32)


def _saturate(values: np.ndarray, dtype: DType) -> np.ndarray:
    limits = np.iinfo(dtype)
    above, below = values >= float(limits.max + 1), values <= float(limits.min)
    result = np.where(above | below | np.isnan(values), 0, values).astype(dtype)
    result[above], result[below] = limits.max, limits.min
    return result
