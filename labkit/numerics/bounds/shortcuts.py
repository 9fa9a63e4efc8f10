"""What a `Precision` alone may lose, which widens a budget in ULP."""

from dataclasses import dataclass

import numpy as np

from labkit.dtypes import DType
from labkit.numerics.bounds.bounded import Arithmetic, Bounded
from labkit.numerics.bounds.fast_math import flushing
from labkit.numerics.bounds.perturbed import Run
from labkit.spec.precision import Precision


@dataclass
class _Flawless(Arithmetic):
    """Its ordinary steps lose nothing, as the budget is for those."""

    def compute_for(self, stored: DType) -> None:
        super().compute_for(stored)
        self.eps, self.tiny = 2.0**-100, self.tiny / 4  # it overflows where the dtype does

    def loss(self, value: np.ndarray) -> np.ndarray:
        return flushing(self, value)


def shortcuts(run: Run, operands: DType, precision: Precision) -> list[Bounded]:
    """In the worst case, and beyond the roundings that the reference allows in any precision."""
    results = []
    for x, full in zip(run(_Flawless(operands, precision=precision)), run(_Flawless(operands)), strict=True):
        more = np.fmax(x.bound - full.bound, flushing(x.arithmetic, x.value) if x.is_float else 0)
        results.append(Bounded(x.arithmetic, x.value, more))
    return results
