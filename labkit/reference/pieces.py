"""A large reference, run on a few rows at a time so that its memory does not grow with their number.

The pieces depend on the case alone, so a GPU and the host make the same choices between the two bounds.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from labkit.backends.base import Backend
from labkit.layout import ceil_div
from labkit.numerics.bounds.bounded import Bounded
from labkit.reference.expected import Expected
from labkit.reference.independence import Dimension, Outputs, dimensions_of
from labkit.reference.oracle import MOST_AT_ONCE, Oracle
from labkit.reference.repetition import Span, block_of, with_rows
from labkit.spec.contract import REFUSALS
from labkit.spec.precision import Precision

_LEAST_SAVING = 0.75  # a piece must be smaller than this share of the whole
_PROBED_ROWS = 4


def in_pieces(oracle: Oracle, backend: Backend) -> "Oracle | Pieces":
    if oracle.work <= MOST_AT_ONCE or not (oracle.call.by_rows and oracle.call.reference):
        return oracle
    least = {}
    for dimension in dimensions_of(oracle, backend):
        with suppress(*REFUSALS):  # the op has a least size, or a list of them
            least[dimension] = dimension.with_rows(1).work
    for dimension in sorted(least, key=least.__getitem__):
        if least[dimension] >= _LEAST_SAVING * oracle.work:
            break
        outputs = dimension.outputs(_PROBED_ROWS, dimension.rows)
        if outputs and all(outputs[0]):
            with suppress(*REFUSALS):
                return Pieces(dimension, outputs, backend)
    return oracle


class Pieces:
    """It answers as the oracle of the whole case would."""

    def __init__(self, dimension: Dimension, outputs: Outputs, backend: Backend) -> None:
        self._dimension, (self._spans, self._shapes), rows = dimension, outputs, dimension.rows
        # What does not shrink with the rows, as a weight does not, must not make the pieces tiny.
        most = max(MOST_AT_ONCE, round(dimension.with_rows(1).work / _LEAST_SAVING))
        self._length = ceil_div(rows, ceil_div(dimension.oracle.work, most))
        while dimension.with_rows(self._length).work > most:
            self._length = self._length * 3 // 4
        lengths = {self._length, rows % self._length} - {0}
        self._of_length = {n: in_pieces(dimension.with_rows(n), backend) for n in lengths}
        self.work: int = self._of_length[self._length].work

    def expected(self, arrays: Sequence[np.ndarray], backend: Backend) -> Expected:
        pieces = self._cut(arrays, self._dimension.spans)
        return _Joined(self, [self._of_length[rows].expected(own, backend) for rows, own in pieces])

    def results_by_piece(self, results: Sequence[np.ndarray]) -> list[list[np.ndarray]]:
        return [own for _, own in self._cut(results, self._spans)]

    def _cut(self, arrays: Sequence[np.ndarray], spans: Sequence[Span]) -> Iterator[tuple[int, list[Any]]]:
        """Each piece's number of rows, and its part of the arrays."""
        rows = self._dimension.rows

        def part(x: np.ndarray, span: range, start: int) -> np.ndarray:
            block = block_of(x.shape, span, rows)
            taken = slice(start * block, (start + self._length) * block)
            return x.reshape(with_rows(x.shape, span, rows, of=rows))[(*[slice(None)] * span[-1], taken)]

        for start in range(0, rows, self._length):
            pairs = zip(arrays, spans, strict=True)
            yield min(self._length, rows - start), [part(x, span, start) if span else x for x, span in pairs]

    def joined(self, number: int, parts: Sequence[np.ndarray]) -> np.ndarray:
        span = self._spans[number]
        assert span
        whole = np.concatenate(parts, span[-1])
        rows = self._shapes[number][span.start : span.stop]
        return whole.reshape(*whole.shape[: span.start], *rows, *whole.shape[span.stop :])


class _Joined(Expected):
    def __init__(self, pieces: Pieces, parts: Sequence[Expected]) -> None:
        self._pieces, self._parts = pieces, parts
        wide = [pieces.joined(*each) for each in enumerate(zip(*(x.wide for x in parts), strict=True))]
        outputs = [x._replace(shape=y.shape) for x, y in zip(parts[0].outputs, wide, strict=True)]
        derive = partial(_bounds, pieces, parts) if all(x.derive for x in parts) else None
        super().__init__(outputs, wide, derive, lambda number: all(x.is_exact(number) for x in parts))

    def following(self, results: Sequence[np.ndarray], precision: Precision) -> Expected:
        own = self._pieces.results_by_piece(results)
        followed = [part.following(arrays, precision) for part, arrays in zip(self._parts, own, strict=True)]
        return self if followed == self._parts else _Joined(self._pieces, followed)


def _bounds(pieces: Pieces, parts: Sequence[Expected], *how: Any) -> list[Bounded]:
    def joined(number: int, each: Sequence[Bounded]) -> Bounded:
        join: Callable[..., np.ndarray] = partial(pieces.joined, number)
        arithmetic = max((x.arithmetic for x in each), key=lambda x: (x.is_statistical, x.ties.are_unseen))
        whole = Bounded(arithmetic, join([x.value for x in each]), join([x.bound for x in each]))
        return whole.labelled(lambda *labels: join(labels), *each)

    by_output = zip(*(x.derive(*how) for x in parts if x.derive), strict=True)
    return [joined(*each) for each in enumerate(by_output)]
