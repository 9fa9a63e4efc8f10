"""The rows of a reduction, and how each operand lies in them. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import gcd, prod
from typing import NamedTuple

from labkit.engine.maps import Dims, merged
from labkit.engine.reduction import thresholds
from labkit.layout import VECTOR_BYTES, Layout, Shape, ceil_div, memory_order, power_up

_BANKS, _BANK_BYTES = 32, 128  # of all of them


class RowOperand(NamedTuple):
    layout: Layout  # broadcast to the whole space
    varies: bool  # along a row
    use: str  # "read", "reread" (by several passes), "written", "summed" (across rows) or "coordinate"
    split_stride: int = 0

    @property
    def itemsize(self) -> int:
        return self.layout.dtype.itemsize

    @property
    def is_per_element(self) -> bool:
        """Whether it is loaded or stored for each element. A coordinate has no memory."""
        return self.varies and self.use not in ("coordinate", "summed")

    @property
    def is_streamed(self) -> bool:
        """Whether it is as large as the space, so that no cache saves its traffic."""
        pairs = zip(self.layout.shape, self.layout.strides, strict=True)
        return self.is_per_element and all(stride or n <= 1 for n, stride in pairs)


@dataclass(frozen=True)
class RowSpace:
    """A row is the elements along `axes`. The other axes, which are kept, count the rows."""

    shape: Shape
    axes: Shape
    operands: Sequence[RowOperand]  # the results first
    merge: bool = True

    @cached_property
    def length(self) -> int:
        return prod(self.shape[axis] for axis in self.axes)

    @cached_property
    def rows(self) -> int:
        return prod(n for axis, n in enumerate(self.shape) if axis not in self.axes)

    @cached_property
    def large(self) -> list[int]:
        """The operands whose traffic counts. The first decides where vectors start."""
        in_memory = [i for i, x in enumerate(self.operands) if x.is_per_element]
        chosen = [i for i in in_memory if self.operands[i].is_streamed] or in_memory
        return sorted(chosen, key=lambda i: (self.operands[i].use != "written", -self.operands[i].itemsize))

    @property
    def large_inputs(self) -> list[int]:
        return [i for i in self.large if self.operands[i].use != "written"]

    @cached_property
    def order(self) -> list[int]:
        """The axes that are longer than 1, from the innermost."""
        order = memory_order(len(self.shape), [self.operands[i].layout for i in self.large])
        return [axis for axis in order if self.shape[axis] > 1]

    @cached_property
    def reduced(self) -> tuple[Shape, ...]:
        """The dimensions of a row, from the innermost. Each is its extent, then every operand's stride."""
        return self._dims([axis for axis in self.order if axis in self.axes])

    @cached_property
    def kept(self) -> tuple[Shape, ...]:
        return self._dims([axis for axis in self.order if axis not in self.axes])

    @property
    def side(self) -> int:
        """The rows in the innermost kept dimension."""
        return self.kept[0][0]

    def _dims(self, axes: Sequence[int]) -> tuple[Shape, ...]:
        dims = [(self.shape[axis], *(x.layout.strides[axis] for x in self.operands)) for axis in axes]
        dims = dims or [(1, *[0] * len(self.operands))]
        return merged(dims) if self.merge else tuple(dims)

    @property
    def runs_along_rows(self) -> bool:
        """Whether neighbours in memory belong to one row."""
        return not self.order or self.order[0] in self.axes

    def transposes(self, least_bytes: int) -> bool:
        """Whether the results run along another axis than any input, for so many bytes on either side."""
        runs: dict[bool, set[int]] = {False: set(), True: set()}
        for x in (self.operands[i] for i in self.large if self.operands[i].is_streamed):
            order = [axis for axis in memory_order(len(self.shape), [x.layout]) if self.shape[axis] > 1]
            if not order or self.shape[order[0]] * x.itemsize < least_bytes:
                return False
            runs[x.use == "written"].add(order[0])
        return all(runs.values()) and runs[False].isdisjoint(runs[True])

    @property
    def is_row_transpose(self) -> bool:
        """Whether the inputs run along the rows, and the results across them."""
        inner = (self.reduced[0] if i in self.large_inputs else self.kept[0] for i in self.large)
        return all(dim[1 + i] == 1 for i, dim in zip(self.large, inner, strict=True))

    @property
    def innermost_axes(self) -> Shape:
        """Those that were merged into a row's innermost dimension."""
        axes: list[int] = []
        for axis in self.order:
            if axis in self.axes and prod(self.shape[each] for each in axes) < self.reduced[0][0]:
                axes.append(axis)
        return tuple(sorted(axes))

    @cached_property
    def is_reread(self) -> bool:
        return any(x.use == "reread" for x in self.operands)

    @property
    def element_bytes(self) -> int:
        """Moved for each element of the space."""
        return max(1, sum(self.operands[i].itemsize for i in self.large))

    @property
    def result_bytes(self) -> int:
        """Written for each row, by the results that do not vary along it."""
        return sum(x.itemsize for x in self.operands if x.use == "written" and not x.varies)

    @property
    def has_wide_results(self) -> bool:
        """Whether those are much of the traffic."""
        return self.result_bytes > 4 and self.length <= 32

    @cached_property
    def summed_bytes(self) -> int:
        """Of the sums across rows, for each element of a row."""
        return sum(x.itemsize for x in self.operands if x.use == "summed")

    @property
    def writes_rows(self) -> bool:
        return any(x.use == "written" and x.varies for x in self.operands)

    @cached_property
    def widest(self) -> int:
        return max((x.itemsize for x in self.operands if x.is_per_element), default=4)

    def maps(self, operand: int) -> tuple[Dims, Dims]:
        """From a row's number to its offset, and from a position in it, merged for this operand alone."""
        kept, reduced = ([(dim[0], dim[1 + operand]) for dim in dims] for dims in (self.kept, self.reduced))
        return (merged(kept), merged(reduced)) if self.merge else (tuple(kept), tuple(reduced))

    def access(self, operand: int, lanes: int, across: bool, leader: int | None = None) -> str:
        """An Access of loads.cuh, for vectors `across` rows or along them.

        They start at multiples of `lanes`, or wherever the `leader` is aligned.
        """
        own = self.operands[operand]
        if lanes == 1 or not (own.varies or across):
            return "strided"
        inner, *outer = (*self.kept, *self.reduced) if across else (*self.reduced, *self.kept)
        if inner[1 + operand] != 1:
            return "strided" if inner[1 + operand] else "splat"
        if own.use == "coordinate":
            return "run"
        shifts = [dim[1 + operand] - (0 if leader is None else dim[1 + leader]) for dim in outer]
        shifts.append(own.split_stride)  # each part's results start where the last one's ended
        start = 0 if leader is None else self.operands[leader].layout.phase // self.operands[leader].itemsize
        width = min(VECTOR_BYTES, lanes * own.itemsize)
        offsets = [own.layout.phase - start * own.itemsize, *(shift * own.itemsize for shift in shifts)]
        if all(offset % width == 0 for offset in offsets):
            return "vector"
        return self.unaligned(operand, lanes)

    def unaligned(self, operand: int, lanes: int) -> str:
        """The Access for neighbours that may start anywhere."""
        own = self.operands[operand]
        width = min(VECTOR_BYTES, lanes * own.itemsize)
        return "shifted" if own.use != "written" and own.itemsize < 4 <= width // 2 else "run"

    def suits_words(self, lanes: int) -> bool:
        """Whether the traffic is of narrow neighbours across rows, which are best read as shifted words."""
        return (
            bool(self.large)
            and all(self.kept[0][1 + i] == 1 and self.unaligned(i, lanes) == "shifted" for i in self.large)
            and self.side >= lanes
            and (self.length * self.element_bytes >= 4 * self.result_bytes or self.stores_vectors(lanes))
        )

    def stores_vectors(self, lanes: int) -> bool:
        """Whether each result of that many neighbouring rows is one aligned store."""
        results = [(i, x) for i, x in enumerate(self.operands) if x.use == "written"]
        return all(
            lanes * x.itemsize <= VECTOR_BYTES and self.access(i, lanes, True) == "vector" for i, x in results
        )

    def team_without_conflicts(self, lanes: int) -> int:
        """The most threads whose places down a column of a tile do not crowd shared memory's banks."""
        first = self.operands[self.large[0]]
        apart = lanes * self.reduced[0][1 + self.large[0]] * first.itemsize
        return _BANK_BYTES // gcd(_BANK_BYTES, apart) * thresholds.CONFLICTS_A_BYTE * first.itemsize

    def least_team_without_conflicts(self) -> int:
        """Narrow columns put several slabs under a warp, and those may start in the same banks."""
        first = self.large[0]
        itemsize = self.operands[first].itemsize
        starts = _BANK_BYTES // gcd(_BANK_BYTES, (self.slab(first) or 1) * itemsize)
        return power_up(ceil_div(_BANKS, self.side * starts * thresholds.CONFLICTS_A_BYTE * itemsize))

    def slab(self, operand: int) -> int | None:
        """The elements from one index of the outermost kept dimension to the next, if they hold all of it."""
        own = self.operands[operand]
        *inner, outermost = self.kept
        dims = [(dim[0], dim[1 + operand]) for dim in (*inner, *self.reduced)]
        span = 1 + sum((extent - 1) * stride for extent, stride in dims)
        slab = outermost[1 + operand] if outermost[0] > 1 else span
        # A result's gaps are not ours to write. An input's may be read, if they are few.
        most = prod(extent for extent, _ in dims) * (1 if own.use == "written" else 2)
        is_forward = all(stride >= 0 for _, stride in dims) and own.layout.phase % own.itemsize == 0
        return slab if own.is_streamed and is_forward and span <= slab <= most else None
