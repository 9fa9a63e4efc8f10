"""Along which dimension a large case can repeat a few rows.

That holds if each output's rows depend on the same rows of the inputs alone, or if the output is their sum.
A graph with no reduction shows it. Any other reference may count on a row's place or on their number, so it
is tried at the case's own sizes.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from math import prod

import numpy as np

from labkit.cases.case import ArraySpec, Case, with_data
from labkit.cases.drawing import draw_arrays
from labkit.layout import Shape
from labkit.reference.oracle import Oracle
from labkit.reference.repetition import Repetition, Span, take_rows, with_rows
from labkit.spec.constraints import structured_inputs
from labkit.spec.contract import REFUSALS
from labkit.spec.dimensions import LEADING, Dim, Dims, Sizes, names_of, shape_of, sizes_of, split
from labkit.spec.signature import dims_in_cases

_WORTH_IT_FROM = 1 << 21  # elements
_DISTINCT_ELEMENTS, _LEAST_DISTINCT_ROWS = 1 << 19, 8
_HUGE_ROW = 1 << 22  # elements, as an image may have. Half as many are then distinct
_DISTINCT_SEPARABLE = 1 << 16  # elements, where each is a test of its own
_LEAST_DISTINCT_INPUTS, _MOST_FOR_INPUTS = 128, 1 << 22  # elements of an input, and of the result
_MOST_SUMMED_ROWS = 1024  # distinct ones. With more, their two halves would add up too nearly alike
_AFFORDABLE_ELEMENTS = 1 << 25
_CACHED_ANYWAY_BYTES = 1 << 20
_PROBE_DISTINCT, _PROBE_ROWS, _PROBE_SIZE = 3, 1 << 16, 4


def find_repetition(oracle: Oracle) -> Repetition | None:
    case = oracle.case
    if case.data or oracle.call.canonical:  # equal rows may come out in different orders
        return None
    if not oracle.call.by_rows:
        return _along_separable_axes(oracle)
    if max(_elements(case), oracle.call.elements) < _WORTH_IT_FROM:
        return None
    declared, candidates = dims_in_cases([x.declared for x in oracle.call.arrays]), []
    for dims in (declared, *([_axis_by_axis(declared, case)] if oracle.contract.broadcasts else [])):
        with suppress(ValueError):  # an array is broadcast
            shapes = (("", own, x.shape) for own, x in zip(dims, case.arrays, strict=True))
            sizes = sizes_of(shapes, {} if oracle.contract.broadcasts else oracle.call.sizes)
            candidates += [_Dimension(oracle, dims, sizes, name) for name in names_of(dims)]
    with_sums = None  # whose bound is looser
    for candidate in sorted(filter(_Dimension.may_repeat, candidates), key=_Dimension.cost):
        if with_sums and candidate.cost() > _AFFORDABLE_ELEMENTS:
            break
        found = candidate.repetition()
        if found and all(found.outputs):
            return found
        with_sums = with_sums or found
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
        ArraySpec(x.dtype, with_rows(x.shape, span, distinct))
        for x, span in zip(case.arrays, spans, strict=True)
    ]
    span = range(axes[0], axes[-1] + 1)
    with suppress(*REFUSALS):
        sample = Oracle(oracle.op, replace(case, operands=with_data(case, specs), out="dense"))
        has_its_shape = sample.call.outputs[0].shape == with_rows(shape, span, distinct)
        if has_its_shape and sample.call.separable == call.separable:
            count = len(call.outputs)
            return Repetition(rows, distinct, sample, spans, [span] * count, [shape] * count)
    return None


def _distinct_rows(input_width: int, result_width: int) -> int:
    """An even number. A row of one_hot comes of a single index, so a few rows would try only a few."""
    input_width, result_width = max(input_width, 1), max(result_width, 1)
    for_inputs = min(_LEAST_DISTINCT_INPUTS // input_width, _MOST_FOR_INPUTS // result_width)
    return max(_LEAST_DISTINCT_ROWS, _DISTINCT_SEPARABLE // result_width, for_inputs) // 2 * 2


def _axis_by_axis(all_dims: Sequence[Dims], case: Case) -> list[Dims]:
    """A name for each leading axis, as any of them may be reduced, and none for one that is broadcast."""
    named = []
    for dims, array in zip(all_dims, case.arrays, strict=True):
        if dims[:1] == (Dim(LEADING),):
            count = len(array.shape) - len(dims) + 1
            dims = (*(Dim(f"_leading{count - i}") for i in range(count)), *dims[1:])
        pairs = zip(dims, array.shape, strict=False)
        named.append(tuple(Dim("1") if size == 1 else dim for dim, size in pairs))
    return named


def _elements(case: Case) -> int:
    return sum(prod(x.shape) for x in case.arrays)


class _Dimension:
    def __init__(self, oracle: Oracle, dims: Sequence[Dims], sizes: Sizes, name: str) -> None:
        self._oracle, self._dims, self._sizes, self._name = oracle, dims, sizes, name
        self._arrays, self._rank = oracle.case.arrays, len(sizes[name])
        self._rows = prod(sizes[name])
        self._spans = [self._span(own, x.shape) for own, x in zip(dims, self._arrays, strict=True)]
        held = sum(prod(x.shape) for x, span in zip(self._arrays, self._spans, strict=True) if span)
        results = zip(oracle.contract.outputs, oracle.call.outputs, strict=False)
        held = max([held, *(prod(x.shape or ()) for own, x in results if Dim(name) in (own.dims or ()))])
        is_huge = max(held, oracle.call.largest_step) > _HUGE_ROW * self._rows
        self._least = _LEAST_DISTINCT_ROWS // (2 if is_huge else 1)
        self._distinct = max(self._least, _DISTINCT_ELEMENTS * self._rows // max(held, 1) // 2 * 2)
        operands = zip(oracle.call.arrays, self._spans, strict=True)
        self._repeats_indices = any(x.role == "index" and span for x, span in operands)

    def _span(self, dims: Dims, shape: Shape) -> Span:
        if Dim(self._name) not in dims:
            return None
        start = sum(map(len, (split(dims, shape) or [])[: dims.index(Dim(self._name))]))
        return range(start, start + self._rank)

    def may_repeat(self) -> bool:
        each = zip(self._oracle.call.arrays, self._arrays, self._dims, self._spans, strict=True)
        fixed = structured_inputs(x.declared for x in self._oracle.call.arrays)
        if self._name in fixed:
            return False
        for operand, spec, dims, span in each:
            if operand.name in fixed and self._name in names_of(
                [dims, (Dim(operand.declared.domain or ""),)]
            ):
                return False
            if [dim for dim in dims if self._name in dim.names] not in ([], [Dim(self._name)]):
                return False
            if span and span.stop == len(spec.shape) and callable(operand.declared.values):
                return False  # it may have to be sorted, or to add up to 1
            if self._repeats_indices and not span and spec.nbytes > _CACHED_ANYWAY_BYTES:
                return False  # few distinct indices would keep a table in the cache
        return self._rows >= 2 * self._distinct

    def cost(self) -> int:
        return _elements(self._case({self._name: self._line(self._distinct)}))

    def repetition(self) -> Repetition | None:
        try:
            spans, shapes = self._agreed(list(self._probes()))
            distinct = self._distinct if all(spans) else min(self._distinct, _MOST_SUMMED_ROWS)
            sample = Oracle(self._oracle.op, self._case({self._name: self._line(distinct)}))
        except Exception:  # a reference that does not take the probe may raise anything
            return None
        if self._repeats_indices and not all(spans):  # a scatter's collisions would change
            return None
        return Repetition(self._rows, distinct, sample, self._spans, spans, shapes)

    def _line(self, rows: int) -> Shape:
        return *(1,) * (self._rank - 1), rows

    def _case(self, changed: Mapping[str, Shape]) -> Case:
        case, sizes = self._oracle.case, {**self._sizes, **changed}
        specs = [
            ArraySpec(x.dtype, shape_of(own, sizes)) for x, own in zip(self._arrays, self._dims, strict=True)
        ]
        return replace(case, operands=with_data(case, specs), out="dense")

    def _probes(self) -> Iterator[tuple[list[Span], list[Shape]]]:
        """Many short rows, to see if their positions matter; then a few of the real length."""
        short = {
            name: tuple(min(n, _PROBE_SIZE) for n in size) if name != LEADING else (1,) * len(size)
            for name, size in self._sizes.items()
        }
        many = self._sizes[self._name] if self._rows <= _PROBE_ROWS else self._line(_PROBE_ROWS)
        try:
            yield self._probe(short, many)
        except _NotByRows:
            raise
        except Exception:  # the reference counts on the real sizes
            yield self._probe({}, self._line(self._distinct + 2))
        yield self._probe({}, (*(1,) * (self._rank - 2), *((2, 4) if self._rank > 1 else (self._least,))))

    def _agreed(self, probes: list[tuple[list[Span], list[Shape]]]) -> tuple[list[Span], list[Shape]]:
        if probes[0][0] != probes[-1][0]:
            raise _NotByRows
        return probes[-1]

    def _probe(self, sizes: Mapping[str, Shape], leading: Shape) -> tuple[list[Span], list[Shape]]:
        """Each output's span, and its shape with the real rows."""
        case = replace(self._case({**sizes, self._name: self._line(_PROBE_DISTINCT)}), values="plain")
        oracle, rng = Oracle(self._oracle.op, case), np.random.default_rng(0)
        arrays = draw_arrays(rng, case, oracle.call.arrays)
        rows = rng.permutation(np.arange(prod(leading)) % _PROBE_DISTINCT)

        def results(picked: np.ndarray) -> list[np.ndarray]:
            return oracle.unrounded(take_rows(arrays, self._spans, picked))

        # Each row alone, so that one whose result depends on the others shows.
        alone = [results(np.full(self._line(1), row)) for row in range(_PROBE_DISTINCT)]
        spans: list[Span] = []
        shapes: list[Shape] = []
        for together, *singles in zip(results(rows.reshape(leading)), *alone, strict=True):
            if singles[0].shape == together.shape:
                span, shape = None, together.shape
                predicted = sum(int(times) * x for times, x in zip(np.bincount(rows), singles, strict=True))
            else:
                last = max(i for i, size in enumerate(together.shape) if size != singles[0].shape[i])
                span = range(last + 1 - self._rank, last + 1)
                shape = (
                    *together.shape[: span.start],
                    *self._sizes[self._name],
                    *together.shape[span.stop :],
                )
                (predicted,) = take_rows([np.concatenate(singles, last)], [span], rows.reshape(leading))
            if not _agree(np.asarray(predicted), together):
                raise _NotByRows
            spans.append(span)
            shapes.append(shape)
        return spans, shapes


def _agree(predicted: np.ndarray, found: np.ndarray) -> bool:
    return predicted.shape == found.shape and np.allclose(predicted, found, 1e-9, 1e-12 * np.abs(found).max())


class _NotByRows(Exception):
    """The probe has run, and its results do not follow from the distinct rows'."""
