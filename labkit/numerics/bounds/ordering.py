"""Bounds through extrema and sorting. Among inputs these are exact."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from labkit.numerics.bounds.bounded import Arithmetic, Bounded, cannot_follow, rule
from labkit.numerics.bounds.elementwise import ends, monotone
from labkit.numerics.device import to_host


def _picking(
    function: Callable[..., Any], arithmetic: Arithmetic, x: Bounded, *args: Any, **keywords: Any
) -> Bounded:
    for name in keywords.keys() & {"out", "where"}:
        cannot_follow(f"np.{function.__name__} with {name}=")
    return monotone(lambda v: function(v, *args, **keywords), [x])


for _function in (np.max, np.amax, np.min, np.amin, np.nanmax, np.nanmin):
    rule(_function)(partial(_picking, _function))


@rule(np.sort)
def _sort(arithmetic: Arithmetic, x: Bounded, axis: int | None = -1, **keywords: Any) -> Bounded:
    result = _picking(np.sort, arithmetic, x, axis, **keywords)
    return result.labelled(lambda labels: np.take_along_axis(labels, x.value.argsort(axis), axis), x)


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
    """Of the greatest element, or with `sign` -1 the least. Among equal inputs it is the first."""
    value = (np.argmax if sign > 0 else np.argmin)(x.value, axis, keepdims=keepdims)
    if x.is_exact:
        return arithmetic.exact(value)
    keys = np.where(np.isnan(x.value), -np.inf, -sign * x.value.astype(float))
    order = _argsort(arithmetic, Bounded(arithmetic, keys, x.bound), axis, kind="stable")
    return order.moved(lambda v: v.take(0, axis or 0).reshape(value.shape))


rule(np.argmax)(partial(_position, 1))
rule(np.argmin)(partial(_position, -1))


@rule(np.argsort)
def _argsort(
    arithmetic: Arithmetic, x: Bounded, axis: int | None = -1, kind: Any = None, *, stable: Any = None
) -> Bounded:
    x, axis = (x.flatten(), 0) if axis is None or not x.ndim else (x, axis)
    order = np.argsort(x.value, axis, kind, stable=stable)
    return with_ties(x, order, axis, is_stable=stable or kind in ("stable", "mergesort"))


def with_ties(
    x: Bounded, order: np.ndarray, axis: int, is_stable: bool, is_arbitrary: bool = False
) -> Bounded:
    """Unknown where an element's bound reaches another's, until the kernel's own choice is followed.

    Equal inputs stay in this order meanwhile, unless it `is_arbitrary`.
    """
    arithmetic = x.arithmetic
    if not x.size or (x.is_exact and is_stable):
        return arithmetic.exact(order)
    keys = [x.value, *((x.value, x.value) if x.is_exact else ends(x))]
    if x.is_float:  # NaN sorts last
        keys = [np.where(np.isnan(v), np.inf, v) for v in keys]
    shape = np.moveaxis(order, axis, -1).shape
    order, values, low, high = (
        np.moveaxis(to_host(v), axis, -1).reshape(-1, shape[-1]) for v in (order, *keys)
    )
    order, unknown, labels = arithmetic.ties.broken(order, values, low, high, x.is_exact and not is_arbitrary)
    result = Bounded(arithmetic, order, np.where(unknown, np.inf, 0))
    result.labels = labels
    return result.moved(lambda v: np.moveaxis(v.reshape(shape), -1, axis))


@rule(np.argpartition)
def _argpartition(arithmetic: Arithmetic, x: Bounded, kth: Any, axis: int = -1) -> Bounded:
    """The sorted order, in the places where NumPy puts each rank."""
    ranks = np.take_along_axis(x.value.argsort(axis).argsort(axis), x.value.argpartition(kth, axis), axis)
    return _argsort(arithmetic, x, axis).moved(lambda v: np.take_along_axis(v, ranks, axis))


def counted(function: Callable[..., Any], edges: Bounded, given: Any) -> Bounded:
    """`function` of the edges and some values counts the edges below each, as np.searchsorted does."""
    x = edges.arithmetic.wrap(given)
    value = function(edges.value, x.value)
    x.arithmetic.at_comparison(x, edges)
    if x.is_exact and edges.is_exact:
        return x.arithmetic.exact(value)
    reach = x.bound + edges.bound.max(initial=0)
    low, high = (function(edges.value * 1.0, x.value + by) for by in (-reach, reach))
    is_known = np.isfinite(x.value + reach) | (reach == 0)
    return Bounded(x.arithmetic, value, np.where(is_known, np.maximum(value - low, high - value), np.inf))


@rule(np.searchsorted)
def _searchsorted(arithmetic: Arithmetic, edges: Any, x: Any, side: Any = "left") -> Bounded:
    return counted(partial(np.searchsorted, side=side), arithmetic.wrap(edges), x)


@rule(np.digitize)
def _digitize(arithmetic: Arithmetic, x: Any, bins: Any, right: bool = False) -> Bounded:
    if (np.diff(arithmetic.wrap(bins).value) < 0).any():
        cannot_follow("np.digitize with bins that descend", "Reverse them.")
    return _searchsorted(arithmetic, bins, x, "left" if right else "right")


@rule(np.lexsort)
def _lexsort(arithmetic: Arithmetic, keys: Any, axis: int = -1) -> Bounded:
    stacked = arithmetic.wrap(keys)
    if not stacked.is_exact:
        cannot_follow("np.lexsort of computed values", "Use np.argsort.")
    return arithmetic.exact(np.lexsort(stacked.value, axis))
