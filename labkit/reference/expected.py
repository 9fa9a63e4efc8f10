"""What the reference gives on one set of arrays, and which of the two rules judges an impl's results."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, cached_property, partial

import numpy as np

from labkit import dtypes
from labkit.errors import TraceError
from labkit.numerics.bounds.bounded import Bounded
from labkit.numerics.closeness import Judgement, judge_by_bound, judge_by_budget
from labkit.numerics.evidence import Proof, proof_of
from labkit.reference.derivation import Derivation, Effort
from labkit.spec.call import CallOutput

Derive = Callable[[Effort], Sequence[Bounded]]


class Expected:
    """`wide` is each output before rounding. `is_exact` says of an output whether it is so on these data."""

    def __init__(
        self,
        outputs: Sequence[CallOutput],
        wide: Sequence[np.ndarray],
        derive: Derive | None = None,
        is_exact: Callable[[int], bool] = lambda number: True,
        derivation: Derivation | None = None,  # behind `derive`, to follow a kernel's choices among ties
    ) -> None:
        self.is_exact, self._derivation = cache(is_exact), derivation
        self.outputs, self.wide, self.derive = outputs, wide, derive and cache(derive)
        pairs = zip(wide, outputs, strict=True)
        self.values = [x if x.dtype == output.dtype else dtypes.cast(x, output.dtype) for x, output in pairs]

    def wanted(self, number: int, shape: Sequence[int]) -> np.ndarray:
        return np.broadcast_to(self.values[number], shape).ravel()

    def require_bounds(self) -> None:
        """Raises TraceError if the reference cannot be followed, whatever a kernel chooses."""
        assert self.derive
        try:
            self.derive(Effort.USUAL)
        except TraceError:
            if not self._indices:
                raise

    def following(self, results: Sequence[np.ndarray]) -> "Expected":
        """With ties broken as in these results, wherever that is right."""

        def differs(expected: Expected, number: int) -> bool:
            return not np.array_equal(results[number], expected.values[number])

        integers = [number for number, x in enumerate(self.outputs) if x.dtype.kind in "iu"]
        if not self._derivation or not any(self.outputs[i].auto or differs(self, i) for i in integers):
            return self
        indices = {i: x for i, x in self._indices.items() if x.shape == results[i].shape}
        if not indices or (self._is_settled and not any(differs(self, i) for i in indices)):
            return self
        ties = next(iter(indices.values())).arithmetic.ties
        choices = ties.choices_in([(x.all_labels(), x.value, results[i]) for i, x in indices.items()])
        derive = cache(partial(self._derivation.bounds, choices=choices))
        followed = Expected(self.outputs, [x.value for x in derive(Effort.USUAL)], derive, self.is_exact)
        if any(differs(followed, i) for i in indices):
            with suppress(Exception):  # as in _by_bound
                generous = derive(Effort.GENEROUS)
                return Expected(self.outputs, [x.value for x in generous], lambda _: generous, self.is_exact)
        return followed

    @property
    def _is_settled(self) -> bool:
        """Whether no result waits for a kernel's choices."""
        assert self.derive
        with suppress(TraceError):
            return not any(np.isinf(x.bound).any() for x in self.derive(Effort.USUAL))
        return False

    @cached_property
    def _indices(self) -> dict[int, Bounded]:
        """The outputs that an argsort or an argmax has given, by their numbers."""
        if not (self.derive and self._derivation):
            return {}
        for run in (partial(self.derive, Effort.USUAL), self._derivation.trusting):
            with suppress(Exception):  # only "auto" asks that a reference can be followed
                labelled = {i: x for i, x in enumerate(run()) if x.labels is not None}
                return {i: x for i, x in labelled.items() if self.outputs[i].dtype.kind in "iu"}
        return {}

    def judge(self, number: int, got: np.ndarray, inputs: Sequence[np.ndarray]) -> Judgement:
        """The judgement is flat, as `inputs` are."""
        output = self.outputs[number]
        if output.auto:
            return self._by_bound(number, got)
        judged = judge_by_budget(output, got.ravel(), self.wanted(number, got.shape), inputs)
        # On the small arrays that the contract has recorded, a loop may have run once.
        if output.falls_back and judged.wrong.any() and not self.is_exact(number):
            with suppress(TraceError):
                return self._by_bound(number, got)
        return judged._replace(proof=self._proof_by_budget(number))

    def auto_would_pass(self, number: int, got: np.ndarray) -> bool:
        """For a hint, where a number for the tolerance has failed."""
        if self.derive and not (self.outputs[number].auto or self.outputs[number].is_exact):
            with suppress(Exception):  # only "auto" asks that a reference can be followed
                judged = self._by_bound(number, got)
                return not judged.wrong.any() and judged.unjudged < got.size
        return False

    def _proof_by_budget(self, number: int) -> Proof:
        output = self.outputs[number]
        relative = output.ulp and output.ulp * float(dtypes.finfo(dtypes.real_part(output.dtype)).eps)
        unrounded = self.wide[number] if output.ulp else self.values[number]
        return proof_of(self.values[number], unrounded, output.atol, relative)

    def _by_bound(self, number: int, got: np.ndarray) -> Judgement:
        """The generous bound is slow and only wider, so it waits until something fails without it."""
        assert self.derive
        derive, output, wanted = self.derive, self.outputs[number], self.wanted(number, got.shape)

        def judge(effort: Effort) -> Judgement:
            bounded = derive(effort)[number].moved(lambda x: np.broadcast_to(x, got.shape).ravel())
            return judge_by_bound(output, got.ravel(), wanted, bounded)

        if (judged := judge(Effort.USUAL)).wrong.any():
            with suppress(Exception):  # the failure stands if the reference refuses a parameter in float32
                if not (judged.is_statistical and judge(Effort.WIDEST).wrong.any()):
                    return judge(Effort.GENEROUS)
        return judged
