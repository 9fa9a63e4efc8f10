"""What the reference gives on one set of arrays, and which rule judges an impl's results."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from labkit import dtypes
from labkit.numerics.bounds.bounded import Bounded
from labkit.numerics.closeness import Judgement, judge, judge_by_bound
from labkit.spec.contract import CallOutput

Derive = Callable[[bool], Sequence[Bounded]]  # given whether to measure plain loops too


class Expected:
    """`wide` is each output before rounding. On hard rows no fixed budget fits, so the bound passes too."""

    def __init__(
        self,
        outputs: Sequence[CallOutput],
        wide: Sequence[np.ndarray],
        derive: Derive | None = None,
        is_hard: bool = False,
    ) -> None:
        self.outputs, self.wide, self.is_hard = outputs, wide, is_hard
        self.derive = derive and cache(derive)
        pairs = zip(wide, outputs, strict=True)
        self.values = [x if x.dtype == output.dtype else dtypes.cast(x, output.dtype) for x, output in pairs]

    def wanted(self, number: int, shape: Sequence[int]) -> np.ndarray:
        return np.broadcast_to(self.values[number], shape).ravel()

    def judge(self, number: int, got: np.ndarray, inputs: Sequence[np.ndarray]) -> Judgement:
        """The judgement is flat, as `inputs` are."""
        output = self.outputs[number]
        if output.auto:
            return self._by_bound(number, got)
        judged = judge(output, got.ravel(), self.wanted(number, got.shape), inputs)
        if not judged.wrong.any() or not self.derive:
            return judged
        gives_way = self.is_hard and (output.ulp or output.atol)
        try:
            bounded = self._by_bound(number, got)
        except Exception:  # only "auto" asks a reference to be traceable
            return _only_gross(judged, got.ravel(), self.wanted(number, got.shape)) if gives_way else judged
        if gives_way:
            excused = int((judged.wrong & ~bounded.wrong).sum())
            distance = np.where(judged.wrong, bounded.distance, judged.distance)
            return judged._replace(wrong=judged.wrong & bounded.wrong, distance=distance, excused=excused)
        return judged._replace(auto_passes=not bounded.wrong.any() and bounded.unjudged < got.size)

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


@np.errstate(all="ignore")
def _only_gross(judged: Judgement, got: np.ndarray, wanted: np.ndarray) -> Judgement:
    """With no bound, only an error of the results' own size is surely a fault. Any other is no pass."""
    got, wanted = got.astype(complex), wanted.astype(complex)
    scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
    wrong = judged.wrong & ~(np.abs(got - wanted) <= scale / 10)
    reason = "they exceed the budget on hard rows, and no bound can be derived from this reference"
    return judged._replace(wrong=wrong, left_out=reason)
