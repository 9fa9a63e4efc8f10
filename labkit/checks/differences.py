"""A reference's slope by central differences, and whether a derivative's value is that slope."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import comb, sqrt
from typing import NamedTuple

import numpy as np

from labkit.api.own_derivatives import Forward, Sample

_TOLERANCE = 1e-4  # of the slope
_FLOOR = 1e-5  # of the usual slope, for where terms cancel or the reference saturates
_RESIDUE = 1e-11  # a cotangent below this may be what is left of terms that cancel
_MODERATE = 16
_UNDERFLOW = 1e-300
_DRAWN_POINTS = 6  # of a sample whose elements must move one at a time

# A reference's relative error: at least a few roundings to float64, and at most one to bfloat16.
_LEAST_NOISE, _MOST_NOISE = 2.0**-50, 2.0**-8
_FLOAT32_NOISE = 2.0**-20
_SURVEYED = 24  # samples from which noise and the usual slope are estimated
_ORDER = 8  # of the difference that leaves only noise

# Steps are shares of |x|, within these limits. Their ratios are odd, so that roundings do not line up.
_SCALES = (2.0**-10, 2.0**10)
_LEAST_STEP, _COARSE_STEP = 2.0**-20, 0.07
_FINER = (0.37, 0.031)


class Disagreement(NamedTuple):
    sample: Sample
    place: tuple[int, ...]
    value: float
    slope: float


@dataclass
class Tally:
    """Counts of points. Those at a kink, a jump or a pole are in none."""

    agreeing: int = 0
    doubtful: int = 0  # off by more than the reference's noise explains, but too little to be sure
    disagreement: Disagreement | None = None


@np.errstate(all="ignore")
def compare(samples: Sequence[Sample], rng: np.random.Generator) -> Tally:
    """For the samples of one input of one op. It stops at the first that disagrees."""
    found = Tally()
    samples = [each for each in samples if each.gradient.size and any(x.size for x in each.cotangents)]
    curves = [_Curve(each, each.references[0]) for each in samples]
    noise = _noise(curves)
    if noise > _FLOAT32_NOISE:  # a chain's steps can be taken without their roundings
        curves = [_Curve(each, each.references[-1]) for each in samples]
        noise = _noise(curves)
    if not any(each.gradient.any() for each in samples) and any(map(_is_quantised, curves)):
        noise = _LEAST_NOISE  # its steps are meant, and between them the slope is zero
    floor = max(_FLOOR, 2 * sqrt(noise)) * _usual_slope(curves)
    for curve in curves:
        _compare_points(curve, curve.points(rng), noise, floor, found)
        if found.disagreement:
            break
    return found


class _Curve:
    """The sum of a sample's results times their cotangents, as a function of each element of its input."""

    def __init__(self, sample: Sample, reference: Forward) -> None:
        self.sample, self._reference = sample, reference
        self.x = np.ravel(sample.inputs[sample.position])
        self.dy = self._joined(sample.cotangents)
        self.y = self.results(self.x)
        # An infinity from a mask must not hide the rest of its row, as one from an overflow does.
        is_moderate = not any((np.isfinite(x) & (np.abs(x) > _MODERATE)).any() for x in sample.floats)
        self._is_masked = np.isinf(self.y) & (is_moderate and not sample.pointwise)

    def _joined(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        """A column for each element if the op is pointwise, else one for all."""
        flat = np.concatenate([np.ravel(x) for x in arrays])
        return flat.reshape(-1, self.x.size if self.sample.pointwise else 1)

    def results(self, x: np.ndarray) -> np.ndarray:
        inputs = list(self.sample.inputs)
        inputs[self.sample.position] = x.reshape(self.sample.gradient.shape)
        with suppress(Exception):  # as math.log does outside its domain
            return self._joined(self._reference(inputs))
        return np.full(self.dy.shape, np.nan)

    def points(self, rng: np.random.Generator) -> np.ndarray:
        if self.sample.pointwise:
            return np.arange(self.x.size)
        extremes = [self.x.argmin(), self.x.argmax(), np.abs(self.sample.gradient).argmax()]
        return np.unique([0, self.x.size - 1, *extremes, *rng.integers(self.x.size, size=_DRAWN_POINTS)])

    def size(self, terms: np.ndarray, points: np.ndarray) -> np.ndarray:
        """The norm of those that each point may reach."""
        norms = np.hypot.reduce(np.where(self._is_masked, 0, terms), 0, initial=0)
        return np.broadcast_to(norms, self.x.size)[points]

    def secants(self, points: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """The one-sided slopes: a row for the right, and one for the left."""
        start = self.x[points]
        ends = (start + steps, start - steps)
        return np.array([self._rises(points, end) / (end - start) for end in ends])

    def _rises(self, points: np.ndarray, ends: np.ndarray) -> np.ndarray:
        if self.sample.pointwise:
            return self._rise(points, ends)[points]
        return np.array([self._rise(point, end)[0] for point, end in zip(points, ends, strict=True)])

    def _rise(self, points: np.ndarray, ends: np.ndarray) -> np.ndarray:
        x = self.x.copy()
        x[points] = ends
        y = self.results(x)
        return np.where(self._is_masked & (y == self.y), 0, self.dy * (y - self.y)).sum(0)


def _noise(curves: Sequence[_Curve]) -> float:
    """The reference's relative error, which is large if it rounds. A rare jump, as in floor, is none."""
    shares = []
    for curve in curves[:: max(1, len(curves) // _SURVEYED)]:
        # To one side of x and in no pattern, so that neither a kink at x nor a symmetry takes part.
        spread = np.random.default_rng(0).uniform(0.5, 1, curve.x.size)
        step = 2.0**-11 * np.clip(curve.x, -2, 2) * spread
        results = [curve.results(curve.x + i * step) for i in range(1, _ORDER + 2)]
        error = np.abs(np.diff(results, _ORDER, axis=0)[0]) / sqrt(comb(2 * _ORDER, _ORDER))
        shares.append(error / np.max(np.abs(results), 0))
    return float(np.clip(2 * _quantile(shares, 0.9), _LEAST_NOISE, _MOST_NOISE))


def _is_quantised(curve: _Curve) -> bool:
    """Whether a result stays level, and then jumps by more than any rounding to a float."""
    before, after = (curve.results(curve.x * (1 + side * _COARSE_STEP)) for side in (-1, 1))
    return bool(((before == curve.y) & (before != 0) & (np.abs(after - before) > np.abs(before) / 5)).any())


def _usual_slope(curves: Sequence[_Curve]) -> float:
    """For a cotangent of 1, on moderate values. It is the reference's, which a wrong value cannot raise."""
    slopes = []
    for curve in curves[:: max(1, len(curves) // _SURVEYED)]:
        points = np.flatnonzero((np.abs(curve.x) > 1 / _MODERATE) & (np.abs(curve.x) < _MODERATE))
        points = points if curve.sample.pointwise else points[:2]
        if points.size:
            slope = curve.secants(points, _COARSE_STEP * curve.x[points]).mean(0)
            slopes.append(np.abs(slope) / curve.size(curve.dy, points))
    return _quantile(slopes, 0.5)


def _quantile(arrays: Sequence[np.ndarray], share: float) -> float:
    """Of the finite values. Zero if there are none."""
    values = np.concatenate([np.zeros(0), *map(np.ravel, arrays)])
    values = values[np.isfinite(values)]
    return float(np.quantile(values, share)) if values.size else 0


def _compare_points(curve: _Curve, points: np.ndarray, noise: float, floor: float, found: Tally) -> None:
    x, value = curve.x[points], np.ravel(curve.sample.gradient)[points]
    scale = np.clip(np.abs(x), *_SCALES)
    step = scale * (_LEAST_STEP if noise == _LEAST_NOISE else max(_LEAST_STEP, min(0.125, 4 * sqrt(noise))))
    secants = curve.secants(points, step)
    slope, weight = secants.mean(0), curve.size(curve.dy, points)
    error = (noise * (curve.size(curve.dy * curve.y, points) + np.abs(x * slope)) + _UNDERFLOW) / step
    tolerance = _TOLERANCE * np.abs(slope) + floor * weight
    gap = np.abs(value - slope)
    agrees = (gap <= tolerance + error) | ((value == 0) & (weight < _RESIDUE))
    is_telling = (weight > 0) & ((error <= np.abs(slope) / 4 + tolerance) | (secants == 0).all(0))
    found.agreeing += int((agrees & is_telling & np.isfinite(slope)).sum())

    # Only the rest are worth more steps. A right derivative may give NaN where its own steps overflow.
    rest = ~agrees & np.isfinite(slope + error) & (np.isfinite(value) | curve.sample.is_in_range)
    if not rest.any():
        return
    points, value, slope, gap = points[rest], value[rest], slope[rest], np.nan_to_num(gap[rest], nan=np.inf)
    tolerance, error = tolerance[rest], error[rest]
    spread = _spread(curve, points, step[rest], secants[:, rest], error)
    is_smooth = spread <= np.abs(slope) / 100 + tolerance
    # A reference that cancels is a staircase from close by, and shows its slope only from afar.
    coarse = curve.secants(points, _COARSE_STEP * scale[rest]).mean(0)
    is_off = is_smooth & np.isfinite(coarse) & ~(np.abs(coarse - value) < gap / 4)
    is_wrong = is_off & (gap > tolerance + 6 * error + 16 * spread)
    found.doubtful += int((is_smooth & is_telling[rest]).sum())
    if is_wrong.any():
        # The point nearest 1 is the easiest to follow by hand.
        i = min(np.flatnonzero(is_wrong), key=lambda i: abs(np.log(scale[rest][i])))
        index = tuple(map(int, np.unravel_index(points[i], curve.sample.gradient.shape)))
        found.disagreement = Disagreement(curve.sample, index, value[i], slope[i])


def _spread(
    curve: _Curve, points: np.ndarray, step: np.ndarray, secants: np.ndarray, error: np.ndarray
) -> np.ndarray:
    """How far finer steps, or the two sides, disagree beyond what noise explains."""
    gaps = [np.zeros(points.size)]
    for share in _FINER:
        finer = curve.secants(points, share * step)
        allowed = error * (1 + 1 / share)
        # Curvature parts the two sides in proportion to the step. A kink parts them at any step.
        kink = (finer[0] - finer[1]) - share * (secants[0] - secants[1])
        gaps += [np.abs(finer.mean(0) - secants.mean(0)) - allowed, np.abs(kink) - 4 * allowed]
    return np.max(gaps, 0)
