"""Bounds through indexing, reshaping and stacking, where each element keeps its own."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from labkit.dtypes import BOOL
from labkit.numerics.bounds.bounded import Arithmetic, Bounded, cannot_follow, rule
from labkit.numerics.bounds.elementwise import astype, where
from labkit.numerics.device import as_array

Function = Callable[..., Any]

_MOVES = (
    *(np.reshape, np.ravel, np.squeeze, np.expand_dims, np.broadcast_to, np.copy),
    *(np.transpose, np.swapaxes, np.moveaxis, np.matrix_transpose, np.flip, np.roll),
    *(np.atleast_1d, np.atleast_2d, np.repeat, np.tile, np.tril, np.triu, np.diag, np.diagonal),
    sliding_window_view,
)
_SPLITS = (np.split, np.array_split, np.hsplit, np.vsplit, np.unstack)
_JOINS = (np.concatenate, np.stack, np.hstack, np.vstack, np.dstack, np.column_stack)


def _move(function: Function, arithmetic: Arithmetic, x: Any, *args: Any, **keywords: Any) -> Bounded:
    args = tuple(np.asarray(each) if isinstance(each, Bounded) else each for each in args)
    return arithmetic.wrap(x).moved(lambda v: function(v, *args, **keywords))


def _split(
    function: Function, arithmetic: Arithmetic, x: Bounded, *args: Any, **keywords: Any
) -> list[Bounded]:
    parts = zip(function(x.value, *args, **keywords), function(x.bound, *args, **keywords), strict=True)
    results = [Bounded(arithmetic, value, bound, x.has_slack) for value, bound in parts]
    for result, labels in zip(
        results, () if x.labels is None else function(x.labels, *args, **keywords), strict=False
    ):
        result.labels = labels
    return results


def _join(
    function: Function, arithmetic: Arithmetic, given: Sequence[Any], *args: Any, axis: Any = ()
) -> Bounded:
    parts, keywords = [arithmetic.wrap(x) for x in given], {} if axis == () else {"axis": axis}
    value = function([x.value for x in parts], *args, **keywords)
    joined = Bounded(arithmetic, value, function([x.bound for x in parts], *args, **keywords))
    return joined.labelled(lambda *labels: function(labels, *args, **keywords), *parts)


def _like(function: Function, arithmetic: Arithmetic, x: Bounded, *args: Any, **keywords: Any) -> Bounded:
    return arithmetic.exact(function(x.value, *args, **keywords))


def _describe(function: Function, arithmetic: Arithmetic, x: Bounded, *args: Any) -> Any:
    return function(x.value, *args)


for _functions, _rule in (
    (_MOVES, _move),
    (_SPLITS, _split),
    (_JOINS, _join),
    ((np.zeros_like, np.ones_like), _like),
    ((np.shape, np.ndim, np.size), _describe),
):
    for _function in _functions:
        rule(_function)(partial(_rule, _function))
rule(np.empty_like)(partial(_like, np.zeros_like))


@rule(np.full_like)
def _full_like(arithmetic: Arithmetic, x: Bounded, fill_value: Any, *args: Any, **keywords: Any) -> Bounded:
    full = _like(np.zeros_like, arithmetic, x, *args, **keywords)
    full[...] = fill_value
    return full


@rule(np.pad)
def _pad(
    arithmetic: Arithmetic, x: Bounded, pad_width: Any, mode: str = "constant", **keywords: Any
) -> Bounded:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        cannot_follow(f"np.pad with mode={mode!r}")
    pad: Function = np.pad
    padded = Bounded(arithmetic, pad(x.value, pad_width, mode, **keywords), pad(x.bound, pad_width, mode))
    return padded.labelled(lambda labels: pad(labels, pad_width, mode), x)


@rule(np.nonzero)
def _nonzero(arithmetic: Arithmetic, x: Bounded) -> Any:
    return np.nonzero(_certain(x.astype(bool)))


def _certain(index: Any) -> Any:
    if not isinstance(index, Bounded):
        return index
    if not index.is_exact:
        cannot_follow("a selection by computed values that are too close to call", "Use np.where.")
    return index.value


def _gathered(x: Bounded, take: Function, keys: Sequence[Any]) -> Bounded:
    """An element is unknown if an index that picks it is: moving that index then picks another."""
    plain = [key.value if isinstance(key, Bounded) else key for key in keys]
    result = x.moved(lambda v: take(v, *plain))
    for i, key in enumerate(keys):
        if isinstance(key, Bounded) and not key.is_exact:
            if key.dtype == BOOL:
                _certain(key)
            places = np.arange(x.size).reshape(x.shape)
            other = np.where(key.bound > 0, np.where(key.value == 0, -1, 0), key.value)
            unsure = take(places, *plain) != take(places, *plain[:i], other, *plain[i + 1 :])
            bound = np.where(unsure, np.inf, result.bound)
            result = Bounded(x.arithmetic, result.value, bound).labelled(np.copy, result)
    return result


@rule("getitem")
def _getitem(arithmetic: Arithmetic, x: Bounded, key: Any) -> Bounded:
    return _gathered(x, lambda v, *keys: v[keys], key if isinstance(key, tuple) else [key])


@rule(np.take)
def _take(arithmetic: Arithmetic, x: Any, indices: Any, axis: Any = None, *, mode: Any = "raise") -> Bounded:
    return _gathered(arithmetic.wrap(x), lambda v, at: np.take(v, at, axis, mode=mode), [indices])


@rule(np.take_along_axis)
def _take_along_axis(arithmetic: Arithmetic, x: Any, indices: Any, axis: Any = -1) -> Bounded:
    return _gathered(arithmetic.wrap(x), lambda v, at: np.take_along_axis(v, at, axis), [indices])


def _lines_in_doubt(keys: Sequence[Bounded]) -> list[tuple[Any, ...]]:
    """A write at an index that is not sure may land anywhere along that index's axis."""
    unsure = [axis for axis, key in enumerate(keys) if not key.is_exact]
    if not unsure:
        return []
    in_doubt = np.asarray(sum(key.bound for key in keys)) > 0
    places = [np.broadcast_to(key.value, in_doubt.shape)[in_doubt] for key in keys]
    return [tuple(slice(None) if axis in unsure else each for axis, each in enumerate(places))]


@rule("setitem")
def _setitem(arithmetic: Arithmetic, x: Bounded, key: Any, given: Any) -> None:
    if isinstance(key, Bounded) and key.dtype == BOOL and key.shape == x.shape and not np.ndim(given):
        key, given = ..., where(arithmetic, key, given, x)
    keys, unknown = key if isinstance(key, tuple) else (key,), []
    if all(as_array(getattr(each, "value", each)).dtype.kind in "iu" for each in keys):
        unknown = _lines_in_doubt([arithmetic.wrap(each) for each in keys])
        key = tuple(getattr(each, "value", each) for each in keys)
    else:
        key = tuple(map(_certain, keys))
    new = astype(arithmetic, given, x.dtype)
    x.value[key], x.bound[key], x.has_slack = new.value, new.bound, False
    x.factors, x.is_dequantised = (), new.is_dequantised
    is_whole = len(keys) == 1 and keys[0] is ... and new.scaled is not None  # as by an in-place op
    x.scaled = as_array(np.broadcast_to(new.scaled, x.shape)) if is_whole else None
    for line in unknown:
        x.bound[line] = 1 if x.dtype == BOOL else np.inf
    if x.labels is not None or new.labels is not None:
        x.labels = x.all_labels()
        x.labels[key] = new.all_labels()


@rule(np.put_along_axis)
def _put_along_axis(arithmetic: Arithmetic, x: Any, indices: Any, values: Any, axis: Any) -> None:
    if not isinstance(x, Bounded):
        return np.put_along_axis(x, _certain(indices), np.asarray(values), axis)
    if axis is None:
        x[np.unravel_index(_certain(indices) % x.size, x.shape)] = values
        return
    key = list(np.indices(x.shape, sparse=True))
    key[axis] = indices
    x[tuple(key)] = values
