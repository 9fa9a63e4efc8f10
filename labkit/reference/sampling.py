"""Along which dimension a large case can repeat a few rows, and how many of them are distinct.

A graph with no reduction shows that its rows are independent. Any other reference is tried.
"""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from math import inf, prod
from operator import attrgetter

from labkit.backends.base import Backend
from labkit.cases.case import ArraySpec, Case, with_data
from labkit.reference.independence import Dimension, dimensions_of
from labkit.reference.oracle import Oracle
from labkit.reference.repetition import Repetition, with_rows
from labkit.spec.contract import REFUSALS
from labkit.spec.dimensions import Dim

_WORTH_IT_FROM = 1 << 21  # elements
_DISTINCT_ELEMENTS, _LEAST_DISTINCT_ROWS = 1 << 19, 8
_HUGE_ROW = 1 << 22  # elements, as an image may have. Half as many are then distinct
_DISTINCT_SEPARABLE = 1 << 16  # elements, where each is a test of its own
_LEAST_DISTINCT_INPUTS, _MOST_FOR_INPUTS = 128, 1 << 22  # elements of an input, and of the result
_MOST_SUMMED_ROWS = 1024  # distinct ones. With more, their two halves would add up too nearly alike
_AFFORDABLE_ELEMENTS = 1 << 25
_CACHED_ANYWAY_BYTES = 1 << 20


def find_repetition(oracle: Oracle, backend: Backend | None = None) -> Repetition | None:
    case = oracle.case
    if case.data or oracle.call.canonical:  # equal rows may come out in different orders
        return None
    if not oracle.call.by_rows:
        return _along_separable_axes(oracle)
    if max(_elements(case), oracle.call.elements) < _WORTH_IT_FROM:
        return None
    candidates = map(_Candidate, dimensions_of(oracle, backend))
    with_sums, affordable = None, inf  # a sum of rows has a looser bound
    for candidate in sorted(filter(_Candidate.may_repeat, candidates), key=attrgetter("cost")):
        if candidate.cost > affordable:
            break
        found = candidate.repetition()
        if found and all(found.outputs):
            return found
        if found and not with_sums:
            with_sums, affordable = found, max(_AFFORDABLE_ELEMENTS, 2 * candidate.cost)
    return with_sums


def _along_separable_axes(oracle: Oracle) -> Repetition | None:
    """The longest run of them in which each input is either whole or broadcast."""
    call, case, shape = oracle.call, oracle.case, oracle.call.outputs[0].shape or ()
    sizes = [
        dict(zip(x.axes or (), spec.shape, strict=False))
        for x, spec in zip(call.arrays, case.arrays, strict=True)
    ]

    def holders(axis: int) -> list[bool]:
        return [axis in call.separable.axes and own.get(axis, 1) > 1 for own in sizes]

    runs = [list(axes) for held, axes in groupby(range(len(shape)), holders) if any(held)]
    if not runs:
        return None
    axes = max(runs, key=lambda run: prod(shape[axis] for axis in run))
    rows = prod(shape[axis] for axis in axes)
    holds = holders(axes[0])
    largest = max(prod(x.shape) for x, held in zip(case.arrays, holds, strict=True) if held)
    distinct = _distinct_rows(largest // rows, call.elements // rows)
    if rows < 2 * distinct:
        return None
    starts = [list(own).index(axes[0]) if held else None for own, held in zip(sizes, holds, strict=True)]
    spans = [None if start is None else range(start, start + len(axes)) for start in starts]
    specs = [
        ArraySpec(x.dtype, with_rows(x.shape, span, distinct, of=rows))
        for x, span in zip(case.arrays, spans, strict=True)
    ]
    span = range(axes[0], axes[-1] + 1)
    with suppress(*REFUSALS):
        sample = Oracle(oracle.op, replace(case, operands=with_data(case, specs), out="dense"))
        has_its_shape = sample.call.outputs[0].shape == with_rows(shape, span, distinct, of=rows)
        if has_its_shape and sample.call.separable == call.separable:
            count = len(call.outputs)
            return Repetition(rows, distinct, sample, spans, [span] * count, [shape] * count)
    return None


def _distinct_rows(input_width: int, result_width: int) -> int:
    """An even number. A row of one_hot comes of a single index, so a few rows would try only a few."""
    input_width, result_width = max(input_width, 1), max(result_width, 1)
    for_inputs = min(_LEAST_DISTINCT_INPUTS // input_width, _MOST_FOR_INPUTS // result_width)
    return max(_LEAST_DISTINCT_ROWS, _DISTINCT_SEPARABLE // result_width, for_inputs) // 2 * 2


def _elements(case: Case) -> int:
    return sum(prod(x.shape) for x in case.arrays)


class _Candidate:
    def __init__(self, dimension: Dimension) -> None:
        self._dimension, oracle, rows = dimension, dimension.oracle, dimension.rows
        self._inputs = list(zip(oracle.call.arrays, oracle.case.arrays, dimension.spans, strict=True))
        held = sum(prod(spec.shape) for _, spec, span in self._inputs if span)
        for own, x in zip(oracle.contract.outputs, oracle.call.outputs, strict=False):
            held = max(held, prod(x.shape or ())) if Dim(dimension.name) in (own.dims or ()) else held
        is_huge = max(held, oracle.call.largest_step) > _HUGE_ROW * rows
        self._least = _LEAST_DISTINCT_ROWS // (2 if is_huge else 1)
        self._distinct = max(self._least, _DISTINCT_ELEMENTS * rows // max(held, 1) // 2 * 2)
        self._repeats_indices = any(x.role == "index" and span for x, _, span in self._inputs)

    def may_repeat(self) -> bool:
        has_table = any(not span and spec.nbytes > _CACHED_ANYWAY_BYTES for _, spec, span in self._inputs)
        if self._repeats_indices and has_table:  # few distinct indices would keep it in the cache
            return False
        return self._dimension.rows >= 2 * self._distinct

    @cached_property
    def cost(self) -> float:
        """The elements of the distinct rows' inputs, and of their largest result."""
        with suppress(Exception):  # a user's reference may raise anything
            sample = self._dimension.with_rows(self._distinct)
            return _elements(sample.case) + sample.call.elements
        return inf

    def repetition(self) -> Repetition | None:
        dimension = self._dimension
        if not (outputs := dimension.outputs(self._least, self._distinct)):
            return None
        spans, shapes = outputs
        if self._repeats_indices and not all(spans):  # a scatter's collisions would change
            return None
        distinct = self._distinct if all(spans) else min(self._distinct, _MOST_SUMMED_ROWS)
        with suppress(Exception):  # a user's reference may raise anything
            return Repetition(
                dimension.rows, distinct, dimension.with_rows(distinct), dimension.spans, spans, shapes
            )
        return None
