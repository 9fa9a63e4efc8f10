"""What the reference gives on one set of arrays, and which of the two rules judges an impl's results."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, cached_property, lru_cache, partial

import numpy as np

from labkit import dtypes
from labkit.errors import TraceError
from labkit.numerics.bounds.bounded import Arithmetic, Bounded
from labkit.numerics.closeness import Judgement, judge_by_bound, judge_by_budget, widened
from labkit.numerics.evidence import Proof, proof_of
from labkit.reference.derivation import Derivation, Effort
from labkit.spec.call import CallOutput
from labkit.spec.precision import FULL, Precision

Derive = Callable[[Effort, Precision], Sequence[Bounded]]
_kept = lru_cache(maxsize=8)  # the search for a grade tries many precisions, each once


class Expected:
    """`wide` is each output before rounding. `is_exact` says of an output whether it is so on these data."""

    def __init__(
        self,
        outputs: Sequence[CallOutput],
        wide: Sequence[np.ndarray],
        derive: Derive | None = None,
        is_exact: Callable[[int], bool] = lambda number: True,
        derivation: Derivation | None = None,  # behind `derive`, or alone for an elementwise budget
    ) -> None:
        self.is_exact, self._derivation = cache(is_exact), derivation
        self.outputs, self.wide, self.derive = outputs, wide, derive and _kept(derive)
        pairs = zip(wide, outputs, strict=True)
        self.values = [x if x.dtype == output.dtype else dtypes.cast(x, output.dtype) for x, output in pairs]

    def wanted(self, number: int, shape: Sequence[int]) -> np.ndarray:
        return np.broadcast_to(self.values[number], shape).ravel()

    def require_bounds(self) -> None:
        """Raises TraceError if the reference cannot be followed, whatever a kernel chooses."""
        assert self.derive
        try:
            self.derive(Effort.USUAL, FULL)
        except TraceError:
            if not self._indices:
                raise

    @cached_property
    def arithmetic(self) -> Arithmetic:
        """With what the reference's steps have met, such as products, if they can be followed."""
        if self.derive:
            with suppress(Exception):  # only "auto" asks that a reference can be followed
                return self.derive(Effort.USUAL, FULL)[0].arithmetic
        return Arithmetic(dtypes.FLOAT32)

    def following(self, results: Sequence[np.ndarray], precision: Precision) -> "Expected":
        """With ties broken as in these results, wherever that is right."""

        def differs(expected: Expected, number: int) -> bool:
            return not np.array_equal(results[number], expected.values[number])

        integers = [number for number, x in enumerate(self.outputs) if x.dtype.kind in "iu"]
        if not self._derivation or not any(self.outputs[i].auto or differs(self, i) for i in integers):
            return self
        indices = {i: x for i, x in self._indices.items() if x.shape == results[i].shape}
        if not indices or (self._is_settled(precision) and not any(differs(self, i) for i in indices)):
            return self
        ties = next(iter(indices.values())).arithmetic.ties
        choices = ties.choices_in([(x.all_labels(), x.value, results[i]) for i, x in indices.items()])
        derive = _kept(partial(self._derivation.bounds, choices=choices))
        usual = derive(Effort.USUAL, precision)
        followed = Expected(self.outputs, [x.value for x in usual], derive, self.is_exact)

        def settled(effort: Effort, precision: Precision) -> Sequence[Bounded]:
            return derive(effort if effort == Effort.SHORTCUTS else Effort.GENEROUS, precision)

        if any(differs(followed, i) for i in indices):
            with suppress(Exception):  # as in _by_bound
                generous = derive(Effort.GENEROUS, precision)
                return Expected(self.outputs, [x.value for x in generous], settled, self.is_exact)
        return followed

    def _is_settled(self, precision: Precision) -> bool:
        """Whether no result waits for a kernel's choices."""
        assert self.derive
        with suppress(TraceError):
            return not any(np.isinf(x.bound).any() for x in self.derive(Effort.USUAL, precision))
        return False

    @cached_property
    def _indices(self) -> dict[int, Bounded]:
        """The outputs that an argsort or an argmax has given, by their numbers."""
        if not (self.derive and self._derivation):
            return {}
        for run in (partial(self.derive, Effort.USUAL, FULL), self._derivation.trusting):
            with suppress(Exception):  # only "auto" asks that a reference can be followed
                labelled = {i: x for i, x in enumerate(run()) if x.labels is not None}
                return {i: x for i, x in labelled.items() if self.outputs[i].dtype.kind in "iu"}
        return {}

    def judge(
        self, number: int, got: np.ndarray, inputs: Sequence[np.ndarray], precision: Precision = FULL
    ) -> Judgement:
        """The judgement is flat, as `inputs` are."""
        output = self.outputs[number]
        if output.auto:
            return self._by_bound(number, got, precision)
        judged = judge_by_budget(output, got.ravel(), self.wanted(number, got.shape), inputs)
        # On the small arrays that the contract has recorded, a loop may have run once.
        if output.falls_back and judged.wrong.any():
            with suppress(TraceError):
                if not self.is_exact(number):
                    return self._by_bound(number, got, precision)
        judged = judged._replace(proof=self._proof_by_budget(number))
        return judged if precision == FULL else self._widened(number, got, judged, precision)

    def _widened(self, number: int, got: np.ndarray, judged: Judgement, precision: Precision) -> Judgement:
        """The budget and what the precision adds. If that is unknown, a failure stands and says so."""
        derive = self.derive or (self._derivation.bounds if self._derivation else None)
        if derive:
            with suppress(Exception):  # only "auto" asks that a reference can be followed
                more = _spread(derive(Effort.SHORTCUTS, precision)[number], got)
                return widened(
                    judged, self.outputs[number], got.ravel(), self.wanted(number, got.shape), more
                )
        return judged._replace(is_unwidened=True)

    def auto_would_pass(self, number: int, got: np.ndarray, precision: Precision) -> bool:
        """For a hint, where a number for the tolerance has failed."""
        if self.derive and not (self.outputs[number].auto or self.outputs[number].is_exact):
            with suppress(Exception):  # only "auto" asks that a reference can be followed
                judged = self._by_bound(number, got, precision)
                return not judged.wrong.any() and judged.unjudged < got.size
        return False

    def _proof_by_budget(self, number: int) -> Proof:
        output = self.outputs[number]
        relative = output.ulp and output.ulp * float(dtypes.finfo(dtypes.real_part(output.dtype)).eps)
        unrounded = self.wide[number] if output.ulp else self.values[number]
        return proof_of(self.values[number], unrounded, output.atol, relative)

    def _by_bound(self, number: int, got: np.ndarray, precision: Precision) -> Judgement:
        """The generous bound is slow and only wider, so it waits until something fails without it."""
        assert self.derive
        derive, output, wanted = self.derive, self.outputs[number], self.wanted(number, got.shape)

        def judge(effort: Effort) -> Judgement:
            bounded = _spread(derive(effort, precision)[number], got)
            return judge_by_bound(output, got.ravel(), wanted, bounded)

        if (judged := judge(Effort.USUAL)).wrong.any():
            with suppress(Exception):  # the failure stands if the reference refuses a parameter in float32
                if not (judged.is_statistical and judge(Effort.WIDEST).wrong.any()):
                    return judge(Effort.GENEROUS)
        return judged


def _spread(x: Bounded, got: np.ndarray) -> Bounded:
    """Flat, with an element for each result."""
    return x.moved(lambda values: np.broadcast_to(values, got.shape).ravel())
