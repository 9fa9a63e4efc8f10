"""ATen's reductions and norms."""

from collections.abc import Callable, Sequence
from math import inf, prod
from typing import Any

import labkit as lk
from labkit.dtypes import as_dtype
from labkit.errors import TraceError
from labkit.frameworks.aten import affine
from labkit.layout import Shape
from labkit.trace.aten.derivatives import with_derivative
from labkit.trace.aten.formulas import Step
from labkit.trace.aten.pointwise import power
from labkit.trace.aten.values import converted, detached, expanded, full, stored
from labkit.trace.backward import differentiating
from labkit.trace.centring import exact_mean
from labkit.trace.formula import widened
from labkit.trace.nodes import Traced
from labkit.trace.reduced import as_axes, indices

Dim = int | Sequence[int] | None
Weight = Traced | None


def axes_of(x: Traced, dim: Dim) -> Shape:
    """To PyTorch, an empty list is all of them."""
    listed = (dim,) if isinstance(dim, int) else tuple(dim or ())
    return as_axes("dim", listed if listed and x.ndim else None, x.ndim)


def _length(x: Traced, axes: Shape) -> int:
    return prod(x.shape[axis] for axis in axes)


def along(reduction: Callable[..., Any]) -> Step:
    return lambda x, dim=None, keepdim=False, dtype=None: reduction(x, axes_of(x, dim), keepdims=keepdim)


def total(x: Traced, dim: Dim = None, keepdim: bool = False, *, dtype: Any = None) -> Traced:
    """Integers are not widened first, as narrow terms are quicker."""
    wanted = dtype or (x.dtype if x.kind == "f" else "int64")
    return lk.sum(x, axes_of(x, dim), keepdims=keepdim, dtype=wanted)


def truth(reduction: Callable[..., Any]) -> Step:
    """`any` and `all` alone take an empty list as no axes."""
    return lambda x, dim=None, keepdim=False: reduction(
        x, () if dim == [] else axes_of(x, dim), keepdims=keepdim
    )


def extreme(pick: Callable[..., Any], find: Callable[..., Any]) -> Callable[..., Any]:
    def rule(x: Traced, dim: int | None = None, keepdim: bool = False) -> Any:
        if dim is None:
            return pick(x)
        value, axes = pick(x, dim, keepdims=keepdim), axes_of(x, dim)
        if differentiating.get() and x.kind == "f":  # of equals, only the one that is found gets a gradient
            is_found = indices(x, axes) == find(x, dim, keepdims=True)
            value = lk.sum(lk.where(is_found, x, 0), axes, keepdims=keepdim)
        return value, find(x, dim, keepdims=keepdim)

    return rule


def _root(x: Traced, degree: float) -> Traced:
    """As in PyTorch, a norm of 0 has no slope."""
    return lk.where(x == 0, 0 if degree > 0 else inf, power(lk.where(x == 0, 1, x), 1 / degree))


def _wide(x: Traced) -> Traced:
    if x.kind != "f":
        raise TypeError(f"it takes floats, not {x.dtype}")
    return converted(x, widened(as_dtype(x.dtype)))


def var_mean(
    x: Traced, dim: Dim = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Traced, Traced]:
    axes, wide = axes_of(x, dim), _wide(x)
    centred = wide - lk.mean(wide, axes, keepdims=True)
    freedom = max(_length(x, axes) - (1 if correction is None else correction), 0)
    variance = lk.sum(centred * centred, axes, keepdims=keepdim) / freedom
    return converted(variance, as_dtype(x.dtype)), lk.mean(x, axes, keepdims=keepdim)


def std_mean(*args: Any, **keywords: Any) -> tuple[Traced, Traced]:
    variance, mean = var_mean(*args, **keywords)
    return _root(variance, 2), mean


def vector_norm(
    x: Traced, ord: float | None = 2, dim: Dim = None, keepdim: bool = False, *, dtype: Any = None
) -> Traced:
    axes, degree = axes_of(x, dim), 2 if ord is None else ord
    if abs(degree) == inf:
        return (lk.max if degree > 0 else lk.min)(abs(x), axes, keepdims=keepdim)
    if degree == 0:
        return lk.sum(x != 0, axes, keepdims=keepdim)
    powers = lk.sum(power(x if degree == 2 else abs(x), degree), axes, keepdims=keepdim)
    return powers if degree == 1 else _root(powers, degree)


def logsumexp(x: Traced, dim: Dim, keepdim: bool = False) -> Traced:
    axes = axes_of(x, dim)
    if not _length(x, axes):
        return lk.log(lk.sum(x, axes, keepdims=keepdim))
    shift = detached(lk.max(x, axes, keepdims=True))
    logarithm = lk.log(lk.sum(lk.exp(x - shift), axes, keepdims=keepdim))
    top = shift.with_unit_axes(logarithm.shape)
    return lk.where(abs(top) == inf, top, logarithm + top)


def _moments(x: Traced, axes: Shape, eps: float) -> tuple[Traced, Traced]:
    """The mean, and the reciprocal of the deviation."""
    wide = _wide(x)
    mean = with_derivative(exact_mean(x, axes), lambda dy, x: dy / _length(x, axes), x)
    centred = wide - mean
    return mean, lk.rsqrt(lk.mean(centred * centred, axes, keepdims=True) + eps)


def _require_shape(shape: Shape, *vectors: Weight) -> None:
    if others := [x.shape for x in vectors if x is not None and x.shape != shape]:
        raise ValueError(f"A norm's weights must have the shape {shape}, not {others[0]}.")


def layer_norm(x: Traced, shape: Sequence[int], weight: Weight, bias: Weight, eps: float) -> tuple[Any, ...]:
    shape, dtype = tuple(shape), as_dtype(x.dtype)
    if not shape or x.shape[-len(shape) :] != shape:
        raise ValueError(f"layer_norm over {shape} cannot take an input of shape {x.shape}.")
    _require_shape(shape, weight, bias)
    x = stored(x)  # a mean of 16-bit values is quicker
    mean, scale = _moments(x, tuple(range(x.ndim - len(shape), x.ndim)), eps)
    if len(shape) == 1 and differentiating.get():  # the built-in's derivative takes fewer passes
        weight = full(shape, 1, dtype) if weight is None else weight
        normed = lk.layer_norm(x, weight, full(shape, 0, dtype) if bias is None else bias, eps=eps)
    else:
        normed = affine((_wide(x) - mean) * scale, weight, bias)
    return tuple(converted(each, dtype) for each in (normed, mean, scale))


def group_norm(
    x: Traced, weight: Weight, bias: Weight, batch: int, channels: int, area: int, groups: int, eps: float
) -> tuple[Traced, ...]:
    _require_shape((channels,), weight, bias)
    grouped = x.reshape(batch, groups, channels // groups, area)
    mean, scale = _moments(grouped, (2, 3), eps)
    # One for each image, so that their gradients' sums over the area share a kernel.
    each = (*grouped.shape[:3], 1)
    weight, bias = (None if v is None else expanded(v.reshape(each[1:]), each) for v in (weight, bias))
    normed = affine(_wide(grouped) - mean, scale if weight is None else scale * weight, bias)
    results = normed.reshape(x.shape), mean.reshape(batch, groups), scale.reshape(batch, groups)
    return tuple(converted(each, as_dtype(x.dtype)) for each in results)


def batch_norm(
    x: Traced,
    weight: Weight,
    bias: Weight,
    running_mean: Weight,
    running_var: Weight,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Traced, ...]:
    vectors, dtype = (weight, bias, running_mean, running_var), as_dtype(x.dtype)
    _require_shape(x.shape[1:2], *vectors)
    weight, bias, mean, variance = (None if v is None else v.expanded([1], x.ndim) for v in vectors)
    if not training and mean is not None and variance is not None:
        mean, scale = detached(mean), lk.rsqrt(detached(variance) + eps)
        saved = [full((0,), 0, dtype)] * 2
    elif mean is None and variance is None:
        mean, scale = _moments(x, (0, *range(2, x.ndim)), eps)
        saved = [each.with_unit_axes(x.shape[1:2]) for each in (mean, scale)]
    else:
        raise TraceError("in training mode it writes to the running statistics")
    return tuple(converted(each, dtype) for each in (affine((_wide(x) - mean) * scale, weight, bias), *saved))
