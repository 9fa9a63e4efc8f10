"""maximum, minimum and clip."""

import builtins
from functools import partial
from math import inf
from pathlib import Path
from typing import Any

import numpy as np

from labkit import dtypes
from labkit.api.declare import elementwise, fuse, redefined
from labkit.engine.headers import read
from labkit.ops.selection import where
from labkit.spec.signature import Omitted
from labkit.trace.nodes import Scalar, Traced, as_traced

_NO_MIN, _NO_MAX = Omitted(-inf), Omitted(inf)


def _is_above(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """NumPy's own maximum picks either zero, by the processor."""
    return (x > y) | ((x == y) & np.signbit(y))


def _maximum(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(x) | _is_above(x, y), x, y)


def _minimum(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(x) | _is_above(y, x), x, y)


def _clip_reference(x: Any, min: Any, max: Any) -> np.ndarray:
    min, max = (None if isinstance(limit, Omitted) else limit for limit in (min, max))
    clipped = np.clip(x, min, max)
    if clipped.dtype.kind != "f":
        return clipped
    x = x if min is None else _maximum(x, min)
    return x if max is None else _minimum(x, max)


def _to_the_chosen(dy: Traced, x: Traced, y: Traced) -> tuple[Traced, Traced]:
    """The maximum's derivative. As in PyTorch, equals get half each."""
    share = where(x == y, dy * 0.5, dy)
    return where(x < y, 0, share), where(x > y, 0, share)


def _clip_derivative(dy: Traced, x: Traced, min: Traced, max: Traced) -> tuple[Traced, ...]:
    """As in PyTorch, x gets all of it at a limit, and nothing flows through NaN."""
    chosen = (x >= min) & (x <= max), (x < min) & (min < max), (x > max) | (max < min)
    return tuple(where(each, dy, 0) for each in chosen)


_declare = partial(elementwise, inputs="x y", header=read(Path(__file__).with_suffix(".cuh")))

maximum = _declare("maximum", "greater_of(x, y)", reference=_maximum, derivative=_to_the_chosen)
minimum = _declare(
    "minimum", "lesser_of(x, y)", reference=_minimum, derivative=lambda dy, x, y: _to_the_chosen(dy, y, x)
)
_between = _declare(
    "clip",
    "lesser_of(greater_of(x, min), max)",
    inputs="x min max",
    reference=lambda x, min, max: _minimum(_maximum(x, min), max),
    derivative=_clip_derivative,
)


def _clip(x: Traced, min: Any = _NO_MIN, max: Any = _NO_MAX) -> Traced:
    """`minimum(maximum(x, min), max)`, with all three promoted together.

    Either limit may be `None`. NaN in any of the three gives NaN, and `max` wins where the limits cross. -0
    is below +0. A Python integer beyond its own end of the dtype's range is no limit.
    """
    dtype = dtypes.promote(*(each.dtype for each in (x, min, max) if not isinstance(each, Omitted)))
    lowest, highest = (False, True) if dtype == dtypes.BOOL else (-inf, inf)
    if dtype in dtypes.INTEGERS:
        lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
    return _between(x, _limit(min, lowest, builtins.max), _limit(max, highest, builtins.min))


def _limit(given: Traced, end: Any, inner: Any) -> Traced:
    """As in NumPy, a Python integer past that end of the dtype's range is no limit."""
    if isinstance(given, Omitted):
        return as_traced(end)
    is_compared = isinstance(given, Scalar) and given.dtype is int and type(end) is int
    return Scalar.derived(inner, given, Scalar.of(end)) if is_compared else given  # type: ignore[arg-type]


_chain = fuse(_clip, name="clip", reference=_clip_reference)
clip = redefined(_chain, dtypes=_between.dtypes, pointwise=True)
