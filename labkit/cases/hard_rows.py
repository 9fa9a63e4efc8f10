"""Rows that break sums, norms and softmax. A case names them as "masked", "masked along d" or "... in x"."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from labkit import dtypes
from labkit.dtypes import FLOAT16, FLOAT64, DType
from labkit.layout import Shape

Generator = np.random.Generator
EXTREME_PAIRS = 10


def _by_row(shape: Shape, *choices: float) -> np.ndarray:
    """The choices in turn, one for each row."""
    return np.resize(choices, shape[0])[:, None]


def _level(rng: Generator, shape: Shape) -> np.ndarray:
    return rng.uniform(1, 2, (shape[0], 1))


def _step(dtype: DType) -> float:
    """Where the deviation is this share of the mean, E[x²] - E[x]² has no digit left."""
    return max(float(dtypes.finfo(dtype).eps), 2.0**-26 if dtype == FLOAT64 else 2.0**-12)


def _is_short(dtype: DType) -> bool:
    """Whether its range ends below 2^16."""
    return dtype == FLOAT16 or dtype in dtypes.FP8


def _zero(rng: Generator, shape: Shape, dtype: DType) -> np.ndarray:
    return rng.standard_normal(shape) * _by_row(shape, 0, 0, 1) + 0.0


def _constant(rng: Generator, shape: Shape, dtype: DType) -> np.ndarray:
    return _level(rng, shape) * _by_row(shape, 1, -3, 50) * np.ones(shape)


def _far_constant(rng: Generator, shape: Shape, dtype: DType) -> np.ndarray:
    """A small term that is added to one of these is lost, as log(sum) is in max + log(sum)."""
    levels = (-60_000, 60_000, -20_000) if _is_short(dtype) else (-1e7, 1e7, -60_000)
    return _by_row(shape, *levels) * np.ones(shape)


def _near_one(rng: Generator, shape: Shape, dtype: DType) -> np.ndarray:
    return rng.uniform(0.75, 1.25, shape)


def _nearly_constant(rng: Generator, shape: Shape, dtype: DType) -> np.ndarray:
    bumps = rng.random(shape) < 1 / 256
    bumps[np.arange(shape[0]), rng.integers(0, shape[1], shape[0])] = True
    step = _step(dtype)
    return (np.floor(_level(rng, shape) / step) + bumps) * step * _by_row(shape, 64, 512)


def _tiny(rng: Generator, shape: Shape, dtype: DType) -> np.ndarray:
    """The first is of the size of the root of a usual epsilon."""
    return rng.standard_normal(shape) * _by_row(
        shape, 2.0**-9, 2.0**-14, 2.0 ** (-18 if _is_short(dtype) else -40)
    )


def _large(rng: Generator, shape: Shape, dtype: DType) -> np.ndarray:
    """Squares overflow float16, but not float32."""
    return rng.uniform(-1, 1, shape) * _by_row(shape, 600, 60_000, 6000 if _is_short(dtype) else 2.0**40)


def _far_below_zero(rng: Generator, shape: Shape, dtype: DType) -> np.ndarray:
    return rng.standard_normal(shape) + _by_row(
        shape, -200, -1000, -30_000, -60_000 if _is_short(dtype) else -200_000
    )


def _offset(rng: Generator, shape: Shape, dtype: DType) -> np.ndarray:
    return (_level(rng, shape) + _step(dtype) * rng.standard_normal(shape)) * _by_row(shape, 64, 128, 512)


def _cancelling(rng: Generator, shape: Shape, dtype: DType) -> np.ndarray:
    half = 8 * rng.standard_normal((shape[0], shape[1] // 2))
    rest = rng.standard_normal((shape[0], shape[1] % 2)) / 64
    return rng.permuted(np.concatenate([half, -half, rest], 1), axis=1)


def _tied(rng: Generator, shape: Shape, dtype: DType) -> np.ndarray:
    return rng.integers(-2, 3, shape).astype(FLOAT64)


def _spike_first(rng: Generator, shape: Shape, dtype: DType) -> np.ndarray:
    rows = rng.standard_normal(shape)
    rows[:, :1] = _level(rng, shape) * _by_row(shape, 8, 100, -100)
    return rows


def _spike_last(rng: Generator, shape: Shape, dtype: DType) -> np.ndarray:
    return _spike_first(rng, shape, dtype)[:, ::-1]


def _masked(rng: Generator, shape: Shape, dtype: DType) -> np.ndarray:
    """All but the last, all but the first, half of them, or the first two thirds. No row is all masked."""
    column, last = np.arange(shape[1]), shape[1] - 1
    scattered = (rng.random(shape[1]) < 0.5) & (column != last // 2)
    masks = np.stack([column < last, column > 0, scattered, column < 2 * last / 3])
    return np.where(np.resize(masks, shape), -np.inf, rng.standard_normal(shape))


def _holding(value: float, rng: Generator, shape: Shape, dtype: DType) -> np.ndarray:
    """In the middle, in no place, first, or last."""
    column = _by_row(shape, shape[1] // 2, -1, 0, shape[1] - 1)
    return np.where(np.arange(shape[1]) == column, value, rng.standard_normal(shape))


def _rare_nan(rng: Generator, shape: Shape, dtype: DType) -> np.ndarray:
    """One in every 32 rows, which leaves most results finite."""
    column = np.where(rng.permutation(shape[0]) % 32 == 0, rng.integers(0, shape[1], shape[0]), -1)
    return np.where(np.arange(shape[1]) == column[:, None], np.nan, rng.standard_normal(shape))


def _filled(value: float, rng: Generator, shape: Shape, dtype: DType) -> np.ndarray:
    return np.full(shape, value)


def _assorted(rng: Generator, shape: Shape, dtype: DType) -> np.ndarray:
    """A row of each of the most telling kinds, for lengths at which a case for each would be slow."""
    kinds = (_masked, _far_below_zero, _nearly_constant, _zero, _large)
    return np.resize(np.concatenate([kind(rng, (1, shape[1]), dtype) for kind in kinds]), shape)


def _lone(rng: Generator, shape: Shape, dtype: DType) -> np.ndarray:
    """Zeros, and at most one large element in a row: last, nowhere, anywhere, or first."""
    places = np.resize([shape[1] - 1, -1, rng.integers(shape[1]), 0], shape[0])[:, None]
    large = float(dtypes.finfo(dtype).max) * _by_row(shape, 1, 1, -1, 1, -1)
    return np.where(np.arange(shape[1]) == places, large, 0)


def _lone_last(rng: Generator, shape: Shape, dtype: DType) -> np.ndarray:
    """Only the last row has one, for a reduction over all the rows."""
    return np.where(np.arange(shape[0])[:, None] == shape[0] - 1, _lone(rng, (1, shape[1]), dtype), 0)


def _hole(rng: Generator, shape: Shape, dtype: DType) -> np.ndarray:
    return (_lone(rng, shape, dtype) == 0) * 1.0


def _hole_last(rng: Generator, shape: Shape, dtype: DType) -> np.ndarray:
    return (_lone_last(rng, shape, dtype) == 0) * 1.0


def _extremes(rng: Generator, shape: Shape, dtype: DType) -> np.ndarray:
    """One special value, with another in the middle. The length decides which pair comes first."""
    top, least = float(dtypes.finfo(dtype).max), float(dtypes.finfo(dtype).smallest_subnormal)
    pairs = [(np.inf, np.inf), (-np.inf, -np.inf), (np.inf, top), (-np.inf, -top), (0.0, np.nan)]
    pairs += [(-0.0, -0.0), (-0.0, 0.0), (0.0, -0.0), (0.0, least), (np.nan, -0.0)]
    chosen = np.array(pairs)[(shape[1] + np.arange(shape[0])) % EXTREME_PAIRS]
    return np.where(np.arange(shape[1]) == shape[1] // 2, chosen[:, 1:], chosen[:, :1])


def _fp8_ties(rng: Generator, shape: Shape, dtype: DType) -> np.ndarray:
    """Halfway between neighbours in either format, the last towards overflow, and one step to each side."""
    ties = []
    for fp8 in dtypes.FP8:
        values = dtypes.widen(np.arange(0x80, dtype=np.uint8).view(fp8))
        values = values[np.isfinite(values)]
        steps = np.diff(values)
        ties += [values + np.append(steps, steps[-1]) / 2]
    return np.resize(rng.permutation(_with_neighbours(np.concatenate(ties), dtype, (-1, 0, 1))), shape)


def _with_neighbours(
    points: np.ndarray, dtype: DType, steps: Sequence[float] = (-1, -0.5, 0, 0, 1)
) -> np.ndarray:
    """Of both signs. `dtype` may hold no point, and then has a neighbour on either side."""
    nudges = 1 + float(dtypes.finfo(dtype).eps) * np.array(steps)
    sizes = np.outer(points, nudges).ravel()
    return np.concatenate([sizes, -sizes])


def _rounding_ties(rng: Generator, shape: Shape, dtype: DType) -> np.ndarray:
    """Halves and whole numbers, half of them scaled by a power of two."""
    odd = 1 / float(dtypes.finfo(dtype).eps) + 1  # floor(x + 0.5) makes it even
    points = np.array([*np.arange(1, 12) / 2, 126.5, 127.5, odd / 2, odd])
    scales = _powers_of_two(rng, shape)
    return _finite(rng.choice(_with_neighbours(points, dtype), shape) * scales, dtype)


def _around(points: np.ndarray, rng: Generator, shape: Shape, dtype: DType) -> np.ndarray:
    """The neighbours among integers too. Half of the repeats are scaled by a power of two."""
    wholes = np.add.outer(np.concatenate([points, -points]), (-1, 1)).ravel()
    near = np.concatenate([_with_neighbours(points, dtype), wholes])
    scales = _powers_of_two(rng, shape)
    scales.flat[: near.size] = 1
    return _finite(np.resize(rng.permutation(near), shape) * scales, dtype)


def _powers_of_two(rng: Generator, shape: Shape) -> np.ndarray:
    """Half of them are 1."""
    return 2.0 ** (rng.integers(-16, 9, shape) * rng.integers(0, 2, shape))


def _finite(values: np.ndarray, dtype: DType) -> np.ndarray:
    top = float(dtypes.finfo(dtype).max)
    return np.clip(values, -top, top)


class Family(NamedTuple):
    draw: Callable[[Generator, Shape, DType], np.ndarray]  # a matrix of rows
    broken_constraints: tuple[str, ...] = ()
    suits_integers: bool = False


_SIGNED = ("positive", "nonnegative")
_NOT_FINITE = (*_SIGNED, "finite")
FAMILIES = {
    "zero": Family(_zero, ("positive",), suits_integers=True),
    "constant": Family(_constant, suits_integers=True),
    "far constant": Family(_far_constant),
    "near one": Family(_near_one),
    "nearly constant": Family(_nearly_constant),
    "tiny": Family(_tiny),
    "large": Family(_large),
    "far below zero": Family(_far_below_zero, _SIGNED, suits_integers=True),
    "offset": Family(_offset),
    "cancelling": Family(_cancelling, _SIGNED),
    "tied": Family(_tied, suits_integers=True),
    "spike first": Family(_spike_first, suits_integers=True),
    "spike last": Family(_spike_last, suits_integers=True),
    "masked": Family(_masked, _NOT_FINITE),
    "NaN": Family(partial(_holding, np.nan), _NOT_FINITE),
}
USUAL = tuple(FAMILIES)  # every op gets these
FAMILIES |= {
    "infinite": Family(partial(_holding, np.inf), _NOT_FINITE),
    "rare NaN": Family(_rare_nan, _NOT_FINITE),
    "all zero": Family(partial(_filled, 0.0), ("positive",)),
    "assorted": Family(_assorted, _SIGNED),
    "extremes": Family(_extremes, _NOT_FINITE),
    "fp8 ties": Family(_fp8_ties),
    "rounding ties": Family(_rounding_ties),
}
# One element decides. They are for ops that give bools or integers, as a test or a count does.
DECIDING = {"lone": _lone, "lone last": _lone_last, "hole": _hole, "hole last": _hole_last}
FAMILIES |= {name: Family(draw, _SIGNED, suits_integers=True) for name, draw in DECIDING.items()}
# For integers, to whose limits the infinities saturate. A narrow accumulator overflows on them.
AT_THE_LIMITS = {
    "greatest": Family(partial(_filled, np.inf), suits_integers=True),
    "least": Family(partial(_filled, -np.inf), _SIGNED, suits_integers=True),
}
FAMILIES |= AT_THE_LIMITS
_AROUND, _NUMBER = "around ", r"-?\d+(?:\.\d+)?(?:e[+-]?\d+)?"
_ANY_FAMILY = "|".join([*FAMILIES, f"{_AROUND}{_NUMBER}(?:, {_NUMBER})*"])
_SPELLING = re.compile(rf"({_ANY_FAMILY})(?: along (\S+))?(?: in (all like )?(\w+)|( everywhere))?")


def around(points: Sequence[float]) -> str:
    """The name of the family that holds these numbers, their negatives and their neighbours."""
    return _AROUND + ", ".join(repr(x).removesuffix(".0") for x in points)


def family_named(name: str) -> Family:
    if not name.startswith(_AROUND):
        return FAMILIES[name]
    points = np.array(name.removeprefix(_AROUND).split(","), float)
    return Family(partial(_around, points), suits_integers=True)


class HardRows(NamedTuple):
    family: str
    dim: str | None = None  # a name or a number. By default each array's last
    operand: str | None = None  # by default those of the highest rank
    alike: bool = False  # in all the inputs that have the operand's dimensions
    everywhere: bool = False  # in all the inputs, whatever their rank

    def __str__(self) -> str:
        along = f" along {self.dim}" if self.dim else ""
        within = f" in {'all like ' * self.alike}{self.operand}" if self.operand else ""
        return f"{self.family}{along}{within}{' everywhere' * self.everywhere}"

    def draw(self, rng: Generator, shape: Shape, axis: int, dtype: DType) -> np.ndarray:
        if not shape:  # a row of one would never be masked
            return self.draw(rng, (2,), 0, dtype)[int(self.family in ("NaN", "spike last")), ...]
        others = (*shape[:axis], *shape[axis + 1 :])
        like = dtype if dtype in dtypes.FLOATS else dtypes.FLOAT32
        rows = family_named(self.family).draw(rng, (int(np.prod(others)), shape[axis]), like)
        if dtype.kind == "c" and self.family in DECIDING and shape[axis] % 2:  # either part may decide
            rows = rows * 1j
        return dtypes.cast(np.moveaxis(rows.reshape(*others, shape[axis]), -1, axis), dtype)


def hard_rows(values: str) -> HardRows | None:
    """What a case's `values` say, if they name such rows."""
    match = _SPELLING.fullmatch(values)
    return match and HardRows(match[1], match[2], match[4], bool(match[3]), bool(match[5]))
