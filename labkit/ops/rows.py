"""Softmax, the norms and cross-entropy: chains of other ops, with no kernel of their own."""

from collections.abc import Callable
from math import nan, prod
from numbers import Integral, Real
from typing import Any

import numpy as np

from labkit.graph.declare import fuse
from labkit.graph.nodes import Traced, positions, untraceable
from labkit.graph.op import Op
from labkit.graph.reduced import as_axes
from labkit.ops import reductions as over
from labkit.ops.functions import exp, log, rsqrt
from labkit.ops.selection import where


def _softmax(x: Traced, axis: Any = -1) -> Traced:
    """exp(x), scaled to add up to 1 along `axis`. A row that is all -inf gives NaN."""
    weights = exp(_less_its_max("softmax", x, axis))
    return weights * (1 / over.sum(weights, axis, keepdims=True))


def _log_softmax(x: Traced, axis: Any = -1) -> Traced:
    """The logarithm of the softmax along `axis`."""
    shifted = _less_its_max("log_softmax", x, axis)
    return shifted - log(over.sum(exp(shifted), axis, keepdims=True))


def _rms_norm(x: Traced, weight: Traced, *, eps: float = 1e-5) -> Traced:
    """x over the root of its mean square along the last axis, times `weight`. The result has x's dtype."""
    _require_norm("rms_norm", x, eps, weight=weight)
    scale = rsqrt(over.mean(x * x, -1, keepdims=True) + float(eps))
    return (x * scale * weight).astype(np.dtype(x.dtype))


def _layer_norm(x: Traced, weight: Traced, bias: Traced, *, eps: float = 1e-5) -> Traced:
    """x with mean 0 and variance 1 along the last axis, times `weight`, plus `bias`, in x's dtype."""
    _require_norm("layer_norm", x, eps, weight=weight, bias=bias)
    centred = x - over.mean(x, -1, keepdims=True)
    scale = rsqrt(over.mean(centred * centred, -1, keepdims=True) + float(eps))
    return (centred * scale * weight + bias).astype(np.dtype(x.dtype))


def _cross_entropy(logits: Traced, target: Traced, *, ignore_index: int = -100) -> Traced:
    """A loss for each row of `logits`: 0 where the target is `ignore_index`, NaN where it is no class."""
    _require_targets(logits, target, ignore_index)
    classes = positions(logits.shape[-1])
    top = over.max(logits, -1, keepdims=True)
    total = over.sum(exp(logits - top), -1)
    picked = over.sum(where(classes == target.astype(np.dtype(classes.dtype))[..., None], logits, 0), -1)
    loss = log(total) + (over.max(logits, -1) - picked)
    is_class = (target >= 0) & (target < logits.shape[-1])
    return where(target == int(ignore_index), 0, where(is_class, loss, nan))


def _less_its_max(name: str, x: Traced, axis: Any) -> Traced:
    _require_floats(name, x)
    is_empty = not prod(x.shape[each] for each in as_axes(name, axis, x.ndim))
    return x if is_empty else x - over.max(x, axis, keepdims=True)


def _require_floats(name: str, x: Traced) -> None:
    if x.kind != "f" or x.is_weak:
        given = "a number" if x.is_weak else x.dtype
        raise TypeError(f"{name} takes an array of floats, not {given}. Cast it with astype.")


def _require_norm(name: str, x: Traced, eps: Any, **vectors: Traced) -> None:
    _require_floats(name, x)
    if isinstance(eps, Traced):
        raise untraceable(f"{name}: eps must be known at tracing. Make it keyword-only, as in f(x, *, eps).")
    if isinstance(eps, bool) or not isinstance(eps, Real) or not float(eps) >= 0:
        raise ValueError(f"{name}: eps must be a number, 0 or more, not {eps!r}.")
    for label, vector in vectors.items():
        _require_floats(name, vector)
        if not x.ndim or vector.shape != x.shape[-1:]:
            raise ValueError(
                f"{name}: {label} must be as long as the last axis of x, {x.shape}, "
                f"but has shape {vector.shape}."
            )


def _require_targets(logits: Traced, target: Traced, ignore_index: Any) -> None:
    _require_floats("cross_entropy", logits)
    if isinstance(ignore_index, bool) or not isinstance(ignore_index, Integral):
        raise TypeError(f"cross_entropy: ignore_index must be an integer, not {ignore_index!r}.")
    if logits.shape[-1:] == (0,):
        raise ValueError(
            f"cross_entropy: logits of shape {logits.shape} have no elements in a row, so no classes."
        )
    if not logits.ndim or target.shape != logits.shape[:-1]:
        raise ValueError(
            f"cross_entropy: the classes are the last axis of the logits, {logits.shape}, so the target must "
            f"have shape {logits.shape[:-1]}, not {target.shape}."
        )


def _softmax_reference(x: Any, axis: Any) -> Any:
    weights = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return weights / weights.sum(axis, keepdims=True)


def _log_softmax_reference(x: Any, axis: Any) -> Any:
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def _rms_norm_reference(x: Any, weight: Any, *, eps: float) -> Any:
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight


def _layer_norm_reference(x: Any, weight: Any, bias: Any, *, eps: float) -> Any:
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps) * weight + bias


def _cross_entropy_reference(logits: Any, target: Any, *, ignore_index: int) -> Any:
    target = np.asarray(target)
    is_class = (target >= 0) & (target < logits.shape[-1])
    columns = np.where(is_class, target, 0).astype(np.int64)[..., None]
    loss = -np.take_along_axis(_log_softmax_reference(logits, -1), columns, -1)[..., 0]
    return np.where(target == ignore_index, 0, np.where(is_class, loss, nan))


def _declare(function: Callable[..., Traced], inputs: str, reference: Callable[..., Any]) -> Op:
    name = function.__name__.removeprefix("_")
    return fuse(function, wide=True, name=name, inputs=inputs, reference=reference, ulp="auto")


softmax = _declare(_softmax, "x[..., d]", _softmax_reference)
log_softmax = _declare(_log_softmax, "x[..., d]", _log_softmax_reference)
rms_norm = _declare(_rms_norm, "x[..., d] weight[d]", _rms_norm_reference)
layer_norm = _declare(_layer_norm, "x[..., d] weight[d] bias[d]", _layer_norm_reference)
cross_entropy = _declare(
    _cross_entropy, "logits[..., d] target[...]:index(d, ignore=-100)", _cross_entropy_reference
)
