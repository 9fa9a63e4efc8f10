"""Steps that lose nothing: arithmetic on whole numbers, and all that makes or applies a power of two.

A quantiser jumps at every tie and at every power of two. With a step's usual loss, an exponent would be
unknown by one, and a tie could go either way though every kernel sees the same one.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from labkit.dtypes import FLOAT64, DType
from labkit.numerics.bounds.bounded import Arithmetic, Bounded, rule
from labkit.numerics.device import as_array
from labkit.numerics.fp8 import binade

_ONE_STEP = 2.5  # in eps: an input's slack, a step's loss, and a cast
_LARGEST_WHOLE = 2.0**24  # up to which float32 holds every whole number


def are_never_scaled(operands: Sequence[Bounded]) -> bool:
    """Whether none is a float input, which a kernel may scale before it uses it."""
    return all(x.has_slack or not x.is_float for x in operands)


def are_held(whole: np.ndarray) -> bool:
    """Whether float32 holds these integers."""
    return whole.itemsize < 4 or bool((np.abs(whole * 1.0) <= _LARGEST_WHOLE).all())


def as_whole(x: Bounded, inherited: Any = 0) -> Bounded:
    """It is exact, but a kernel may fold it into a later step, and lose what it would on any float."""
    slack = inherited + x.arithmetic.loss(x.value)
    x.if_scaled = as_array(np.where(np.isfinite(slack), slack, 0))
    return x


def slack_if_scaled(x: Bounded) -> np.ndarray:
    return x.slack if x.if_scaled is None or not x.has_slack else np.maximum(x.bound, x.if_scaled)


def exact_step(
    ufunc: np.ufunc, value: np.ndarray, inherited: Any, if_scaled: Any, operands: Sequence[Bounded]
) -> Bounded:
    """The step that gives `value`, without its loss where it has none. Elsewhere it inherits `if_scaled`."""
    result = operands[0].arithmetic.step(value, if_scaled, operands)
    arithmetic, a, b = result.arithmetic, operands[0], operands[-1]
    if ufunc is np.log2:
        result.of_powers = _is_power(settled(a))
    elif ufunc is np.exp2 or (ufunc in (np.power, np.float_power) and bool((a.value == 2).all())):
        is_exact = _is_whole(b.value) & (b.slack == 0) & (value > 0) & (value * arithmetic.tiny < 1)
        arithmetic.has_powers |= bool((is_exact & (value != 1)).any())
        return _replaced(result, is_exact & (value.astype(arithmetic.dtype) == value), value, 0, False)
    elif ufunc in (np.add, np.subtract, np.multiply) and _are_whole(operands, inherited):
        is_exact = _is_whole(inherited) & (np.abs(value) + inherited <= _LARGEST_WHOLE)
        return as_whole(_replaced(result, is_exact, value, inherited, True), if_scaled)
    elif ufunc in (np.multiply, np.divide) and arithmetic.has_powers:
        is_exact = _scales(b, a, value) | (ufunc is np.multiply and _scales(a, b, value))
        return _replaced(result, is_exact, value, 0, False)
    elif ufunc in (np.multiply, np.divide):
        for power, x in ((b, a), (a, b)) if ufunc is np.multiply else ((b, a),):
            if not power.ndim and _is_power(power) and not (x := before_jump(x)).bound.all():
                with_scaled(result, _scales(power, x, value))
    return result


def with_scaled(x: Bounded, is_exact: Any) -> Bounded:
    """It keeps its bound, as a kernel may fold a literal into the next step: a softmax's, into log2(e)."""
    if np.any(is_exact):
        x.scaled = as_array(np.where(is_exact, x.value, np.nan))
    return x


def still_scaled(result: Bounded, operands: Sequence[Bounded], dtype: DType = FLOAT64) -> Bounded:
    """After a step that picks among its operands or changes a sign, and that may round to `dtype`."""
    if all(x.scaled is None for x in operands):
        return result
    is_exact = reduce(np.logical_and, (before_jump(x).bound == 0 for x in operands))
    return with_scaled(result, is_exact & (result.value.astype(dtype) == result.value))


def before_jump(x: Bounded) -> Bounded:
    """No kernel folds a power of two past a rounding or a comparison, so there it is exact."""
    return x if x.scaled is None else _replaced(x, x.scaled == x.value, x.value, 0, x.has_slack)


def as_floored(x: Bounded) -> Bounded:
    """For floor and ceil. A kernel reads the exponent's bits there, or has a log2 that is exact on these."""
    if x.of_powers is None:
        return before_jump(x)
    return _replaced(x, x.of_powers & _is_whole(x.value), x.value, 0, True)


def settled(x: Bounded) -> Bounded:
    """Where its exponent is read, a power of two that is one step from the inputs is exact: 896 / 448."""
    is_near = x.bound <= _ONE_STEP * x.arithmetic.eps * np.abs(x.value)
    return _replaced(x, is_near & _has_no_fraction(x.value), x.value, 0, x.has_slack)


@rule(np.frexp)
def _frexp(arithmetic: Arithmetic, given: Any) -> tuple[Bounded, Bounded]:
    x = settled(arithmetic.wrap(given).astype(FLOAT64))
    fraction, exponent = np.frexp(x.value)
    size = np.abs(x.value)
    jump = np.frexp(size + x.bound)[1] - np.frexp(size - x.bound)[1]
    is_known = np.isfinite(size) & ((x.bound < size) | (x.bound == 0))  # C gives no exponent to inf or NaN
    return (
        Bounded(arithmetic, fraction, np.where(is_known & (jump == 0), np.ldexp(x.bound, -exponent), np.inf)),
        Bounded(arithmetic, exponent, np.where(is_known, jump, np.inf)),
    )


@rule(np.ldexp)
def _ldexp(arithmetic: Arithmetic, x: Any, exponent: Any) -> Any:
    return x * np.exp2(arithmetic.wrap(exponent).astype(FLOAT64))


def _are_whole(operands: Sequence[Bounded], inherited: Any) -> bool:
    """A computed value that is whole by chance has a bound that is not."""
    if not are_never_scaled(operands) or np.all(inherited):
        return False
    return all((_is_whole(x.value) | np.isnan(x.value)).all() for x in operands if x.is_float)


def _scales(power: Bounded, x: Bounded, value: np.ndarray) -> Any:
    """A subnormal may be flushed, on the way in or out."""
    tiny = x.arithmetic.tiny
    least = np.minimum(np.minimum(np.abs(x.value * 1.0), np.abs(power.value * 1.0)), np.abs(value))
    in_range = (least >= tiny) & (np.abs(value) * tiny < 1) & (value.astype(x.arithmetic.dtype) == value)
    return _is_power(power) & (x.bound == 0) & (in_range | (x.value == 0))


def _is_power(x: Bounded) -> Any:
    return _has_no_fraction(x.value) & (x.bound == 0)


def _has_no_fraction(value: np.ndarray) -> Any:
    size = np.abs(value * 1.0)
    return (binade(size) == size) & (size > 0) & (size < np.inf)


def _is_whole(value: Any) -> Any:
    return np.rint(value) == value


def _replaced(x: Bounded, mask: Any, value: np.ndarray, bound: Any, has_slack: bool) -> Bounded:
    """The value too, as a perturbed run has moved it."""
    if not np.any(mask):
        return x
    return Bounded(x.arithmetic, np.where(mask, value, x.value), np.where(mask, bound, x.bound), has_slack)
