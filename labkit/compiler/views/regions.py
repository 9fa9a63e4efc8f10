"""Which results share a loop, and how it is refined or cut until their graphs are linear in it. Pure."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import prod
from typing import NamedTuple

from labkit.compiler.lowering import MOST_ARGUMENTS
from labkit.compiler.views.index import (
    Index,
    Loop,
    LoopDim,
    NotLinear,
    Partition,
    Split,
    Unroll,
    copies,
    refined,
)
from labkit.compiler.views.indexing import MOST_PARTS_OF_A_ROW, Indexing
from labkit.compiler.views.operands import in_words
from labkit.layout import Layout, Shape, dense_strides
from labkit.trace.formula import Computed
from labkit.trace.nodes import Argument, Pointer, Scalar, Traced, View
from labkit.trace.reduced import Reduced
from labkit.trace.views import held_dtype
from labkit.trace.walks import nodes_under

Write = tuple[Traced, Argument]  # a value, and the array that is to hold it

_MOST_COUNTED = MOST_ARGUMENTS - 16  # as a scalar may be passed in two dtypes


class _Result(NamedTuple):
    value: Traced
    array: Argument
    shape: Shape  # of the loop that computes it: its own, or that of a reduction's terms
    # From an element's number in that shape to the result's: each step as `through` takes it, and an offset.
    steps: tuple[tuple[Shape, Shape, int], ...] = ()


class _Region(NamedTuple):
    loop: Loop
    elements: Index  # their numbers in the whole loop


@dataclass
class _Wanted(Exception):
    reductions: Sequence[Reduced]


class Regions:
    """`new_array` gives a buffer, and `emit` makes the stages of writes whose graphs have no views."""

    def __init__(
        self, new_array: Callable[[Traced, Layout], Argument], emit: Callable[[Sequence[Write]], None]
    ) -> None:
        self._new_array, self._emit = new_array, emit
        self.stored: dict[int, Argument] = {}  # the values that lie in a buffer, in C order
        self._nodes: list[Traced] = []  # kept, so that no other node gets one's id

    def store(self, nodes: Sequence[Traced]) -> None:
        layouts = [(x, Layout(held_dtype(x), x.shape, dense_strides(x.shape))) for x in nodes]
        writes = [(x, self._new_array(x, layout)) for x, layout in layouts if id(x) not in self.stored]
        self.write(writes)
        self.stored |= {id(node): array for node, array in writes}
        self._nodes += nodes

    def write(self, writes: Sequence[Write]) -> None:
        by_size: dict[int, list[_Result]] = {}
        sizes: set[int] = {prod(value.shape) for value, _ in writes}
        for value, array in writes:
            if all(value.shape):
                result = self._anchored(_Result(value, array, value.shape), sizes)
                by_size.setdefault(prod(result.shape), []).append(result)
        for size in sorted(by_size):  # what a small loop has to store, a large one need not compute again
            self._write_together(sorted(by_size[size], key=_size, reverse=True))

    def _anchored(self, result: _Result, sizes: set[int]) -> _Result:
        """A value for each row is computed in the loop over the rows' elements. `sizes` are the results'."""
        seen, waiting = set(), [(result.value, result.steps)]
        while waiting:
            node, steps = waiting.pop()
            if id(node) in seen or id(node) in self.stored or prod(node.shape) != prod(result.value.shape):
                continue
            seen.add(id(node))
            if isinstance(node, Reduced) and all(node.full_shape):
                strides = dict(zip(node.kept, dense_strides(node.shape), strict=True))
                shape = _loop_of(node, sizes)
                to_row = shape, tuple(strides.get(axis, 0) for axis in range(len(shape))), 0
                return result._replace(shape=shape, steps=(to_row, *steps))
            if not isinstance(node, View):
                waiting += [(x, steps) for x in node.made_of()]
            elif inverse := _inverse(node):
                waiting.append((node.source, (inverse, *steps)))
        return result

    def _write_together(self, results: Sequence[_Result]) -> None:
        try:
            parts = list(self._parts(results))
        except _Wanted as wanted:
            self.store(wanted.reductions)
            self.write([(result.value, result.array) for result in results])
        except NotLinear as error:
            if len(results) > 1:
                for result in results:
                    self._write_together([result])
                return
            (result,) = results
            if error.node is None or error.node is result.value:  # in its own shape, its index is plain
                assert result.steps
                self._write_together([_Result(result.value, result.array, result.value.shape)])
            else:
                self.store([error.node])
                self.write([(result.value, result.array)])
        else:
            for writes in parts:
                self._emit(writes)

    def _parts(self, results: Sequence[_Result]) -> Iterator[list[Write]]:
        """The writes of each region."""
        shape = tuple(n for n in results[0].shape if n > 1)
        waiting, written = [_Region(tuple(map(LoopDim, shape)), Index.in_order(shape))], set[object]()
        while waiting:
            loop, index = region = waiting.pop()
            try:
                writes = self._writes(results, region)
            except (Split, Unroll) as change:
                index = index.split(change.dim, change.inner) if isinstance(change, Split) else index
                waiting.append(_Region(refined(loop, change), index))
            except Partition as cut:
                for start, stop in reversed(list(pairwise((0, *cut.places, loop[cut.dim].extent)))):
                    part = (*loop[: cut.dim], LoopDim(stop - start), *loop[cut.dim + 1 :])
                    waiting.append(_Region(part, index.shifted(start * index.strides[cut.dim])))
            else:
                # A value for each row belongs to all the regions that its row is cut into.
                keys = [(x.position, x.offset, _moving(x.layout)) for _, x in writes]
                yield [write for write, key in zip(writes, keys, strict=True) if key not in written]
                written.update(keys)

    def _writes(self, results: Sequence[_Result], region: _Region) -> list[Write]:
        loop, writes = region.loop, []
        indexing, extents = Indexing(self.stored), tuple(dim.extent for dim in loop)
        for result in results:
            index = region.elements
            for shape, strides, offset in result.steps:
                index = index.through(shape, strides, extents).shifted(offset)
            index = index.within(extents)
            in_memory = index.through(result.value.shape, result.array.layout.strides, extents)
            values = [indexing.spread(result.value, each, loop) for each in copies(index, loop)]
            writes += in_words(result.array, list(zip(values, copies(in_memory, loop), strict=True)), loop)
        if indexing.wanted:
            raise _Wanted(list(indexing.wanted.values()))
        if _argument_count(writes) > _MOST_COUNTED and (middle := self._halfway(results[0].value)):
            raise NotLinear(middle[0])
        return writes

    def _halfway(self, root: Traced) -> list[Traced]:
        """The steps on the way to it, from the one that would best cut its graph in two."""
        nodes = nodes_under([root], self.stored)
        steps = [x for x in nodes if isinstance(x, Computed) and x is not root]
        return sorted(steps, key=lambda x: abs(2 * len(nodes_under([x], self.stored)) - len(nodes)))


def _argument_count(writes: Sequence[Write]) -> int:
    nodes = nodes_under([value for value, _ in writes])
    arrays = [x.array if isinstance(x, Pointer) else x for x in nodes if isinstance(x, Argument | Pointer)]
    return len({(x.position, x.offset, x.layout) for x in arrays}) + sum(isinstance(x, Scalar) for x in nodes)


def _size(result: _Result) -> int:
    return prod(result.value.shape)


def _loop_of(node: Reduced, sizes: set[int]) -> Shape:
    """That of its terms, or of a result that has one element for a few of them, as packed 4-bit values do."""
    if len(node.full_shape) - 1 not in node.axes:
        return node.full_shape
    *leading, length = node.full_shape
    lengths = (length // parts for parts in range(1, MOST_PARTS_OF_A_ROW + 1) if length % parts == 0)
    return *leading, next((n for n in lengths if n > 1 and prod(leading) * n in sizes), length)


def _moving(layout: Layout) -> tuple[tuple[int, int], ...]:
    return tuple(pair for pair in zip(layout.shape, layout.strides, strict=True) if pair[0] > 1)


def _inverse(view: View) -> tuple[Shape, Shape, int] | None:
    """From its source's elements to its own, if it only permutes them."""
    axes = sorted((i for i, n in enumerate(view.shape) if n > 1), key=lambda i: -view.strides[i])
    shape, own = tuple(view.shape[i] for i in axes), dense_strides(view.shape)
    if view.offset or tuple(view.strides[i] for i in axes) != dense_strides(shape):
        return None
    return shape, tuple(own[i] for i in axes), 0
