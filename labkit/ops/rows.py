"""Softmax, the norms and cross-entropy: chains of other ops, with no kernel of their own."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import nan, prod
from numbers import Integral, Real
from typing import Any

import numpy as np

from labkit.api.declare import fuse, redefined
from labkit.api.op import Op
from labkit.ops import reductions as over
from labkit.ops.functions import exp, log, rsqrt
from labkit.ops.selection import where
from labkit.spec.call import Params
from labkit.trace.backward import differentiating
from labkit.trace.centring import exact_mean
from labkit.trace.formula import Derivative
from labkit.trace.nodes import Traced, positions
from labkit.trace.reduced import as_axes
from labkit.trace.refusals import untraceable
from labkit.trace.rough import cheapest

_exp = cheapest(exp)
_centre = fuse(
    lambda x: exact_mean(x, (x.ndim - 1,)),
    wide=True,
    name="centre",
    derivative=lambda dy, x: dy / x.shape[-1],
)


def _softmax(x: Traced, axis: Any = -1) -> Traced:
    """`exp(x)`, scaled to add up to 1 along `axis`.

    A row that is all -inf, or that holds +inf or NaN, gives NaN.
    """
    weights = _exp(_less_its_max("softmax", x, axis))
    return weights * (1 / over.sum(weights, axis, keepdims=True))


def _log_softmax(x: Traced, axis: Any = -1) -> Traced:
    """The logarithm of the softmax along `axis`.

    A row that is all -inf, or that holds +inf or NaN, gives NaN.
    """
    shifted = _less_its_max("log_softmax", x, axis)
    return shifted - log(over.sum(_exp(shifted), axis, keepdims=True))


def _rms_norm(x: Traced, weight: Traced, *, eps: float = 1e-5) -> Traced:
    """`x / sqrt(mean(x * x) + eps) * weight`, along the last axis, which `weight` must match."""
    _require_norm("rms_norm", x, eps, weight=weight)
    return (x * _scale(x, eps) * weight).astype(np.dtype(x.dtype))


def _layer_norm(x: Traced, weight: Traced, bias: Traced, *, eps: float = 1e-5) -> Traced:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, along the last axis.

    The variance is taken about the mean, in a pass of its own. A constant row gives exactly `bias`, at any
    width and magnitude, unless `eps` is 0. For that, the mean adds in float64 wherever float32 might not be
    exact. A norm that you write with `lk.mean` has no such guarantee.
    """
    _require_norm("layer_norm", x, eps, weight=weight, bias=bias)
    centred = x - _centre(x)
    return (centred * _scale(centred, eps) * weight + bias).astype(np.dtype(x.dtype))


def _cross_entropy(logits: Traced, target: Traced, *, ignore_index: int = -100) -> Traced:
    """The cross-entropy loss of each row of `logits`.

    The classes are the last axis, whereas PyTorch's are the second. A row whose target is `ignore_index` has
    a loss and a gradient of 0, whatever it holds. Any other target that is not a class gives NaN.
    """
    _require_targets(logits, target, ignore_index)
    top = over.max(logits, -1, keepdims=True)
    total = over.sum(_exp(logits - top), -1)
    picked = over.sum(where(_is_target(logits, target), logits, 0), -1)
    return _of_classes(log(total) + (over.max(logits, -1) - picked), logits, target, ignore_index)


# Their steps' derivatives would also do, in more passes and with a cancelling term for each shift.


def _softmax_derivative(dy: Traced, x: Traced, axis: Any) -> Traced:
    y = softmax(x, axis)
    return y * (dy - over.sum(dy * y, axis, keepdims=True))


def _log_softmax_derivative(dy: Traced, x: Traced, axis: Any) -> Traced:
    return dy - softmax(x, axis) * over.sum(dy, axis, keepdims=True)


def _rms_norm_derivative(dy: Traced, x: Traced, weight: Traced, *, eps: float) -> tuple[Traced, Traced]:
    scale, weighted = _scale(x, eps), dy * weight
    normed = x * scale
    return (weighted - normed * (_row_mean(weighted * x) * scale)) * scale, dy * normed


def _layer_norm_derivative(
    dy: Traced, x: Traced, weight: Traced, bias: Traced, *, eps: float
) -> tuple[Traced, Traced, Traced]:
    centred = x - _centre(x)
    scale, weighted = _scale(centred, eps), dy * weight
    normed = centred * scale
    dx = weighted - _row_mean(weighted) - normed * (_row_mean(weighted * centred) * scale)
    return dx * scale, dy * normed, dy


def _cross_entropy_derivative(
    dy: Traced, logits: Traced, target: Traced, *, ignore_index: int
) -> tuple[Traced, None]:
    scale = _of_classes(dy, logits, target, ignore_index)[..., None]
    is_ignored = (target == int(ignore_index))[..., None]  # such a row may hold anything, and 0 * NaN is NaN
    if differentiating.get():  # a second derivative goes back through the softmax
        logits = where(is_ignored, 0, logits)
    chances = softmax(logits)
    return where(is_ignored, 0, where(_is_target(logits, target), chances - 1, chances) * scale), None


def _row_mean(x: Traced) -> Traced:
    return over.mean(x, -1, keepdims=True)


def _scale(x: Traced, eps: float) -> Traced:
    return rsqrt(_row_mean(x * x) + float(eps))


def _is_target(logits: Traced, target: Traced) -> Traced:
    classes = positions(logits.shape[-1])
    return classes == target.astype(np.dtype(classes.dtype))[..., None]


def _of_classes(value: Traced, logits: Traced, target: Traced, ignore_index: int) -> Traced:
    """0 for an ignored target, and NaN for any other that is no class."""
    is_class = (target >= 0) & (target < logits.shape[-1])
    return where(target == int(ignore_index), 0, where(is_class, value, nan))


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


def _declare(
    function: Callable[..., Traced],
    inputs: str,
    reference: Callable[..., Any],
    derivative: Derivative,
    varied: Sequence[Params] = (),
) -> Op:
    name = function.__name__.removeprefix("_")
    chain = fuse(
        function, wide=True, name=name, inputs=inputs, reference=reference, ulp="auto", derivative=derivative
    )
    return redefined(chain, parameters=replace(chain.definition.parameters, varied=varied))


_EPS = [{"eps": 0.25}]  # large enough to show in 16 bits
_IGNORED = [{"ignore_index": -1}, {"ignore_index": 1}]  # no class, and a class

softmax = _declare(_softmax, "x[..., d]", _softmax_reference, _softmax_derivative)
log_softmax = _declare(_log_softmax, "x[..., d]", _log_softmax_reference, _log_softmax_derivative)
rms_norm = _declare(_rms_norm, "x[..., d] weight[d]", _rms_norm_reference, _rms_norm_derivative, _EPS)
layer_norm = _declare(
    _layer_norm, "x[..., d] weight[d] bias[d]", _layer_norm_reference, _layer_norm_derivative, _EPS
)
cross_entropy = _declare(
    _cross_entropy,
    "logits[..., d] target[...]:index(d, ignore=-100)",
    _cross_entropy_reference,
    _cross_entropy_derivative,
    _IGNORED,
)
