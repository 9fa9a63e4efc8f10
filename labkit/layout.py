"""Where an array's elements lie, and NumPy's rules for combining shapes and memory orders. Pure."""

from collections.abc import Sequence
from itertools import accumulate
from math import prod
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from labkit.dtypes import DType

Shape: TypeAlias = tuple[int, ...]

VECTOR_BYTES = 16  # the widest access
_MOST_OFFSETS_TO_LIST = 1 << 22


def power_up(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def power_down(n: int) -> int:
    return 1 << max(n, 1).bit_length() - 1


def ceil_div(n: int, d: int) -> int:
    return -(-n // d)


class Layout(NamedTuple):
    """How an array lies in memory. The `kernel=` function of `lk.fuse` gets one for each array.

    Attributes:
        dtype: The array's dtype.
        shape: Its shape.
        strides: Its strides, in elements.
        phase: Its address modulo 16.
        size: Its number of elements.
        is_dense: Whether it is C-contiguous.
    """

    dtype: DType
    shape: Shape
    strides: Shape  # in elements
    phase: int = 0  # the address modulo VECTOR_BYTES

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def byte_strides(self) -> Shape:
        return tuple(stride * self.dtype.itemsize for stride in self.strides)

    @property
    def is_dense(self) -> bool:
        """Whether it is C-contiguous."""
        dense = dense_strides(self.shape)
        return all(n == 1 or a == b for n, a, b in zip(self.shape, self.strides, dense, strict=True))

    def reach(self) -> tuple[int, int]:
        """The lowest offset, and one past the highest."""
        spans = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        return sum(span for span in spans if span < 0), sum(span for span in spans if span > 0) + 1

    def placed(self, axes: Shape, shape: Shape) -> "Layout":
        """Broadcast to `shape`, with its own dimensions at `axes`."""
        strides = [0] * len(shape)
        for axis, n, stride in zip(axes, self.shape, self.strides, strict=True):
            if n > 1:
                strides[axis] = stride
        return Layout(self.dtype, shape, tuple(strides), self.phase)

    def overlaps_itself(self) -> bool:
        dims = sorted((abs(stride), n) for n, stride in zip(self.shape, self.strides, strict=True) if n > 1)
        covered = accumulate(((n - 1) * stride for stride, n in dims), initial=1)
        if not self.size or all(stride >= inner for (stride, _), inner in zip(dims, covered, strict=False)):
            return False
        if self.size > _MOST_OFFSETS_TO_LIST:
            return True  # interleaved dimensions, which no slicing gives: too costly to clear
        offsets = sum(np.ix_(*(np.arange(n) * stride for stride, n in dims)), start=np.zeros((), int))
        return len(np.unique(offsets)) < self.size


def layout_of(dtype: DType, shape: Shape, byte_strides: Shape, address: int) -> Layout:
    size = dtype.itemsize
    moving = [stride if n > 1 else 0 for n, stride in zip(shape, byte_strides, strict=True)]
    if 0 not in shape and (address % dtype.alignment or any(stride % size for stride in moving)):
        raise ValueError(
            f"A {dtype} array with strides {byte_strides} at an address that is {address % size} past a "
            f"multiple of {size} is not aligned to its elements. Pass a copy of it."
        )
    return Layout(dtype, shape, tuple(stride // size for stride in moving), address % VECTOR_BYTES)


def phantom(layout: Layout, offset: int = 0) -> np.ndarray:
    """A NumPy array that describes the memory, and must never be read."""
    interface = {
        "version": 3,
        "data": ((1 << 60) + offset, True),
        "shape": layout.shape,
        "strides": layout.byte_strides,
        "typestr": f"V{layout.dtype.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """Strides with no gaps. `order` lists the axes from the innermost; the default is C's."""
    strides, stride = [0] * len(shape), 1
    for axis in reversed(range(len(shape))) if order is None else order:
        strides[axis] = stride
        stride *= max(shape[axis], 1)
    return tuple(strides)


def broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes), default=0)
    result = []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        if len(others := set(sizes) - {1}) > 1:
            raise ValueError(
                f"The shapes {' and '.join(map(str, shapes))} do not broadcast: counted from the last, sizes "
                f"must be equal or 1, but {' meets '.join(map(str, sorted(others)))}. Reshape an operand, "
                "or say with `axis` where the shorter one starts."
            )
        result.append(others.pop() if others else 1)
    return tuple(result)


def memory_order(rank: int, operands: Sequence[Layout]) -> list[int]:
    """The result's axes from the innermost, as NumPy's order "K" picks them: C wins a disagreement."""
    order: list[int] = []
    for axis in reversed(range(rank)):
        position = len(order)
        for earlier in reversed(range(len(order))):
            pairs = [(abs(each.strides[axis]), abs(each.strides[order[earlier]])) for each in operands]
            votes = [mine < theirs for mine, theirs in pairs if mine and theirs]
            if not all(votes):
                break
            if votes:
                position = earlier
        order.insert(position, axis)
    return order


def aligned_axes(shapes: Sequence[Shape], axis: int) -> list[range]:
    """Where each operand's dimensions lie if the shorter one's start at `axis`."""
    rank, shortest = max(map(len, shapes)), min(map(len, shapes))
    if not hasattr(axis, "__index__"):
        raise TypeError(f"axis must be an integer or None, not {axis!r}.")
    start = rank - shortest if axis == -1 else axis
    if not 0 <= start <= rank - shortest:
        raise ValueError(
            f"axis={axis} does not fit the shapes {' and '.join(map(str, shapes))}: "
            f"the shorter one can start from axis 0 to {rank - shortest}."
        )
    return [range(rank) if len(shape) == rank else range(start, start + shortest) for shape in shapes]


def aligned(operands: Sequence[Any], axis: int | None) -> list[Any]:
    """Any library's arrays, with `axis` turned into NumPy's own alignment. Numbers stay as they are."""
    if axis is None:
        return list(operands)
    shapes = [getattr(x, "shape", ()) for x in operands]
    rank = max(map(len, shapes))
    placed = zip(operands, aligned_axes(shapes, axis), strict=True)
    return [x[(..., *[None] * (rank - axes.stop))] if getattr(x, "ndim", 0) else x for x, axes in placed]
