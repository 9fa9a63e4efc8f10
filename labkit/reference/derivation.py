"""The runs of a reference on bounded values, for one set of arrays."""

from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from functools import partial
from typing import Any

import numpy as np

from labkit.dtypes import FLOAT64
from labkit.errors import TraceError
from labkit.numerics.bounds.bounded import Arithmetic, Bounded, cannot_follow, differs_from_plain
from labkit.numerics.bounds.fast_math import as_input
from labkit.numerics.bounds.parameters import as_held, has_floats
from labkit.numerics.bounds.perturbed import tightened
from labkit.numerics.bounds.shortcuts import shortcuts
from labkit.numerics.bounds.ties import Choices, Ties
from labkit.numerics.device import ARRAYS, to_host
from labkit.reference import gpu
from labkit.spec.call import Call, Params
from labkit.spec.precision import FULL, Precision

Arguments = Callable[[gpu.Place], tuple[list[Any], Params]]


class Effort(Enum):
    USUAL = auto()
    GENEROUS = auto()  # slow, and only wider
    WIDEST = auto()  # that, without the statistical rule
    SHORTCUTS = auto()  # only what the precision adds, for a budget in ULP


class Derivation:
    """`arguments` gives the reference's anew, and `wide` is what it makes of them as plain arrays."""

    def __init__(
        self, call: Call, arguments: Arguments, wide: Sequence[np.ndarray], runner: gpu.Runner
    ) -> None:
        assert call.reference
        self._reference, self._promoted = call.reference, call.promoted
        self._arguments, self._wide, self._runner = arguments, wide, runner
        self._is_translated = call.is_translated

    def bounds(
        self, effort: Effort, precision: Precision = FULL, choices: Choices | None = None
    ) -> list[Bounded]:
        """With a kernel's `choices` among ties, the values too may differ from the reference's own."""
        return self._where_it_runs(partial(self._bounds, effort, precision, choices))

    def trusting(self) -> list[Bounded]:
        """As if no values tied. A reference may select by an index only once that is known."""
        choices = Choices(is_trusting=True)
        return self._where_it_runs(lambda place: self._run(place, choices, Arithmetic(self._promoted)))

    @np.errstate(all="ignore")
    def _where_it_runs(self, work: Callable[[gpu.Place], list[Bounded]]) -> list[Bounded]:
        return self._runner(lambda place: [x.moved(to_host) for x in work(place)])

    def _bounds(
        self, effort: Effort, precision: Precision, choices: Choices | None, place: gpu.Place
    ) -> list[Bounded]:
        run, is_generous = partial(self._run, place, choices or Choices()), effort != Effort.USUAL
        if effort == Effort.SHORTCUTS:
            return shortcuts(run, self._promoted, precision)
        worst = run(Arithmetic(self._promoted, is_generous, precision))
        if not choices:
            self._require_same_values(worst)
        results = worst if effort == Effort.WIDEST else tightened(run, worst)
        return self._with_parameters_moved(place, results) if is_generous else results

    def _run(self, place: gpu.Place, choices: Choices, arithmetic: Arithmetic) -> list[Bounded]:
        arithmetic.ties = Ties(choices)
        inputs, params = self._arguments(place)
        traced: list[Any] = [as_input(arithmetic, x) if isinstance(x, ARRAYS) else x for x in inputs]
        arithmetic.largest_input = max(map(np.size, inputs))
        if arithmetic.is_generous:
            params = {name: as_held(arithmetic, x) for name, x in params.items()}
        try:
            return [arithmetic.wrap(x) for x in self._reference(traced, params)]
        except ValueError as error:  # NumPy hides why an element could not be assigned
            raise error.__cause__ if isinstance(error.__cause__, TraceError) else error from None

    def _require_same_values(self, results: Sequence[Bounded]) -> None:
        if not any(differs_from_plain(*pair) for pair in zip(results, self._wide, strict=True)):
            return
        if self._is_translated:
            raise TraceError("labkit's own evaluation differs from PyTorch's float64 result on these values.")
        cannot_follow(
            "a write into a plain array, or a step that depends on the type of its arrays",
            "Make a new array with np.zeros_like(x, shape=...).",
        )

    def _with_parameters_moved(self, place: gpu.Place, results: list[Bounded]) -> list[Bounded]:
        """Widened by how far the plain reference moves, where a Parameter has lost its bound."""
        if not any(map(has_floats, self._arguments(place)[1].values())):
            return results
        moves = zip(self._moves(place, 1), self._moves(place, -1), strict=True)
        return [
            Bounded(x.arithmetic, x.value, x.bound + np.maximum(*both)) if x.is_float else x
            for x, both in zip(results, moves, strict=True)
        ]

    def _moves(self, place: gpu.Place, bias: int) -> Iterator[np.ndarray]:
        (inputs, params), arithmetic = self._arguments(place), Arithmetic(self._promoted)
        moved = self._reference(inputs, {name: as_held(arithmetic, x, bias) for name, x in params.items()})
        for other, plain in zip(moved, self._wide, strict=True):
            apart = np.abs(np.subtract(other, plain, dtype=FLOAT64)) if np.shape(other) == plain.shape else 0
            yield np.where(np.isfinite(apart), apart, 0)
