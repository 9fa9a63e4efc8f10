"""The statistical rule, for references so deep that the worst case says nothing.

A worst case grows by about √n at each matrix product, as if all errors had one sign. In a disturbed run each
step is moved by as much as the worst case allows that step alone. A few such runs show how far errors really
carry, and a last run holds each sum's bound to that.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from labkit.dtypes import FLOAT32, FLOAT64, UINT64, DType
from labkit.errors import TraceError
from labkit.numerics.bounds.bounded import Arithmetic, Bounded

Run = Callable[[Arithmetic], list[Bounded]]

_RUNS, _GENEROUS_RUNS = 4, 12
_DEVIATIONS = 6  # the allowance, in RMS deviations of the runs
# A bound below this share of its result needs no other rule, as it shows a narrower type's rounding.
_FINE, _FINE_IN_16_BITS = {FLOAT64: 2.0**-24, FLOAT32: 2.0**-10}, 0.01


class _Spread:
    """Of one sum over the runs. It counts from the first, as the exact value is known only at the end."""

    def __init__(self, first: np.ndarray) -> None:
        self.first, self.count = first.copy(), 1
        self.total, self.squares = np.zeros_like(first), np.zeros_like(first)

    def add(self, value: np.ndarray) -> None:
        apart = value - self.first if value.shape == self.first.shape else np.nan
        self.total += apart
        self.squares += apart * apart
        self.count += 1

    def allowance(self, exact: np.ndarray) -> np.ndarray:
        """NaN where it is unknown. A few runs may agree by chance, so none is below its row's mean."""
        apart = exact - self.first
        variance = np.atleast_1d((self.squares - 2 * apart * self.total) / self.count + apart * apart)
        known = np.isfinite(variance)
        mean = variance.sum(-1, keepdims=True, where=known) / known.sum(-1, keepdims=True)
        return _DEVIATIONS * np.sqrt(np.maximum(variance, mean)).reshape(exact.shape)


@dataclass
class _Disturbed(Arithmetic):
    salt: int = 0
    spreads: list[_Spread] = field(default_factory=list)  # shared by the runs

    def after_step(self, x: Bounded) -> Bounded:
        return self._moved(x, x.value)

    def after_rounding(self, x: Bounded, dtype: DType) -> Bounded:
        """It really rounds too, as values that are nearly equal all round one way."""
        rounded = x.value.astype(dtype).astype(FLOAT64)
        return self._moved(x, np.where(np.isfinite(rounded), rounded, x.value), 0.8)

    def after_sum(self, total: Bounded) -> Bounded:
        value = np.where(total.bound > 0, np.nan, total.value)
        if self.sums < len(self.spreads):
            self.spreads[self.sums].add(value)
        else:
            self.spreads.append(_Spread(value))
        return super().after_sum(total)

    def _moved(self, x: Bounded, start: np.ndarray, share: float = 1) -> Bounded:
        known = np.isfinite(x.value + x.bound)
        value = np.where(known, start + share * x.bound * self._noise(x.value), x.value)
        return Bounded(self, value, np.where(known, 0, x.bound), True)

    def _noise(self, value: np.ndarray) -> np.ndarray:
        """±0.5 to ±1.5, from a hash, so that equal values err alike as they do in a kernel."""
        bits = np.atleast_1d(value).astype(self.dtype).view(f"u{self.dtype.itemsize}").astype(UINT64)
        bits += np.uint64(0x1234567 * (self.salt + 1))
        bits *= np.uint64(0x9E3779B97F4A7C15)
        bits ^= bits >> np.uint64(32)
        bits *= np.uint64(0xD6E8FEB86659FD93)
        uniform = bits.view(np.int64) * 2.0**-63
        return (uniform + np.copysign(0.5, uniform)).reshape(value.shape)


@dataclass
class _Tightened(Arithmetic):
    spreads: list[_Spread] = field(default_factory=list)
    is_statistical = True

    def after_sum(self, total: Bounded) -> Bounded:
        spread = self.spreads[self.sums] if self.sums < len(self.spreads) else None
        if spread and spread.first.shape == total.shape:  # else a disturbance has changed a selection
            tight = np.fmin(total.bound, spread.allowance(total.value))
            bound = np.where(np.isfinite(total.value + total.bound), tight, total.bound)
            total = Bounded(self, total.value, bound, True)
        return super().after_sum(total)


def tightened(run: Run, worst: list[Bounded]) -> list[Bounded]:
    """`worst` is what `run` gives in the worst case. It stands wherever it is good enough."""
    arithmetic = worst[0].arithmetic
    coarse = [_coarse(x) for x in worst]
    weak = [number for number, (some, of) in enumerate(coarse) if 2 * some.sum() > of]
    if not (weak and arithmetic.sums):
        return worst
    spreads: list[_Spread] = []
    settings = arithmetic.operands, arithmetic.is_generous
    try:
        for salt in range(_GENEROUS_RUNS if arithmetic.is_generous else _RUNS):
            moved = run(_Disturbed(*settings, salt=salt, spreads=spreads))
            if salt == 0 and not any(_would_gain(worst[i], moved[i], coarse[i][0]) for i in weak):
                return worst
        return run(_Tightened(*settings, spreads=spreads))
    except TraceError:
        return worst
    finally:
        spreads.clear()


def _coarse(x: Bounded) -> tuple[np.ndarray, int]:
    """Where the bound is not fine, and the number of results for which it could be so."""
    fine = _FINE.get(x.arithmetic.operands, _FINE_IN_16_BITS)
    counted = np.isfinite(x.value) & ((x.value != 0) | (x.bound > 0))
    return counted & ((x.bound > fine * np.abs(x.value)) | x.may_swap), int(counted.sum())


def _would_gain(worst: Bounded, moved: Bounded, coarse: np.ndarray) -> bool:
    """Not where one step loses it all, as in a sum that cancels."""
    if not worst.is_float or moved.shape != worst.shape:
        return True
    reach = 2 * _DEVIATIONS * np.abs(moved.value - worst.value) + moved.bound
    return bool(2 * (coarse & (reach < worst.bound)).sum() > coarse.sum())
