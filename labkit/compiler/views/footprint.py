"""How much of each input a graph reads, so that a slice is not rated by its whole array's bytes. Pure."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations
from math import prod

import numpy as np

from labkit import dtypes
from labkit.compiler.views.regions import Regions, Write
from labkit.layout import Layout, dense_strides, phantom
from labkit.trace.nodes import Argument, Pointer, Traced
from labkit.trace.views import held_dtype, moves_elements

_BUFFER = -1  # the position of anything that is no input
_BASE = 1 << 60

Part = tuple[Layout, int]  # of an array in C order, with a byte for each element, and its offset


def shares_read(inputs: Sequence[Traced], roots: Sequence[Traced]) -> list[float]:
    if not moves_elements(roots):
        read = {x.position for x in _arrays_behind(roots)}
        return [float(position in read) for position in range(len(inputs))]
    parts: dict[int, set[Part]] = defaultdict(set)

    def note(writes: Sequence[Write]) -> None:
        for array in _arrays_behind([value for value, _ in writes]):
            if array.position != _BUFFER:
                parts[array.position].add(
                    _in_elements(array, np.dtype(inputs[array.position].dtype).itemsize)
                )

    regions = Regions(lambda _, layout: _dense(layout.dtype, layout.shape, _BUFFER), note)
    regions.stored |= {
        id(x): _dense(x.layout.dtype, x.shape, x.position) for x in inputs if isinstance(x, Argument)
    }
    regions.write([(root, _dense(held_dtype(root), root.shape, _BUFFER)) for root in roots])
    sizes = [max(1, prod(x.shape)) for x in inputs]
    return [_covered(parts[position], size) / size for position, size in enumerate(sizes)]


def _dense(dtype: dtypes.DType, shape: tuple[int, ...], position: int) -> Argument:
    return Argument(dtype, shape, position, Layout(dtype, shape, dense_strides(shape)))


def _arrays_behind(roots: Sequence[Traced]) -> Iterator[Argument]:
    seen, waiting = set(), list(roots)
    while waiting:
        node = waiting.pop()
        if isinstance(node, Argument | Pointer):
            yield node.array if isinstance(node, Pointer) else node
        elif id(node) not in seen:
            seen.add(id(node))
            waiting += node.made_of()


def _in_elements(array: Argument, itemsize: int) -> Part:
    """A word counts whole, as the memory moves it."""
    own = array.layout
    shape = (*own.shape, own.dtype.itemsize // itemsize)
    strides = (*(stride // itemsize for stride in own.byte_strides), 1)
    return Layout(dtypes.BOOL, shape, strides), array.offset // itemsize


def _covered(parts: set[Part], size: int) -> int:
    overlap = any(layout.overlaps_itself() for layout, _ in parts) or any(
        np.shares_memory(first, second)
        for first, second in combinations([phantom(layout, _BASE + offset) for layout, offset in parts], 2)
    )
    if not overlap:
        return sum(layout.size for layout, _ in parts)
    marks = np.zeros(size, bool)
    for layout, offset in parts:
        np.ndarray(layout.shape, bool, marks, offset, layout.strides)[...] = True
    return int(np.count_nonzero(marks))
