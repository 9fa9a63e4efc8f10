"""Constants and casts."""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil
from typing import Any

import torch

import labkit as lk
from labkit import scalars
from labkit.dtypes import FLOAT64, INT64, UINT8, DType, as_dtype
from labkit.errors import TraceError
from labkit.layout import Shape, broadcast
from labkit.scalars import Number
from labkit.trace.aten.formulas import detach
from labkit.trace.backward import differentiating
from labkit.trace.formula import COPY
from labkit.trace.nodes import Traced, as_traced, positions
from labkit.trace.views import held_dtype

Operand = Any  # a Traced or a number


def converted(x: Traced, dtype: DType) -> Traced:
    """As promotion does it: a 16-bit float stays in float32."""
    if x.dtype == dtype:
        return x
    wraps = x.kind == "f" and dtype == UINT8  # labkit would saturate
    return (x.astype(INT64) if wraps else x).astype(dtype)


def cast(x: Traced, dtype: DType) -> Traced:
    """One that the author wrote may be there for its rounding."""
    return x if x.dtype == dtype else converted(x, dtype).as_rounded()


def stored(x: Traced) -> Traced:
    """Rounded to its dtype."""
    return x if held_dtype(x) == x.dtype else COPY(x).as_rounded()


def held(value: Operand, like: Traced) -> Operand:
    """A number as the tensor's dtype holds it."""
    return value if isinstance(value, Traced) else scalars.convert(value, as_dtype(like.dtype))


def full(shape: Sequence[int], value: Number, dtype: DType) -> Traced:
    return replace(lk.full_like(as_traced(True), scalars.convert(value, dtype), dtype), shape=tuple(shape))


def filled(x: Traced, value: Operand) -> Traced:
    """`value` in the shape and the dtype of x."""
    if not isinstance(value, Traced):
        return full(x.shape, value, as_dtype(x.dtype))
    return expanded(value.reshape(value.shape[max(value.ndim - x.ndim, 0) :]), x.shape)


def created(shape: Sequence[int], value: Number, dtype: torch.dtype | None = None) -> Traced:
    return full(shape, value, as_dtype(dtype or torch.tensor(value).dtype))


def created_like(x: Traced, shape: Sequence[int], value: Number, dtype: torch.dtype | None = None) -> Traced:
    return full(shape, value, as_dtype(dtype or x.dtype))


def arange(*limits: Any, dtype: torch.dtype | None = None) -> Traced:
    start, end, step = (0, *limits, 1) if len(limits) == 1 else (*limits, 1)[:3]
    wanted = as_dtype(dtype or torch.tensor(limits).dtype)
    if wanted.kind in "iu" and any(x != int(x) for x in limits):
        raise TraceError("an integer range has limits that are not whole numbers")
    is_whole = start == int(start) and step == int(step)
    start, step = (int(start), int(step)) if is_whole else (start, step)
    counted = positions(ceil((end - start) / step))
    if (start, step) != (0, 1):
        counted = counted.astype(INT64 if is_whole else FLOAT64) * step + start
    return cast(counted, wanted)


def diagonal_of(x: Traced) -> Traced:
    """On which one each element lies, counted upwards from the main one."""
    return positions(x.shape[-1]) - positions(x.shape[-2])[:, None]


def detached(x: Traced) -> Traced:
    return detach(x) if differentiating.get() and x.kind == "f" else x


def expanded(x: Traced, shape: Shape) -> Traced:
    if broadcast(x.shape, shape) != shape:
        raise ValueError(f"The shape {x.shape} cannot be expanded to {shape}.")
    return x if x.shape == shape else replace(COPY(x), shape=shape)
