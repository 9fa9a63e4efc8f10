"""Steps that only move elements: views of a value, values side by side, and a write into a view."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from labkit import dtypes
from labkit.dtypes import DType
from labkit.engine.maps import merged
from labkit.layout import Shape
from labkit.trace.formula import COPY, Applied, Computed, stored_dtype
from labkit.trace.nodes import BuiltinCall, Moved, Traced, View, as_traced
from labkit.trace.reduced import as_axes
from labkit.trace.refusals import untraceable
from labkit.trace.walks import nodes_under


@dataclass(eq=False, repr=False)
class Concatenated(Computed):
    """Its operands have its dtype, and none is empty."""

    axis: int

    def passed_on(self) -> Sequence[Traced]:
        return self.operands

    def as_rounded(self) -> "Concatenated":
        if self.rounds:
            return self
        return replace(self, operands=tuple(x.as_rounded() for x in self.operands), rounds=True)


def held_dtype(node: Traced) -> DType:
    """That in which its values are kept: a 16-bit step of a wide chain stays in float32."""
    if isinstance(node, Moved):
        return held_dtype(node.source)
    return stored_dtype(node) if isinstance(node, Computed) else dtypes.as_dtype(node.dtype)


def copy_of(node: Traced, shape: Shape | None = None) -> Applied:
    """A step that passes its values on as they are held, broadcast to `shape`."""
    dtype = dtypes.promote(node.dtype)
    is_wide = not node.is_weak and held_dtype(node) != dtype
    return Applied(dtype, node.shape if shape is None else shape, (node,), not is_wide, COPY, dtype, is_wide)


def zeros(dtype: Any, shape: Shape) -> Applied:
    return replace(COPY(as_traced(False), dtype=dtype), shape=shape)


def moves_elements(roots: Sequence[Traced]) -> bool:
    """Whether the graph has any step of this file, or a view."""
    return any(isinstance(node, View | Concatenated) for node in nodes_under(roots))


def flip(x: Traced, axis: Any = None) -> Traced:
    axes = as_axes("flip", axis, x.ndim)
    return x[tuple(slice(None, None, -1 if each in axes else 1) for each in range(x.ndim))]


def concatenate(values: Sequence[Traced], axis: Any = 0) -> Traced:
    pieces = _pieces("concatenate", values)
    if axis is None:
        pieces, axis = [x.reshape(-1) for x in pieces], 0
    if not all(x.ndim for x in pieces):
        raise ValueError("concatenate: a number has no axis to be joined along. Use lk.stack.")
    axis = normalize_axis_index(operator.index(axis), pieces[0].ndim, "concatenate")
    if len({(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in pieces}) > 1:
        shapes = " and ".join(str(x.shape) for x in pieces)
        raise ValueError(f"concatenate: the shapes {shapes} must be equal, except along axis {axis}.")
    dtype = dtypes.promote(*(x.dtype for x in pieces))
    result = joined([x if x.dtype == dtype else x.astype(dtype) for x in pieces], axis)
    if isinstance(result, Concatenated) and not any(result is x for x in pieces):
        result.step = BuiltinCall("concatenate", pieces, {"axis": axis})
    return result


def stack(values: Sequence[Traced], axis: Any = 0) -> Traced:
    pieces = _pieces("stack", values)
    if len({x.shape for x in pieces}) > 1:
        raise ValueError(f"stack: the shapes {' and '.join(str(x.shape) for x in pieces)} must be equal.")
    axis = normalize_axis_index(operator.index(axis), pieces[0].ndim + 1, "stack")
    return concatenate([x[(*[slice(None)] * axis, None)] for x in pieces], axis)


def _pieces(name: str, values: Sequence[Traced]) -> list[Traced]:
    if not isinstance(values, list | tuple):
        raise untraceable(f"{name} takes a list or a tuple of values, not {values!r}.")
    if not values:
        raise ValueError(f"{name} needs at least one array.")
    traced = list(map(as_traced, values))
    dtype = dtypes.promote(*(x.dtype for x in traced))
    if dtype.kind in "iu":  # a sum refuses a number that the dtype cannot hold, where a cast would wrap it
        return [x + zeros(dtype, ()) if x.is_weak else x for x in traced]
    return [x.astype(dtype) if x.is_weak else x for x in traced]


def joined(pieces: Sequence[Traced], axis: int) -> Traced:
    """They have one dtype, and one shape but for `axis`."""
    first, filled = pieces[0], [x for x in pieces if prod(x.shape)]
    shape = (*first.shape[:axis], sum(x.shape[axis] for x in pieces), *first.shape[axis + 1 :])
    if not filled:
        return zeros(first.dtype, shape)
    if len(filled) == 1:
        return filled[0]
    dtype = dtypes.as_dtype(first.dtype)
    return Concatenated(dtype, shape, tuple(filled), all(held_dtype(x) == dtype for x in filled), axis)


def overwritten(base: Traced, value: Traced, strides: Shape, offset: int) -> Traced:
    """`base`, with `value` in place of that View of it. Raises ValueError if the view overlaps itself."""
    if not prod(value.shape):
        return base
    value = flip(value, tuple(axis for axis, stride in enumerate(strides) if stride < 0))
    offset += sum((n - 1) * stride for n, stride in zip(value.shape, strides, strict=True) if stride < 0)
    order = sorted(range(value.ndim), key=lambda axis: abs(strides[axis]))
    dims = [(value.shape[axis], abs(strides[axis])) for axis in order if value.shape[axis] > 1]
    outward = merged(dims or [(1, 1)])
    value = value.transpose(order[::-1]).reshape([extent for extent, _ in reversed(outward)])
    return _placed_in(base.reshape(-1), value, outward, offset).reshape(base.shape)


def _placed_in(base: Traced, value: Traced, dims: Sequence[tuple[int, int]], offset: int) -> Traced:
    """The last axes of `value` are `dims`, listed from the innermost. They go into that of `base`."""
    if not dims:
        return _spliced(base, value[..., None], offset, base.ndim - 1)
    *inner, (count, stride) = dims
    *leading, size = base.shape
    reach = 1 + sum((extent - 1) * step for extent, step in inner)
    if reach > stride:
        raise ValueError("the view reaches some elements twice, or in no order")
    within = offset % stride if offset % stride + reach <= stride else 0
    start = offset - within
    if start % stride == size % stride == 0:
        rows, first = base.reshape(*leading, -1, stride), start // stride
        changed = _placed_in(rows[..., first : first + count, :], value, inner, within)
        return _spliced(rows, changed, first, len(leading)).reshape(base.shape)
    # The last row may hang over the end, so it goes in by itself.
    head, last = slice(0, count - 1), start + (count - 1) * stride
    every = [slice(None)] * len(leading)
    rows = base[..., start:last].reshape(*leading, count - 1, stride)
    changed = _placed_in(rows, value[(*every, head)], inner, within).reshape(*leading, last - start)
    rest = _placed_in(base[..., last:], value[(*every, count - 1)], inner, within)
    return joined([base[..., :start], changed, rest], len(leading))


def _spliced(base: Traced, part: Traced, start: int, axis: int) -> Traced:
    every = [slice(None)] * axis
    before, after = slice(None, start), slice(start + part.shape[axis], None)
    return joined([base[(*every, before)], part, base[(*every, after)]], axis)


def offsets(view: View) -> np.ndarray:
    """Of each of its elements in its source, in C order."""
    along = (np.arange(n) * stride for n, stride in zip(view.shape, view.strides, strict=True))
    return sum(np.ix_(*along), start=np.full((), view.offset))
