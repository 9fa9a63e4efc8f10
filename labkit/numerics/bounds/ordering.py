"""Bounds through extrema and sorting. Among inputs these are exact, ties included."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from labkit.numerics.bounds.bounded import Arithmetic, Bounded, cannot_follow, rule
from labkit.numerics.bounds.elementwise import monotone


def _picking(
    function: Callable[..., Any], arithmetic: Arithmetic, x: Bounded, *args: Any, **keywords: Any
) -> Bounded:
    for name in keywords.keys() & {"out", "where"}:
        cannot_follow(f"np.{function.__name__} with {name}=")
    return monotone(lambda v: function(v, *args, **keywords), [x])


for _function in (np.max, np.amax, np.min, np.amin, np.nanmax, np.nanmin, np.sort):
    rule(_function)(partial(_picking, _function))


@rule("accumulate")
def _accumulate(arithmetic: Arithmetic, ufunc: np.ufunc, x: Bounded, axis: int = 0) -> Any:
    if ufunc in (np.add, np.multiply):
        return x.cumsum(axis) if ufunc is np.add else x.cumprod(axis)
    if ufunc not in (np.maximum, np.minimum):
        cannot_follow(f"np.{ufunc.__name__}.accumulate")
    return _picking(ufunc.accumulate, arithmetic, x, axis)


def _test(
    function: Callable[..., Any], arithmetic: Arithmetic, x: Bounded, *args: Any, **keywords: Any
) -> Bounded:
    truths = x.astype(bool)
    unsure = truths.bound > 0
    low, high = (function(v, *args, **keywords) for v in (truths.value & ~unsure, truths.value | unsure))
    return Bounded(arithmetic, function(truths.value, *args, **keywords), low != high)


rule(np.any)(partial(_test, np.any))
rule(np.all)(partial(_test, np.all))


def _position(
    sign: int, arithmetic: Arithmetic, x: Bounded, axis: Any = None, *, keepdims: bool = False
) -> Bounded:
    """Unknown where another element may be the greatest, or with `sign` -1 the least."""
    value = (np.argmax if sign > 0 else np.argmin)(x.value, axis, keepdims=keepdims)
    if x.is_exact:
        return arithmetic.exact(value)
    signed = sign * x.value.astype(float)
    rivals = signed + x.bound >= np.max(signed - x.bound, axis, keepdims=True)
    unsure = (np.isnan(x.value) | rivals) & (x.bound > 0)
    several = (rivals | np.isnan(x.value)).sum(axis, keepdims=keepdims) > 1
    return Bounded(arithmetic, value, np.where(several & unsure.any(axis, keepdims=keepdims), np.inf, 0))


rule(np.argmax)(partial(_position, 1))
rule(np.argmin)(partial(_position, -1))


@rule(np.argsort)
def _argsort(arithmetic: Arithmetic, x: Bounded, axis: int = -1, **keywords: Any) -> Bounded:
    """Unknown where an element's bound reaches another's."""
    order = np.argsort(x.value, axis, **keywords)
    if x.is_exact:
        return arithmetic.exact(order)
    value, bound = (np.moveaxis(np.take_along_axis(v, order, axis), axis, 0) for v in (x.value, x.bound))
    highest = np.maximum.accumulate(value + bound)[:-1]
    lowest = np.minimum.accumulate((value - bound)[::-1])[::-1][1:]
    overlap = ~(highest < lowest)
    unsure = np.zeros(value.shape, bool)
    unsure[:-1] |= overlap
    unsure[1:] |= overlap
    return Bounded(arithmetic, order, np.where(np.moveaxis(unsure, 0, axis), np.inf, 0))
