"""What the reference gives on one set of arrays, and which of the two rules judges an impl's results."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache

import numpy as np

from labkit import dtypes
from labkit.errors import TraceError
from labkit.numerics.bounds.bounded import Bounded
from labkit.numerics.closeness import Judgement, judge_by_bound, judge_by_budget
from labkit.spec.call import CallOutput

Derive = Callable[[bool], Sequence[Bounded]]  # given whether to measure plain loops too


class Expected:
    """`wide` is each output before rounding. `is_exact` says of an output whether it is so on these data."""

    def __init__(
        self,
        outputs: Sequence[CallOutput],
        wide: Sequence[np.ndarray],
        derive: Derive | None = None,
        is_exact: Callable[[int], bool] = lambda number: True,
    ) -> None:
        self._is_exact = cache(is_exact)
        self.outputs, self.wide, self.derive = outputs, wide, derive and cache(derive)
        pairs = zip(wide, outputs, strict=True)
        self.values = [x if x.dtype == output.dtype else dtypes.cast(x, output.dtype) for x, output in pairs]

    def wanted(self, number: int, shape: Sequence[int]) -> np.ndarray:
        return np.broadcast_to(self.values[number], shape).ravel()

    def judge(self, number: int, got: np.ndarray, inputs: Sequence[np.ndarray]) -> Judgement:
        """The judgement is flat, as `inputs` are."""
        output = self.outputs[number]
        if output.auto:
            return self._by_bound(number, got)
        judged = judge_by_budget(output, got.ravel(), self.wanted(number, got.shape), inputs)
        # On the small arrays that the contract has recorded, a loop may have run once.
        if output.falls_back and judged.wrong.any() and not self._is_exact(number):
            with suppress(TraceError):
                return self._by_bound(number, got)
        return judged

    def auto_would_pass(self, number: int, got: np.ndarray) -> bool:
        """For a hint, where a number for the tolerance has failed."""
        if self.derive and not (self.outputs[number].auto or self.outputs[number].is_exact):
            with suppress(Exception):  # only "auto" asks that a reference can be followed
                judged = self._by_bound(number, got)
                return not judged.wrong.any() and judged.unjudged < got.size
        return False

    def _by_bound(self, number: int, got: np.ndarray) -> Judgement:
        """Measuring the loops only widens the bound, so that waits until something fails without it."""
        assert self.derive
        for loops in (False, True):
            bounded = self.derive(loops)[number].moved(lambda x: np.broadcast_to(x, got.shape).ravel())
            judged = judge_by_bound(
                self.outputs[number], got.ravel(), self.wanted(number, got.shape), bounded
            )
            if not judged.wrong.any():
                break
        return judged
