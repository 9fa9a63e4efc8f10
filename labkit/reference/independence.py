"""Along which dimensions a reference treats its rows one by one.

Each output's rows then depend on the same rows of the inputs alone, or the output is their sum. A reference
may count on a row's place or on their number, so it is tried at the case's own sizes.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from math import inf, nan, prod

import numpy as np

from labkit import dtypes
from labkit.backends.base import Backend
from labkit.cases.case import ArraySpec, Case, with_data
from labkit.cases.drawing import draw_arrays
from labkit.layout import Shape, ceil_div
from labkit.reference.oracle import MOST_AT_ONCE, Oracle
from labkit.reference.repetition import Span, block_of, take_rows
from labkit.spec.constraints import structured_inputs
from labkit.spec.dimensions import ANY_SIZE, LEADING, Dim, Dims, Sizes, names_of, shape_of, sizes_of, split
from labkit.spec.signature import PROMOTED, dims_in_cases

Outputs = tuple[list[Span], list[Shape]]  # each one's span, and its shape with the real rows

_PROBE_DISTINCT, _PROBE_ROWS = 3, 1 << 16
_FIRST_PROBE_WORK, _PROBE_WORK = 1 << 25, 1 << 19  # elements
_SHORT_SIZES = 4, 16, 128  # the longer ones where they are cheap, as a mask may spare the first columns
_EXTREMES = (inf, 100), (-inf, -100), (nan, 0)  # of floats, and of integers, which may be lengths
_LARGEST_SCALE = 1e6  # a result beyond it is a mask's, and says nothing of the others' rounding


def dimensions_of(oracle: Oracle, backend: Backend | None) -> list["Dimension"]:
    """Those along which the inputs can be cut. `backend` is where a large probe runs."""
    case, found = oracle.case, []
    declared = dims_in_cases([x.declared for x in oracle.call.arrays])
    for dims in (declared, *([_axis_by_axis(declared, case)] if oracle.contract.broadcasts else [])):
        with suppress(ValueError):  # an array is broadcast
            shapes = (("", own, x.shape) for own, x in zip(dims, case.arrays, strict=True))
            sizes = sizes_of(shapes, {} if oracle.contract.broadcasts else oracle.call.sizes)
            alike: list[Dimension] = []
            every = (Dimension(oracle, backend, dims, sizes, name, alike) for name in names_of(dims))
            alike += filter(Dimension.can_be_cut, every)
            found += alike
    return found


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


class Dimension:
    def __init__(
        self,
        oracle: Oracle,
        backend: Backend | None,
        dims: Sequence[Dims],
        sizes: Sizes,
        name: str,
        siblings: Sequence["Dimension"],
    ) -> None:
        # Where the reference takes only multiples of a size, that many indices make one row.
        self._step = oracle.contract.limits.get(name, ANY_SIZE).step
        self.oracle, self.name, self.rows = oracle, name, prod(sizes[name]) // self._step
        self._real = (*sizes[name][:-1], sizes[name][-1] // self._step) if sizes[name] else ()
        self._backend, self._dims, self._sizes, self._siblings = backend, dims, sizes, siblings
        self._arrays, self._rank = oracle.case.arrays, len(sizes[name])
        self.spans = [self._span(own, x.shape) for own, x in zip(dims, self._arrays, strict=True)]

    def _span(self, dims: Dims, shape: Shape) -> Span:
        if not (own := list(filter(self._counts_rows, dims))):
            return None
        start = sum(map(len, (split(dims, shape) or [])[: dims.index(own[0])]))
        return range(start, start + self._rank)

    def _counts_rows(self, dim: Dim) -> bool:
        """Whether it is this dimension, or a multiple of it such as 128*n."""
        return [x for x in dim.factors if not isinstance(x, int)] == [self.name]

    def can_be_cut(self) -> bool:
        each = zip(self.oracle.call.arrays, self._arrays, self._dims, self.spans, strict=True)
        fixed = structured_inputs(x.declared for x in self.oracle.call.arrays)
        if self.name in fixed or self.rows < 2 or self.rows * self._step != prod(self._sizes[self.name]):
            return False
        for operand, spec, dims, span in each:
            if operand.name in fixed and self.name in names_of([dims, (Dim(operand.declared.domain or ""),)]):
                return False
            if [self._counts_rows(dim) for dim in dims if self.name in dim.names] not in ([], [True]):
                return False
            if span and span.stop == len(spec.shape) and callable(operand.declared.values):
                return False  # it may have to be sorted, or to add up to 1
        return True

    def with_rows(self, rows: int) -> Oracle:
        case = self._case({self.name: self._size(rows)})
        if not self.oracle.case.data:
            case = replace(case, values=self.oracle.case.values)
        return Oracle(self.oracle.op, case)

    def outputs(self, few: int, distinct: int) -> Outputs | None:
        """None unless the rows are independent. It tries many short ones, then a `few` whole ones."""
        try:
            short = self._with_short_rows
            # A dimension whose rows seem independent too need not be long, where that would be costly.
            is_costly = self.with_rows(few).work > MOST_AT_ONCE
            free = [x for x in self._siblings if is_costly and x is not self and x._seems_free()]
            sizes = {x.name: x._size(2) for x in free}
            spans, shapes = self._probe(sizes, (*(1,) * (self._rank - 2), 2, 4) if self._rank > 1 else (few,))
            first = short or self._probe(sizes, self._grid(distinct + 2), with_extremes=True)
        except Exception:  # a reference that does not take the probe may raise anything
            return None
        for other in free:
            assert other._with_short_rows
            shapes = list(map(partial(other._with_real_rows, of=2), shapes, other._with_short_rows[0]))
        return (spans, shapes) if first[0] == spans else None

    def _seems_free(self) -> bool:
        with suppress(_NotByRows):
            return bool(self._with_short_rows and all(self._with_short_rows[0]))
        return False

    def _with_real_rows(self, shape: Shape, span: Span, of: int) -> Shape:
        if not span:
            return shape
        *outer, inner = self._real
        return *shape[: span.start], *outer, inner * block_of(shape, span, of), *shape[span.stop :]

    @cached_property
    def _with_short_rows(self) -> Outputs | None:
        """It shows whether their positions matter. None if the reference counts on the real sizes."""
        leading = self._real if self.rows <= _PROBE_ROWS else self._grid(_PROBE_ROWS)
        found = None
        for most in _SHORT_SIZES:
            short = {
                name: tuple(min(n, 1 if name == LEADING else most) for n in size)
                for name, size in self._sizes.items()
                if name not in self.oracle.contract.sizes
            }
            try:
                whole = (*leading[:-1], leading[-1] * self._step)
                work = Oracle(self.oracle.op, self._case({**short, self.name: whole})).work
                if work <= (_PROBE_WORK if found else _FIRST_PROBE_WORK):
                    found = self._probe(short, leading, with_extremes=not found)
            except _NotByRows:
                raise
            except Exception:
                continue
        return found

    def _grid(self, rows: int) -> Shape:
        """About so many rows, on all the axes that the real ones are on."""
        outer = [min(n, 2) for n in self._sizes[self.name][:-1]]
        return *outer, max(ceil_div(rows, prod(outer)), 2)

    def _line(self, rows: int) -> Shape:
        return *(1,) * (self._rank - 1), rows

    def _size(self, rows: int) -> Shape:
        return self._line(rows * self._step)

    def _case(self, changed: Mapping[str, Shape]) -> Case:
        case, sizes = self.oracle.case, {**self._sizes, **changed}
        specs = [
            ArraySpec(x.dtype, shape_of(own, sizes)) for x, own in zip(self._arrays, self._dims, strict=True)
        ]
        return replace(case, operands=with_data(case, specs), out="dense", values="plain", data=None)

    def _probe(self, sizes: Mapping[str, Shape], leading: Shape, with_extremes: bool = False) -> Outputs:
        """Each output's span, and its shape with the real rows."""
        case = self._case({**sizes, self.name: self._size(_PROBE_DISTINCT)})
        oracle, rng = Oracle(self.oracle.op, case), np.random.default_rng(0)
        arrays = draw_arrays(rng, case, oracle.call.arrays)
        rows = rng.permutation(np.arange(prod(leading)) % _PROBE_DISTINCT)

        def results(picked: np.ndarray) -> list[np.ndarray]:
            return oracle.unrounded(take_rows(arrays, self.spans, picked, _PROBE_DISTINCT), self._backend)

        # Each row alone, so that one whose result depends on the others shows.
        alone = [results(np.full(self._line(1), row)) for row in range(_PROBE_DISTINCT)]
        spans: list[Span] = []
        shapes: list[Shape] = []
        for together, *singles in zip(results(rows.reshape(leading)), *alone, strict=True):
            if singles[0].shape == together.shape:
                span = None
                predicted = sum(int(times) * x for times, x in zip(np.bincount(rows), singles, strict=True))
            else:
                last = max(i for i, size in enumerate(together.shape) if size != singles[0].shape[i])
                span = range(last + 1 - self._rank, last + 1)
                joined = np.concatenate(singles, last)
                (predicted,) = take_rows([joined], [span], rows.reshape(leading), _PROBE_DISTINCT)
            if not _agree(np.asarray(predicted), together):
                raise _NotByRows
            spans.append(span)
            shapes.append(self._with_real_rows(together.shape, span, of=rows.size))
        for found in self._beside_extremes(oracle, arrays) if with_extremes else ():
            for x, wanted, span in zip(found, alone[0], spans, strict=True):
                if span and not _agree(wanted, np.split(x, 2, span[-1])[0]):
                    raise _NotByRows
        return spans, shapes

    def _beside_extremes(self, oracle: Oracle, arrays: Sequence[np.ndarray]) -> Iterator[list[np.ndarray]]:
        """The results of the first row and an extreme one. Plain rows hide a clip by the whole's norm."""
        for extreme, whole in _EXTREMES:
            pair = take_rows(arrays, self.spans, np.arange(2).reshape(self._line(2)), _PROBE_DISTINCT)
            for x, span, operand in zip(pair, self.spans, oracle.call.arrays, strict=True):
                constraint = operand.declared.values
                if span and operand.role in PROMOTED and not callable(constraint):
                    value = extreme if dtypes.kind(x.dtype) in "fc" else whole
                    if constraint and x.dtype in dtypes.FLOATS:  # each allows this one
                        value = float(dtypes.finfo(x.dtype).max)
                    np.split(x, 2, span[-1])[1][...] = dtypes.cast(np.array(value), x.dtype)
            with suppress(Exception):  # the reference may refuse them
                yield oracle.unrounded(pair, self._backend)


def _agree(predicted: np.ndarray, found: np.ndarray) -> bool:
    if predicted.shape != found.shape:
        return False
    return np.allclose(predicted, found, 1e-9, 1e-12 * min(float(np.abs(found).max()), _LARGEST_SCALE))


class _NotByRows(Exception):
    """The probe has run, and its results do not follow from the distinct rows'."""
