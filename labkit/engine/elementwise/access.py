"""The iteration space, and how each operand is read along it. Pure; the counterpart of operands.cuh."""

from collections.abc import Sequence
from itertools import accumulate
from math import prod
from operator import mul
from typing import NamedTuple

from labkit.engine.elementwise import thresholds
from labkit.engine.maps import Dims, merged
from labkit.layout import VECTOR_BYTES, Layout, Shape


class StridedOperand(NamedTuple):
    """An operand along the iteration space, whose dimensions run from the output's innermost."""

    itemsize: int
    phase: int | None  # None for a coordinate, which has no memory
    base: int  # the offset of flat position 0
    strides: Shape
    dims: Dims  # merged as far as this operand alone allows

    def aligned(self, offset: int, width: int) -> bool:
        return self.phase is not None and (self.phase + (self.base + offset) * self.itemsize) % width == 0


class Space(NamedTuple):
    extents: Shape
    out: StridedOperand
    inputs: tuple[StridedOperand, ...]
    other_outs: tuple[StridedOperand, ...]  # the first decides the order, and where vectors start

    @property
    def outs(self) -> tuple[StridedOperand, ...]:
        return self.out, *self.other_outs

    @property
    def operands(self) -> tuple[StridedOperand, ...]:
        return self.out, *self.inputs, *self.other_outs

    @property
    def size(self) -> int:
        return prod(self.extents)

    def inside(self, dim: int) -> int:
        """The output's elements from one index of `dim` to the next."""
        return prod(self.extents[:dim])


class Access(NamedTuple):
    mode: str  # vector, splat, shifted, run or strided
    short: int  # dimensions that roll over more than once in a vector
    spans: bool  # whether a vector can cross into the next row

    @property
    def is_splat(self) -> bool:
        return self.mode == "splat" and not self.short

    @property
    def by_lane(self) -> bool:
        return self.mode not in ("vector", "shifted") and not self.is_splat

    def __str__(self) -> str:
        return self.mode + (", gathered" if self.short else ", spanning rows" if self.spans else "")


def iteration_space(
    outs: Sequence[Layout], inputs: Sequence[Layout], coordinates: Sequence[bool], merge: bool
) -> Space:
    """Order the dimensions as the output lies in memory, make it run forwards, and merge what can be."""
    out, *other_outs = outs
    layouts = [out, *inputs, *other_outs]
    axes = [axis for axis in reversed(range(len(out.shape))) if out.shape[axis] > 1]
    axes.sort(key=lambda axis: abs(out.strides[axis]))
    flipped = [axis for axis in axes if out.strides[axis] < 0]
    dims = [
        (out.shape[axis], *(-x.strides[axis] if axis in flipped else x.strides[axis] for x in layouts))
        for axis in axes
    ] or [(1,) * (1 + len(layouts))]
    extents, *strides = zip(*(merged(dims) if merge else dims), strict=True)
    operands = []
    for layout, own, counts in zip(
        layouts, strides, [False, *coordinates, *[False] * len(other_outs)], strict=True
    ):
        base = sum((out.shape[axis] - 1) * layout.strides[axis] for axis in flipped)
        pairs = tuple(zip(extents, own, strict=True))
        phase = None if counts else layout.phase
        operands.append(
            StridedOperand(layout.dtype.itemsize, phase, base, own, merged(pairs) if merge else pairs)
        )
    end = 1 + len(inputs)
    return Space(extents, operands[0], tuple(operands[1:end]), tuple(operands[end:]))


def origin(out: StridedOperand, lanes: int) -> int:
    """Where vectors start: a dense output that is misaligned gives up its first few elements."""
    if len(out.dims) > 1 or out.dims[0][1] != 1:
        return 0
    width = min(VECTOR_BYTES, lanes * out.itemsize)
    return next((skip for skip in range(lanes) if out.aligned(skip, width)), 0)


def access(operand: StridedOperand, lanes: int, start: int | None) -> Access:
    """How vectors read the operand. The first is at flat position `start`; None: each may be anywhere."""
    (_, inner), *outer = operand.dims
    rows = list(accumulate((extent for extent, _ in operand.dims[:-1]), mul))
    short = sum(row < lanes for row in rows)
    spans = short < len(rows) and bool(rows[short] % lanes or start != 0)
    width = min(VECTOR_BYTES, lanes * operand.itemsize)
    rows_aligned = all(stride * operand.itemsize % width == 0 for _, stride in outer)
    whole = (inner == 1 or lanes == 1) and not short and not spans and rows_aligned
    if inner and whole and (lanes == 1 or start is not None) and operand.aligned(start or 0, width):
        return Access("vector", 0, False)
    # A vector that spans rows is still read by lane, and holds up its warp: so shifting wants long rows.
    long_rows = not spans or rows[0] * operand.itemsize >= thresholds.SHIFTED_ROW_BYTES
    narrow = operand.phase is not None and operand.itemsize < 4 <= width // 2
    if inner == 1 and narrow and long_rows and not short:
        return Access("shifted", 0, spans)
    return Access({0: "splat", 1: "run"}.get(inner, "strided"), short, spans)
