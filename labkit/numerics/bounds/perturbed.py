"""The statistical rule, for references so deep that the worst case says nothing.

A worst case grows at each matrix product and at each step of a recurrence, as if all errors had one sign. In
a perturbed run each step is moved by as much as the worst case allows that step alone. A few such runs show
how far errors really carry, and a last run holds the bound of each sum and addition to that.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from labkit.dtypes import FLOAT32, FLOAT64, INT64, DType
from labkit.numerics.bounds.bounded import Arithmetic, Bounded, Noise
from labkit.numerics.device import BaseDeviceArray
from labkit.numerics.evidence import VISIBLE

Run = Callable[[Arithmetic], list[Bounded]]

_LOW_HALF = 0xFFFFFFFF
_RUNS, _GENEROUS_RUNS = 4, 12
_SHALLOW_SUMS = 16  # with no matrix product, so few cannot compound. A norm's backward pass has fewer
_COARSE_SHARE = 0.25  # of an output, from which the worst case is too weak
_BESIDE_ROUNDING = 0.8  # of a bound. With the rounding's own error, the RMS is then about the whole bound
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
class _Perturbed(Arithmetic):
    salt: int = 0
    spreads: list[_Spread] = field(default_factory=list)  # shared by the runs

    def after_step(self, x: Bounded) -> Bounded:
        return self._moved(x, x.value)

    def after_loss(self, x: Bounded, loss: Any, typical: Callable[[Noise], np.ndarray]) -> Bounded:
        value = np.where((loss > 0) & np.isfinite(x.value + loss), typical(self._noise), x.value)
        return Bounded(self, value, np.where(np.isinf(loss), np.inf, x.bound), True)

    def after_rounding(self, x: Bounded, dtype: DType) -> Bounded:
        """It really rounds too, as values that are nearly equal all round one way."""
        rounded = x.value.astype(dtype).astype(FLOAT64)
        return self._moved(x, np.where(np.isfinite(rounded), rounded, x.value), _BESIDE_ROUNDING)

    def after_sum(self, total: Bounded, terms: Sequence[Bounded] = ()) -> Bounded:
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
        bits = np.atleast_1d(value).astype(self.dtype).view(f"i{self.dtype.itemsize}").astype(INT64)
        if self.dtype == FLOAT32:
            bits &= _LOW_HALF
        bits += 0x1234567 * (self.salt + 1)
        bits *= 0x9E3779B97F4A7C15 - 2**64  # signed, as a device has no arithmetic on uint64
        bits ^= (bits >> 32) & _LOW_HALF
        bits *= 0xD6E8FEB86659FD93 - 2**64
        uniform = bits * 2.0**-63
        return (uniform + np.copysign(0.5, uniform)).reshape(value.shape)


@dataclass
class _Tightened(Arithmetic):
    spreads: list[_Spread] = field(default_factory=list)
    is_statistical = True

    def after_jump(self, bound: np.ndarray) -> np.ndarray:
        """A few runs may all miss a jump that a kernel takes, so what follows from one is not judged."""
        return np.where(bound > 0, np.inf, 0)

    def after_sum(self, total: Bounded, terms: Sequence[Bounded] = ()) -> Bounded:
        spread = self.spreads[self.sums] if self.sums < len(self.spreads) else None
        if spread and spread.first.shape == total.shape:  # else a perturbation has changed a selection
            # Equal terms cancel in every run, but not in a kernel's FMA.
            least = sum(self.loss(x.value * 1.0) for x in terms)
            tight = np.fmin(total.bound, np.maximum(spread.allowance(total.value), least))
            bound = np.where(np.isfinite(total.value + total.bound), tight, total.bound)
            total = Bounded(self, total.value, bound, True)
        return super().after_sum(total)


def tightened(run: Run, worst: list[Bounded]) -> list[Bounded]:
    """`worst` is what `run` gives in the worst case. It stands wherever it is good enough."""
    arithmetic = worst[0].arithmetic
    if not arithmetic.has_product and arithmetic.sums <= _SHALLOW_SUMS:
        return worst
    if arithmetic.cut_off >= VISIBLE:  # no rule makes a proof of that
        return worst
    weak = {number: coarse for number, x in enumerate(worst) if (coarse := _coarse(x)) is not None}
    if not weak:
        return worst
    spreads: list[_Spread] = []
    settings = arithmetic.operands, arithmetic.is_generous, arithmetic.precision
    try:
        for salt in range(_GENEROUS_RUNS if arithmetic.is_generous else _RUNS):
            moved = run(_Perturbed(*settings, salt=salt, spreads=spreads))
            if salt == 0 and not any(_would_gain(worst[i], moved[i], coarse) for i, coarse in weak.items()):
                return worst
        return list(map(_no_wider, run(_Tightened(*settings, spreads=spreads)), worst))
    except Exception as error:
        if isinstance(error, MemoryError) or any(isinstance(x.value, BaseDeviceArray) for x in worst):
            raise  # the host then decides
        return worst  # a perturbation has changed a shape or a choice, and the reference counts on it
    finally:
        spreads.clear()


def _coarse(x: Bounded) -> np.ndarray | None:
    """Where the bound is not fine, if that is so for many results. An exact zero is neither."""
    fine = _FINE.get(x.arithmetic.operands, _FINE_IN_16_BITS)
    counted = np.isfinite(x.value) & ((x.value != 0) | (x.bound > 0))
    coarse = counted & ((x.bound > fine * np.abs(x.value)) | x.may_swap)
    return coarse if coarse.sum() > _COARSE_SHARE * counted.sum() else None


def _would_gain(worst: Bounded, moved: Bounded, coarse: np.ndarray) -> bool:
    """Not where one step loses it all, as in a sum that cancels."""
    if not worst.is_float or moved.shape != worst.shape:
        return True
    reach = 2 * _DEVIATIONS * np.abs(moved.value - worst.value) + moved.bound
    return bool(2 * (coarse & (reach < worst.bound)).sum() > coarse.sum())


def _no_wider(x: Bounded, worst: Bounded) -> Bounded:
    """Past a jump, the worst case is the tighter."""
    if x.shape != worst.shape or not x.is_float:
        return x
    is_tighter = np.where(x.value == worst.value, worst.bound < x.bound, np.isinf(x.bound))
    value = np.where(is_tighter & np.isfinite(worst.bound), worst.value, x.value)
    return Bounded(x.arithmetic, value, np.where(is_tighter, worst.bound, x.bound))
