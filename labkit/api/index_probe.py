"""How a reference uses its indices, found by calling it on a few of them.

The other arrays keep their real sizes, so nothing is extrapolated. They are views that take no memory.
"""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from labkit import dtypes
from labkit.layout import Layout
from labkit.spec.dimensions import Domain, split
from labkit.spec.signature import Operand

_FEW = 8  # the domain of an index that nothing bounds
Results = Sequence[Any] | None  # None: the reference raised


class IndexProbe:
    """`inputs` has a Layout or a number for each operand, and `reference` takes a list of them.

    `fixed` has the values of the inputs whose elements depend on one another, by position.
    """

    def __init__(
        self,
        reference: Callable[[list[Any]], Sequence[Any]],
        operands: Sequence[Operand],
        inputs: Sequence[Any],
        fixed: Mapping[int, np.ndarray],
    ) -> None:
        self._reference, self._inputs, self._fixed = reference, inputs, fixed
        self._layouts = {i: x for i, x in enumerate(inputs) if isinstance(x, Layout)}
        self._dims = {i: _dims_of(operands[i], x) for i, x in self._layouts.items()}
        self.sizes = {
            dim: size
            for i, x in self._layouts.items()
            for dim, size in zip(self._dims[i], x.shape, strict=True)
        }
        self._indices = [i for i in self._layouts if operands[i].role == "index"]
        free = [i for i in self._indices if i not in fixed]
        self._cut = {dim for i in free for dim in self._dims[i] if not dim.isdecimal() and not fixed}
        # Not 0 if it can be helped: that often stands for padding, whose result depends on nothing.
        self._usual = 1
        if self._results({}) is None:
            self._usual = 0
        if any(self._results({i: self._filled(i, 2)}) is None for i in free):
            self._cut = set()  # an index runs along one of those dimensions, or the reference counts on it
        self._picked = {i: self._picked_dims(i) for i in self._layouts if i not in (*self._indices, *fixed)}

    def domain(self, index: int, counts: Sequence[int]) -> Domain:
        """Up to where the reference raises. If it never does, as far as the index makes a difference."""

        def at(value: int) -> Results:
            return self._results({index: self._filled(index, value)})

        far = max(1 << 12, *counts, *(x.size for x in self._layouts.values())) + 1
        if (at_far := at(far)) is None:
            likely = (size for size in self.sizes.values() if at(size - 1) is not None and at(size) is None)
            size = next(likely, None) or bisect_left(range(far), True, key=lambda value: at(value) is None)
            # A reference that raises at 0 with no array empty has a bug, which the real call will show.
            return Domain(size if size or 0 in self.sizes.values() else _FEW, strict=True)
        strict = at(-1) is None
        if any(self._picked.values()):  # it clips or wraps
            return Domain(
                max(prod(map(self.sizes.__getitem__, dims)) for dims in self._picked.values()), strict
            )
        size = bisect_left(range(far), True, key=lambda value: are_equal(at(value), at_far))
        return Domain(size if 0 < size < far else _FEW, strict)

    def shares_read(self) -> dict[int, float]:
        """By position, of each array that is only gathered from."""
        shares = {}
        for i, picked in self._picked.items():
            if picked:
                whole = set(self._dims[i]) - set(picked)
                picks = max(
                    prod(self.sizes[dim] for dim in self._dims[j] if dim not in whole) for j in self._indices
                )
                shares[i] = min(1, picks / prod(self.sizes[dim] for dim in picked))
        return shares

    def _picked_dims(self, position: int) -> list[str]:
        """Those along which, with every index near 0, the results ignore all but the ends."""
        shape, picked = self._shape(position), []
        for axis, dim in enumerate(self._dims[position]):
            if shape[axis] > 3:
                lines = np.ones((3, shape[axis]), int)
                lines[1:, 3 : max(shape[axis] - 1, 4)] = [[0], [100]]
                before, *after = (
                    self._results(
                        {position: self._filled(position, line.reshape(-1, *[1] * (len(shape) - axis - 1)))}
                    )
                    for line in lines
                )
                picked += [dim] if all(are_equal(before, each) for each in after) else []
        return picked

    def _shape(self, position: int) -> list[int]:
        return [
            min(self.sizes[dim], 2) if dim in self._cut else self.sizes[dim] for dim in self._dims[position]
        ]

    def _filled(self, position: int, values: Any) -> np.ndarray:
        dtype = dtypes.INT64 if position in self._indices else self._layouts[position].dtype
        return np.broadcast_to(dtypes.widen(np.asarray(values).astype(dtype)), self._shape(position))

    def _results(self, given: Mapping[int, np.ndarray]) -> Results:
        """With these arrays, and all else at its usual value."""
        usual = {i: self._filled(i, self._usual if i in self._indices else 1) for i in self._layouts}
        arrays = {**usual, **self._fixed, **given}
        try:
            with np.errstate(all="ignore"):
                return self._reference([arrays.get(i, x) for i, x in enumerate(self._inputs)])
        except Exception:
            return None


def are_equal(first: Results, second: Results) -> bool:
    if first is None or second is None:
        return False
    return all(np.array_equal(x, y, equal_nan=True) for x, y in zip(first, second, strict=True))


def _dims_of(operand: Operand, layout: Layout) -> tuple[str, ...]:
    """Dimensions with no name are told apart by their sizes."""
    if operand.dims is None or (parts := split(operand.dims, layout.shape)) is None:
        return tuple(f"size {size}" for size in layout.shape)
    pairs = zip(operand.dims, parts, strict=True)
    return tuple(f"{dim}{axis or ''}" for dim, part in pairs for axis in range(len(part)))
