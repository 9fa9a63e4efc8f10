"""Bounds through ufuncs, comparisons, branches and conversions."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from labkit import dtypes
from labkit.dtypes import BOOL, FLOAT64
from labkit.numerics.bounds.bounded import NOT_FINITE, RULES, Arithmetic, Bounded, cannot_follow, rule
from labkit.numerics.bounds.exact_steps import (
    are_never_scaled,
    as_floored,
    before_jump,
    exact_step,
    slack_if_scaled,
    still_scaled,
)
from labkit.numerics.bounds.fast_math import approximation
from labkit.numerics.bounds.formats import BIT_OPS, through_bits
from labkit.numerics.bounds.narrow import is_dequantised
from labkit.numerics.bounds.rounding import as_float
from labkit.numerics.device import as_array

_COMPARISONS = (np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal)
_SELECTIONS = (np.maximum, np.minimum, np.fmax, np.fmin)
SIGN_CHANGES = (np.negative, np.positive, np.absolute, np.fabs, np.conjugate)
# These are exact, and constant between their jumps.
_TO_WHOLE = (np.rint, np.floor, np.ceil, np.trunc, np.floor_divide)
_STAIRS = (*_TO_WHOLE, np.sign, np.heaviside)
_POWERS = (np.power, np.float_power)


@rule("__call__")
def _call(arithmetic: Arithmetic, ufunc: np.ufunc, *inputs: Any, out: Any = (), **keywords: Any) -> Any:
    mask, dtype = keywords.pop("where", True), keywords.pop("dtype", None)
    if keywords or (ufunc.nout > 1 and out) or ((ufunc.nout > 1 or ufunc.signature) and ufunc not in RULES):
        cannot_follow(f"np.{ufunc.__name__}({', '.join(f'{name}=' for name in keywords)})".removesuffix("()"))
    if dtype is not None:
        inputs = tuple(astype(arithmetic, x, dtype) for x in inputs)
    result = RULES[ufunc](arithmetic, *inputs) if ufunc in RULES else _apply(arithmetic, ufunc, inputs)
    if not out:
        return result
    result = result if mask is True else where(arithmetic, mask, result, out[0])
    if not isinstance(out[0], Bounded) and out[0].dtype.kind == "f":
        # `total += x` binds its name to the result. Under another name the plain array must not seem right.
        if out[0] is not inputs[0]:
            cannot_follow(f"np.{ufunc.__name__} into a plain array", "Make it with np.zeros_like(x).")
        out[0][...] = np.nan
        return result
    out[0][...] = result
    return out[0]


@rule("outer")
def _outer(arithmetic: Arithmetic, ufunc: np.ufunc, a: Any, b: Any) -> Any:
    a, b = arithmetic.wrap(a), arithmetic.wrap(b)
    return ufunc(a.reshape(a.shape + (1,) * b.ndim), b)


def _apply(arithmetic: Arithmetic, ufunc: np.ufunc, inputs: Sequence[Any]) -> Bounded:
    operands = [arithmetic.wrap(x) for x in inputs]
    # A Python number stays one, so that integers keep their width.
    weak = [given if type(given) is int else x.value for given, x in zip(inputs, operands, strict=True)]
    value = _as_floats(ufunc, *weak)
    if ufunc in SIGN_CHANGES:
        (x,) = operands
        return still_scaled(Bounded(arithmetic, value, x.bound.copy(), x.has_slack), operands)
    if ufunc in _COMPARISONS:
        return _compared(value, *operands)
    if ufunc in _SELECTIONS:
        picked = monotone(ufunc, operands)
        if picked.is_float:
            return still_scaled(picked, operands)
        return Bounded(arithmetic, value, picked.bound)  # of the right width
    if ufunc is np.floor_divide and value.dtype.kind == "f":  # float32 loses the units of a large quotient
        whole = _stairs(ufunc, value, operands)
        lost = np.where(np.isfinite(value), np.floor(arithmetic.loss(value)), 0)
        return Bounded(arithmetic, value, whole.bound + lost, True)
    if value.dtype.kind != "f" or ufunc in _STAIRS:
        return _with_offset(ufunc, _stairs(ufunc, value, operands), operands)
    if ufunc is np.multiply and arithmetic.is_statistical:
        for mask, other in (operands, operands[::-1]):
            if mask.dtype == BOOL:  # x * (x > 0) has no jump, and `where` knows that
                return where(arithmetic, mask, other, other * 0.0)
    values = [x.value.astype(FLOAT64, copy=False) for x in operands]
    inherited = if_scaled = _inherited(ufunc, value, values, operands, [x.slack for x in operands])
    if any(x.if_scaled is not None for x in operands):
        if_scaled = _inherited(ufunc, value, values, operands, list(map(slack_if_scaled, operands)))
    if arithmetic.precision.fast_math:  # which changes no step on whole numbers
        if_scaled = if_scaled + approximation(arithmetic, ufunc.__name__, value, *values)
    result = exact_step(ufunc, value, inherited, if_scaled, operands)
    if ufunc in (np.add, np.subtract):
        return arithmetic.after_sum(result, operands)
    if ufunc is np.divide and all(not (x.ndim or x.is_float) and x.is_exact for x in operands):
        result = Bounded(arithmetic, value, arithmetic.loss(value), True)  # a perturbation would change it
        result.is_count = True
        return result
    if ufunc is np.multiply and not np.isfinite(value).all():
        result = _times_infinity(result, *operands)
    result = _over_overflow(result, *operands) if ufunc is np.divide else result
    if ufunc in (np.multiply, np.divide) and arithmetic.precision.narrows_products:
        result.is_dequantised = is_dequantised(result, operands if ufunc is np.multiply else operands[:1])
        result.factors = operands if ufunc is np.multiply and operands[0] is not operands[1] else ()
    return result


def smooth(function: Callable[[np.ndarray], np.ndarray], x: Bounded, name: str = "") -> Bounded:
    """For a function of one float that NumPy lacks, and that has no pole or jump."""
    values = x.value.astype(FLOAT64, copy=False)
    value = function(values)
    slack = x.slack
    # What is unknown may be NaN, which even tanh passes on.
    inherited = np.where(np.isinf(slack), np.inf, _spread(function, value, [values], [slack]))
    if x.arithmetic.precision.fast_math:
        inherited = inherited + approximation(x.arithmetic, name, value, values)
    return x.arithmetic.step(value, inherited, [x])


def _with_offset(ufunc: np.ufunc, result: Bounded, operands: Sequence[Bounded]) -> Bounded:
    """Indices keep their labels when a known number is added to them."""
    pairs = [operands, operands[::-1]] if ufunc is np.add else [operands] if ufunc is np.subtract else []
    for indices, offset in pairs:
        if offset.labels is None and offset.is_exact:
            result.labelled(lambda labels: np.broadcast_to(labels, result.shape).copy(), indices)
    return result


def is_zero(x: Bounded) -> Any:
    return (x.value == 0) & (x.bound == 0)


def _as_floats(ufunc: np.ufunc, *values: Any) -> np.ndarray:
    """np.frompyfunc, which is how a reference gets math.erf, gives objects."""
    result = as_array(ufunc(*values))
    return result.astype(FLOAT64) if result.dtype == object else result


def _times_infinity(product: Bounded, a: Bounded, b: Bounded) -> Bounded:
    """A kernel may skip a term that an exact 0 weights, and give a factor near 0 either sign."""
    skipped = np.isnan(product.value) & (is_zero(a) | is_zero(b))
    is_vague = np.isinf(product.value) & ((a.bound >= np.abs(a.value)) | (b.bound >= np.abs(b.value)))
    bound = np.where(skipped, np.inf, np.maximum(product.bound, is_vague * NOT_FINITE))
    return Bounded(product.arithmetic, product.value, bound, True)


def _over_overflow(quotient: Bounded, a: Bounded, b: Bounded) -> Bounded:
    """A sigmoid divides by an exp that overflows, and is near 0 all the same."""
    tiny = quotient.arithmetic.tiny
    if np.isfinite(b.bound).all():
        return quotient
    reach = np.abs(a.value) + a.bound
    vanishes = np.isinf(b.bound) & (np.abs(b.value) * tiny >= 1) & (reach * tiny < 1)
    bound = np.where(vanishes, 2 * reach * tiny, quotient.bound)
    return Bounded(quotient.arithmetic, quotient.value, bound, True)


def _inherited(
    ufunc: np.ufunc, value: Any, values: Sequence[Any], operands: Sequence[Bounded], slacks: Sequence[Any]
) -> Any:
    """How far the operands' bounds can move the result."""
    a, b = values[0], values[-1]
    a_slack, b_slack = slacks[0], slacks[-1]
    if ufunc is np.subtract and not value.all():  # equal inputs cancel exactly
        return np.where(value == 0, operands[0].bound + operands[1].bound, a_slack + b_slack)
    if ufunc in (np.add, np.subtract):
        return a_slack + b_slack
    if ufunc in (np.multiply, np.square):
        return np.abs(a) * b_slack + (np.abs(b) + b_slack) * a_slack
    if ufunc is np.divide:
        return (a_slack + np.abs(value) * b_slack) / np.maximum(np.abs(b) - b_slack, 0)
    if ufunc is np.sqrt:  # a variance near 0 is still never negative
        return np.maximum(np.sqrt(a + a_slack) - value, value - np.sqrt(np.maximum(a - a_slack, 0)))
    if ufunc in (np.sin, np.cos):
        return np.minimum(a_slack, 2)
    spread = _spread(partial(_as_floats, ufunc), value, values, slacks)
    if ufunc in (np.logaddexp, np.logaddexp2) and all(x.ndim for x in operands):
        return spread + 2 * operands[0].arithmetic.eps  # as max + log(sum), of a sum from 1 to 2
    if ufunc is np.reciprocal or ufunc in _POWERS:
        has_pole = (a_slack >= np.abs(a)) & (ufunc is np.reciprocal or b < 0)
        return np.where(has_pole, np.inf, spread)
    return spread


def _spread(function: Callable[..., Any], value: Any, values: Sequence[Any], bounds: Sequence[Any]) -> Any:
    """Each operand is moved to both ends of its bound in turn. NaN if one of them leaves the domain."""
    total = np.zeros(())
    for i, bound in enumerate(bounds):
        if bound.any():
            low, high = (function(*values[:i], values[i] + by, *values[i + 1 :]) for by in (-bound, bound))
            total = total + np.maximum(_apart(low, value), _apart(high, value))
    return total


def _apart(a: Any, b: Any) -> Any:
    return np.where(a == b, 0, np.abs(np.subtract(a, b, dtype=FLOAT64)))


def _stairs(ufunc: np.ufunc, value: np.ndarray, operands: Sequence[Bounded]) -> Bounded:
    """Exact, unless a jump falls within an operand's bound."""
    arithmetic, bounds = operands[0].arithmetic, [as_floored(x).bound for x in operands]
    if ufunc in _TO_WHOLE:
        arithmetic.at_stairs(before_jump(operands[0]))
    unsure = reduce(np.logical_or, (bound > 0 for bound in bounds))
    is_float = value.dtype == FLOAT64  # and a whole number, which needs none of an input's slack
    if not unsure.any():
        return Bounded(arithmetic, value, np.zeros_like(value, FLOAT64), is_float)
    if ufunc in BIT_OPS and value.dtype != BOOL:
        return Bounded(arithmetic, value, through_bits(ufunc, operands))
    if value.dtype == BOOL or ufunc in (*_STAIRS, np.add, np.subtract, np.multiply):
        takes_floats = value.dtype != BOOL or all(x.is_float for x in operands)
        if takes_floats:
            spread = _spread(ufunc, value, [x.value for x in operands], bounds)
            vague = reduce(np.logical_or, (~np.isfinite(x.value + x.bound) & (x.bound > 0) for x in operands))
            bound = np.where(vague, np.inf, np.where(unsure, spread, 0))
            return Bounded(arithmetic, value, arithmetic.after_jump(bound) if is_float else bound, is_float)
    return Bounded(arithmetic, value, np.where(unsure, 1 if value.dtype == BOOL else np.inf, 0))


def _compared(value: np.ndarray, a: Bounded, b: Bounded) -> Bounded:
    tests_for_nan = a is b  # x == x
    a, b = before_jump(a), before_jump(b)
    if not tests_for_nan:
        a.arithmetic.at_comparison(a, b)
    reach = np.where(np.isinf(a.bound), np.inf, 0) if tests_for_nan else a.bound + b.bound
    vague = (~np.isfinite(a.value) & (a.bound > 0)) | (~np.isfinite(b.value) & (b.bound > 0))
    return Bounded(a.arithmetic, value, ((reach > 0) & (_apart(a.value, b.value) <= reach)) | vague)


def monotone(function: Callable[..., Any], operands: Sequence[Bounded]) -> Bounded:
    """For a function that picks among its operands' elements, and never falls when one rises."""
    arithmetic, value = operands[0].arithmetic, as_array(function(*(x.value for x in operands)))
    has_slack = value.dtype == FLOAT64 and are_never_scaled(operands)
    if all(x.is_exact for x in operands):
        return Bounded(arithmetic, value, np.zeros_like(value, FLOAT64), has_slack)
    low, high = (function(*each) for each in zip(*map(ends, operands), strict=True))
    bound = np.maximum(_apart(low, value), _apart(high, value))
    bound = np.where(np.isnan(low), 0, np.where(np.isnan(bound), np.inf, bound))
    return Bounded(arithmetic, value, bound, has_slack)


def ends(x: Bounded) -> tuple[np.ndarray, np.ndarray]:
    vague = np.isinf(x.bound) | (~np.isfinite(x.value) & (x.bound > 0))
    return np.where(vague, -np.inf, x.value - x.bound), np.where(vague, np.inf, x.value + x.bound)


@rule(np.where)
def where(arithmetic: Arithmetic, condition: Any, *branches: Any) -> Any:
    if not branches:
        return np.nonzero(condition)
    condition = astype(arithmetic, condition, BOOL)
    a, b = map(arithmetic.wrap, branches)
    weak = [given if type(given) is int else x.value for given, x in zip(branches, (a, b), strict=True)]
    bound = np.where(condition.value, a.bound, b.bound)
    if not condition.is_exact:  # where the branches meet, as in a ReLU, either will do
        gap, reach = _apart(a.value, b.value), a.bound + b.bound
        bound = np.where(condition.bound > 0, np.where(gap <= 2 * reach, gap + reach, np.inf), bound)
    value = np.where(condition.value, *weak)
    result = Bounded(arithmetic, value, bound, value.dtype == FLOAT64 and are_never_scaled([a, b]))
    return result.labelled(partial(np.where, condition.value), a, b)


@rule(np.select)
def _select(
    arithmetic: Arithmetic, condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0
) -> Any:
    result = default
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        result = where(arithmetic, condition, choice, result)
    return result


@rule(np.clip)
def _clip(
    arithmetic: Arithmetic, x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Any:
    x = arithmetic.wrap(x)
    for ufunc, limits in ((np.maximum, (a_min, min)), (np.minimum, (a_max, max))):
        for limit in limits:
            x = x if limit is None else ufunc(x, limit)
    return x


@rule(np.round, np.around)
def _round(arithmetic: Arithmetic, x: Bounded, decimals: int = 0) -> Any:
    if decimals:
        return np.rint(x * 10.0**decimals) / 10.0**decimals
    return np.rint(x) if x.is_float else x


@rule(np.nan_to_num)
def _nan_to_num(arithmetic: Arithmetic, x: Bounded, **replacements: Any) -> Bounded:
    known = np.isfinite(x.value) | (x.bound == 0)
    return Bounded(arithmetic, np.nan_to_num(x.value, **replacements), np.where(known, x.bound, np.inf))


@rule(np.isneginf)
def _isneginf(arithmetic: Arithmetic, x: Bounded) -> Any:
    return x == -np.inf


@rule(np.isposinf)
def _isposinf(arithmetic: Arithmetic, x: Bounded) -> Any:
    return x == np.inf


@rule(np.astype)
def astype(arithmetic: Arithmetic, given: Any, dtype: Any) -> Bounded:
    x, dtype = arithmetic.wrap(given), np.dtype(dtype)
    if dtype == x.dtype or (x.is_float and dtype == np.longdouble):
        return x.copy()
    if dtype == BOOL:
        return _apply(arithmetic, np.not_equal, [x, 0])
    if dtypes.kind(dtype) == "f":
        return as_float(x, dtype)
    if dtype.kind not in "iu":
        cannot_follow(f"astype({dtype})")
    if x.dtype == BOOL or (x.is_exact and not x.is_float):
        return Bounded(arithmetic, x.value.astype(dtype), x.bound.copy()).labelled(np.copy, x)
    whole, limits = _apply(arithmetic, np.trunc, [x]), np.iinfo(dtype)
    fits = (whole.value >= limits.min) & (whole.value <= limits.max)  # C leaves the rest undefined
    return Bounded(arithmetic, x.value.astype(dtype), np.where(fits, whole.bound, np.inf)).labelled(
        np.copy, x
    )
