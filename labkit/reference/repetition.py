"""A large case as a few distinct rows that repeat, so that the reference need only run on those.

A row may be a block of several indices along its axis, as 128 rows of a matrix are that share a scale.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from labkit.backends.base import Backend
from labkit.layout import Shape
from labkit.numerics.bounds.bounded import Bounded
from labkit.numerics.bounds.sums import unordered_loss
from labkit.reference.derivation import Effort
from labkit.reference.expected import Expected
from labkit.reference.oracle import Oracle
from labkit.spec.precision import Precision

Span = range | None  # the axes of an array that count its rows. None: it has none
_LONGEST_RUN = 1 << 16  # of additions in one accumulator, in a kernel that is worth timing


class Repetition(NamedTuple):
    rows: int
    distinct: int
    sample: Oracle  # of the case that has only the distinct rows
    inputs: Sequence[Span]
    outputs: Sequence[Span]  # None for one that is summed over the rows
    shapes: Sequence[Shape]  # of the whole case's outputs

    def shrunk(self, shape: Shape, span: range) -> Shape:
        return with_rows(shape, span, self.distinct, of=self.rows)

    def with_sums(self, once: Expected, data: Sequence[np.ndarray], backend: Backend) -> Expected:
        """An output that sums the rows has each run of them: whole, halved or short. See repeated.cuh."""
        if all(self.outputs):
            return once
        runs, rest = divmod(self.rows, self.distinct)
        halved, rank = runs // 2, max(len(span) for span in self.inputs if span)
        wide = [x if span else x * (runs - halved) for x, span in zip(once.wide, self.outputs, strict=True)]
        for count, times in ((self.distinct // 2, 2 * halved), (rest, 1)):
            if count:
                rows = np.arange(count).reshape(*[1] * (rank - 1), -1)
                first = take_rows(data, self.inputs, rows, of=self.distinct)
                parts = zip(wide, self.sample.unrounded(first, backend), self.outputs, strict=True)
                wide = [x if span else np.asarray(x + times * more) for x, more, span in parts]

        def derive(effort: Effort, precision: Precision) -> list[Bounded]:
            assert once.derive
            bounds = list(once.derive(effort, precision))
            for number, (x, span) in enumerate(zip(bounds, self.outputs, strict=True)):
                if not span:  # repeated terms round alike
                    bias = unordered_loss(x.arithmetic, wide[number], 0, min(self.rows, _LONGEST_RUN))
                    bound = x.bound * (runs + halved + 1) + bias * x.is_float
                    bounds[number] = Bounded(x.arithmetic, wide[number], bound)
            return bounds

        return Expected(once.outputs, wide, once.derive and derive, once.is_exact)


def block_of(shape: Shape, span: range, rows: int) -> int:
    """The indices that make up one of these rows."""
    return prod(shape[span.start : span.stop]) // rows


def with_rows(shape: Shape, span: Span, rows: int, of: int) -> Shape:
    """In place of the `of` that it has. They all lie along the last axis of the span."""
    if not span:
        return shape
    return *shape[: span.start], *[1] * (len(span) - 1), rows * block_of(shape, span, of), *shape[span.stop :]


def take_rows(
    arrays: Sequence[np.ndarray], spans: Sequence[Span], rows: np.ndarray, of: int
) -> list[np.ndarray]:
    """From arrays whose `of` rows lie so. `rows` has the new span's shape."""
    taken = []
    for array, span in zip(arrays, spans, strict=True):
        if span is not None:
            block = block_of(array.shape, span, of)
            indices = (block * rows[..., None] + np.arange(block)).reshape(*rows.shape[:-1], -1)
            array = array.reshape(*array.shape[: span.start], *array.shape[span.stop - 1 :])
            array = array.take(indices, span.start)
        taken.append(array)
    return taken
