"""A graph at an index of a loop: the same steps, with all movement pushed down to the operands. Pure.

Each node that comes out has the loop's rank, and size 1 along the dimensions in which it does not vary.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import accumulate, combinations, pairwise
from math import gcd, prod

from labkit import dtypes
from labkit.compiler.views import operands
from labkit.compiler.views.index import (
    Index,
    Loop,
    NotLinear,
    Partition,
    Refinement,
    Split,
    Unroll,
    copies,
    counts_of,
    shape_at,
)
from labkit.layout import VECTOR_BYTES, Layout, Shape, ceil_div, dense_strides, power_up
from labkit.trace.builtins import builtin
from labkit.trace.formula import COPY, Applied, Computed
from labkit.trace.nodes import Argument, Expanded, Positions, Scalar, Traced, View, as_traced
from labkit.trace.reduced import ALL, Reduced
from labkit.trace.views import Concatenated, copy_of, held_dtype, zeros

_MOST_UNROLLED = 8  # copies of a graph in one kernel
MOST_PARTS_OF_A_ROW = 4
_MOST_WINDOWS = 8  # every element computes each of their pieces
_MOST_VISITS = 32  # of one step, from which it is cheaper to store a value than to compute it again
_MOST_NESTED = 128  # steps, each of which takes several of Python's frames
# Shorter runs that are not whole vectors would be written in parts of sectors, by several instructions.
_LONG_RUN_BYTES = 512
_SECTOR_BYTES = 32


class Indexing:
    """One attempt, in one loop. A Refinement or NotLinear says what to change before the next."""

    def __init__(self, stored: Mapping[int, Argument]) -> None:
        self._stored = stored
        # Reductions whose rows this loop does not count. If there are any, they must be stored first.
        self.wanted: dict[int, Reduced] = {}
        self._known: dict[tuple[int, Index, Loop], Traced] = {}
        self._visits: Counter[int] = Counter()
        self._path: list[tuple[Traced, Index]] = []  # from the result to the step that is being visited
        self._reduced: set[int] = set()  # the dimensions of the rows, which must stay in one kernel

    def spread(self, node: Traced, index: Index, loop: Loop) -> Traced:
        """In the index's whole shape, even if it is the same value all along."""
        return _spread(self.at(node, index, loop), shape_at(index, loop))

    def at(self, node: Traced, index: Index, loop: Loop) -> Traced:
        """`index` counts the node's elements in C order."""
        if isinstance(node, Scalar):
            return node
        index = index.within(counts_of(loop))
        loop = _without_idle_windows(index, loop)
        if (key := (id(node), index, loop)) not in self._known:
            self._count_visit(node)
            self._path.append((node, index))
            try:
                self._known[key] = self._at(self._stored.get(id(node), node), index, loop)
            except NotLinear as error:
                raise error if error.node is not None else NotLinear(node) from None
            finally:
                self._path.pop()
        return self._known[key]

    def _count_visit(self, node: Traced) -> None:
        """Views of views, as in a butterfly, would double the graph at each level."""
        if len(self._path) > _MOST_NESTED and isinstance(node, Computed) and id(node) not in self._stored:
            raise NotLinear(node)
        self._visits[id(node)] += 1
        if self._visits[id(node)] > _MOST_VISITS:
            path = (*(step for step, _ in self._path), node)
            for step in path:
                is_new = isinstance(step, Computed) and id(step) not in self._stored and step is not path[0]
                if is_new and self._visits[id(step)] > _MOST_UNROLLED:
                    raise NotLinear(step)

    def _at(self, node: Traced, index: Index, loop: Loop) -> Traced:
        counts = counts_of(loop)
        if isinstance(node, Argument):
            in_memory = index.through(node.shape, node.layout.strides, counts).within(counts)
            return operands.loaded(node, in_memory, _without_idle_windows(in_memory, loop))
        if isinstance(node, Positions):
            value = index.through(node.shape, node.strides, counts)
            return operands.coordinate(value, loop, dtypes.as_dtype(node.dtype))
        if isinstance(node, Expanded):
            return self.at(node.source, index, loop)
        if isinstance(node, View):
            return self.at(
                node.source, index.through(node.shape, node.strides, counts).shifted(node.offset), loop
            )
        if isinstance(node, Concatenated):
            return self._concatenated(node, index, loop)
        if isinstance(node, Reduced):
            return self._reduction(node, index, loop)
        assert isinstance(node, Applied)
        return self._applied(node, index, loop)

    def _applied(self, node: Applied, index: Index, loop: Loop) -> Traced:
        values = list(node.operands)
        # The deepest first, so that a reduction claims its dimensions before a concatenation cuts them.
        for i in sorted(range(len(values)), key=lambda i: -values[i].depth):
            x = values[i]
            is_read = node.formula.inputs[i].role != "like"
            values[i] = self._broadcast(x, node.shape, index, loop) if is_read else zeros(x.dtype, ())
        first = values[0]
        if (
            node.formula is COPY
            and first.dtype == node.dtype
            and held_dtype(first) == held_dtype(node)
            and first.ndim
        ):
            return first
        return replace(node, shape=_common_shape(values, len(loop)), operands=tuple(values))

    def _broadcast(self, node: Traced, shape: Shape, index: Index, loop: Loop) -> Traced:
        """`index` counts the elements of `shape`."""
        if prod(node.shape) == 1:  # a fill value may have more dimensions than what it fills
            return self.at(node, Index(0, (0,) * len(loop)), loop)
        own = Layout(dtypes.BOOL, node.shape, dense_strides(node.shape))
        strides = own.placed(tuple(range(len(shape) - node.ndim, len(shape))), shape).strides
        return self.at(node, index.through(shape, strides, counts_of(loop)), loop)

    def _concatenated(self, node: Concatenated, index: Index, loop: Loop) -> Traced:
        counts = counts_of(loop)
        lengths = [prod(x.shape[node.axis :]) for x in node.operands]
        starts = list(accumulate(lengths, initial=0))
        row, place = index.divided(starts[-1], counts)
        low, high = place.bounds(counts)
        number = bisect_right(starts, low) - 1
        if high < starts[number + 1]:
            own = place.shifted(-starts[number]).plus(row, lengths[number])
            return self.at(node.operands[number], own, loop)
        dim, cuts = _cuts(place, counts, [start for start in starts if low < start <= high])
        itemsize = dtypes.as_dtype(node.dtype).itemsize
        inner_bytes = prod(x.extent for x in loop[dim + 1 :]) * itemsize
        if not loop[dim].window:
            part = gcd(counts[dim], *cuts)
            if _unrolls_well(
                loop, dim, counts[dim] // part, part * inner_bytes, dim in self._reduced or itemsize <= 2
            ):
                raise Split(dim, part) if part > 1 else Unroll(dim)
        ranges = [range(*pair) for pair in pairwise((0, *cuts, counts[dim]))]
        can_cut = dim not in self._reduced or node is self._path[0][0]
        start = window.start if (window := loop[dim].window) else 0
        cut = Partition(dim, tuple(start + place for place in cuts))
        is_long = _deserve_kernels([len(each) * inner_bytes for each in ranges])
        if len(ranges) > _MOST_WINDOWS or (is_long and dim not in self._reduced):
            raise cut if can_cut else NotLinear()
        try:
            return self._selected(node, index, loop, dim, ranges)
        except Refinement as change:
            if change.dim != dim or isinstance(change, Partition):
                raise
            raise cut if can_cut else NotLinear() from None

    def _selected(
        self, node: Concatenated, index: Index, loop: Loop, dim: int, ranges: list[range]
    ) -> Traced:
        """Every element computes all the pieces, each at its nearest place, and keeps its own."""
        whole = loop[dim].window or range(loop[dim].extent)
        at, dtype = operands.along(len(loop), dim, loop[dim].extent), dtypes.as_dtype(node.dtype)
        result: Traced | None = None
        for part in reversed(ranges):
            window = whole[part.start : part.stop]
            inside = (*loop[:dim], loop[dim]._replace(window=window), *loop[dim + 1 :])
            value = self.at(node, index.shifted(part.start * index.strides[dim]), inside)
            if result is not None:
                choices = (at < window.stop, value, result)
                formula, shape = builtin("where").definition.formula, _common_shape(choices, len(loop))
                value = Applied(dtype, shape, choices, node.rounds, formula, dtype, not node.rounds)
            result = value
        assert result is not None
        return result

    def _reduction(self, node: Reduced, index: Index, loop: Loop) -> Traced:
        length = prod(node.full_shape[axis] for axis in node.axes)
        if not length:
            return COPY(as_traced(node.reducer is ALL), dtype=node.dtype)
        for dims, parts in () if any(dim.window for dim in loop) else _rows_in(loop, index, length):
            self._reduced.update(dims)
            return self._reduced_along(node, index, loop, dims, parts)
        self.wanted[id(node)] = node
        return zeros(node.dtype, ())

    def _reduced_along(self, node: Reduced, index: Index, loop: Loop, dims: Shape, parts: int) -> Traced:
        """The loop's `dims` count a row's elements, or those of each of its equal `parts`."""
        counts, strides = counts_of(loop), dense_strides(node.full_shape)
        row_shape, along = (tuple(each[axis] for axis in node.axes) for each in (node.full_shape, strides))
        first = index.through(node.shape, tuple(strides[axis] for axis in node.kept), counts)
        extents = tuple(dim.extent if i in dims else 1 for i, dim in enumerate(loop))
        in_row, starts = Index.in_order(extents).within(extents), range(0, prod(row_shape), prod(extents))
        if parts > 1 and self._stride_around(node, dims[-1]) == parts:  # pairs, and not halves
            in_row, starts = Index(0, tuple(parts * stride for stride in in_row.strides)), range(parts)
        places = [each.shifted(start) for start in starts for each in copies(in_row, loop)]
        indices = [first.plus(each.through(row_shape, along, counts)) for each in places]
        terms = [self._broadcast(x, node.full_shape, each, loop) for each in indices for x in node.operands]
        full = shape_at(index.plus(in_row), loop)
        terms = [x if i % node.arity else _spread(x, full) for i, x in enumerate(terms)]
        axes = tuple(dim for dim in dims if full[dim] != 1)
        kept = [axis for axis in range(len(loop)) if axis not in axes]
        result = replace(node, shape=tuple(full[axis] for axis in kept), operands=tuple(terms), axes=axes)
        return result.expanded(kept, len(loop))

    def _stride_around(self, node: Reduced, dim: int) -> int:
        """Of the nearest step that has an element for each of its terms."""
        size = prod(node.full_shape)
        return next((index.strides[dim] for step, index in self._path[::-1] if prod(step.shape) == size), 0)


def _spread(value: Traced, shape: Shape) -> Traced:
    return value if value.shape == shape and not isinstance(value, Scalar) else copy_of(value, shape)


def _common_shape(values: tuple[Traced, ...] | list[Traced], rank: int) -> Shape:
    return tuple(max((x.shape[axis] for x in values if x.ndim), default=1) for axis in range(rank))


def _without_idle_windows(index: Index, loop: Loop) -> Loop:
    return tuple(dim if s else dim._replace(window=None) for dim, s in zip(loop, index.strides, strict=True))


def _cuts(place: Index, counts: Shape, starts: list[int]) -> tuple[int, tuple[int, ...]]:
    """The dimension along which `place` goes furthest at a step, and its coordinates that pass a start.

    A coordinate that has elements on both sides of one is set apart, and a later visit cuts further in.
    """
    dim = max(range(len(counts)), key=lambda each: abs(place.strides[each]))
    stride, (low, high) = place.strides[dim], place.fixed(dim, 0).bounds(counts)
    if stride > 0:
        cuts = {ceil_div(start - end, stride) for start in starts for end in (low, high)}
    else:
        cuts = {(end - start) // -stride + 1 for start in starts for end in (low, high)}
    return dim, tuple(sorted(cut for cut in cuts if 0 < cut < counts[dim])) or (counts[dim] // 2,)


def _unrolls_well(loop: Loop, dim: int, count: int, run_bytes: int, is_costly_to_gather: bool) -> bool:
    """Whether so many copies of the graph, each for runs of that length, would move whole vectors."""
    if count * prod(x.extent for x in loop if x.is_unrolled) > _MOST_UNROLLED:
        return False
    inside = prod(x.size for x in loop[dim:]) // count
    is_word = inside == 1 and count == power_up(count) and count * run_bytes <= VECTOR_BYTES
    is_whole = run_bytes % 8 == 0 and run_bytes >= (VECTOR_BYTES if is_costly_to_gather else _SECTOR_BYTES)
    return is_word or is_whole or run_bytes >= _LONG_RUN_BYTES


def _deserve_kernels(runs: list[int]) -> bool:
    """Whether pieces that lie in runs of so many bytes are best written one after another."""
    mean = sum(runs) // len(runs)
    is_whole = not any(run % _SECTOR_BYTES for run in runs)
    return (mean if is_whole else min(runs)) >= _LONG_RUN_BYTES or mean >= 16 * _LONG_RUN_BYTES


def _rows_in(loop: Loop, index: Index, length: int) -> Iterator[tuple[Shape, int]]:
    """Dimensions of the loop that can count a row's elements, the best first, and the parts of such a row.

    Any will do along which the row stays the same. Those that also index the row outside the reduction let
    one kernel hold it.
    """
    free = [i for i, dim in reversed(list(enumerate(loop))) if not index.strides[i] and dim.extent > 1]
    choices = [each[::-1] for count in range(len(free) + 1) for each in combinations(free, count)]
    choices.sort(key=lambda dims: -sum(not loop[i].is_unrolled for i in dims))
    for parts in range(1, MOST_PARTS_OF_A_ROW + 1):
        for dims in choices:
            if parts * prod(loop[i].extent for i in dims) == length and (dims or parts == 1):
                yield dims, parts
