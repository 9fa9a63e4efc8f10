"""How much of each input the results depend on, so that a slice is not rated by its whole array's bytes."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from math import prod
from typing import TypeAlias

import numpy as np

from labkit.layout import Shape
from labkit.trace.nodes import Expanded, Traced, View
from labkit.trace.reduced import Reduced
from labkit.trace.views import Concatenated
from labkit.trace.walks import nodes_under

# Which of a node's elements are needed. It has the node's rank, and size 1 where it is the same all along.
Needed: TypeAlias = np.ndarray


def shares_read(inputs: Sequence[Traced], roots: Sequence[Traced]) -> list[float]:
    needed = {id(root): np.ones((1,) * root.ndim, bool) for root in roots}
    for node in sorted(nodes_under(roots), key=lambda node: -node.depth):
        if node.made_of() and (own := needed.pop(id(node), None)) is not None and all(node.shape):
            for source, part in _passed_down(node, own):
                if part.any():
                    needed[id(source)] = needed[id(source)] | part if id(source) in needed else part
    return [np.count_nonzero(part) / part.size for part in (needed.get(id(x), np.False_) for x in inputs)]


def _passed_down(node: Traced, needed: Needed) -> Iterator[tuple[Traced, Needed]]:
    if isinstance(node, View):
        yield node.source, _under_view(node, needed)
    elif isinstance(node, Expanded):
        sizes = zip(node.axes, node.source.shape, strict=True)
        yield node.source, needed.reshape([1 if n == 1 else needed.shape[axis] for axis, n in sizes])
    elif isinstance(node, Concatenated):
        cuts = list(accumulate(x.shape[node.axis] for x in node.operands[:-1]))
        is_even = needed.shape[node.axis] == 1
        parts = [needed] * len(node.operands) if is_even else np.split(needed, cuts, node.axis)
        yield from zip(node.operands, parts, strict=True)
    elif isinstance(node, Reduced):
        for x in node.operands:
            yield x, _before_broadcast(np.expand_dims(needed, node.axes), x.shape)
    else:
        for x in node.made_of():
            yield x, _before_broadcast(needed, x.shape)


def _before_broadcast(needed: Needed, shape: Shape) -> Needed:
    own = ((1,) * needed.ndim + shape)[len(shape) :]
    repeated = tuple(axis for axis, n in enumerate(own) if n < needed.shape[axis])
    part = needed.any(repeated, keepdims=True) if repeated else needed
    return np.reshape(part, ((1,) * len(shape) + part.shape)[part.ndim :])


def _under_view(view: View, needed: Needed) -> Needed:
    """Only one period is marked, where the view takes the same of every row."""
    shape, source = list(view.shape), view.source.shape
    period, offset = prod(source), view.offset
    for axis in sorted(range(view.ndim), key=lambda axis: -abs(view.strides[axis])):
        step = abs(view.strides[axis])
        if shape[axis] == 1:
            continue
        others = [(n - 1) * view.strides[i] for i, n in enumerate(shape) if i != axis]
        if needed.shape[axis] > 1 or shape[axis] * step != period:
            break
        if offset % step + sum(x for x in others if x < 0) < 0:
            break
        if offset % step + sum(x for x in others if x > 0) >= step:
            break
        shape[axis], period, offset = 1, step, offset % step
    marks = np.zeros(period, bool)
    np.copyto(np.ndarray(shape, bool, marks, offset, view.strides), True, where=needed)
    rank = next(n for n in range(len(source) + 1) if prod(source[len(source) - n :]) % period == 0)
    last = source[len(source) - rank :]
    marks = marks if prod(last) == period else np.tile(marks, prod(last) // period)
    return marks.reshape((1,) * (len(source) - rank) + last)
