"""Rules for layer, group and batch norm, and their gradients."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from labkit.frameworks.aten import affine
from labkit.numerics.aten.table import along_channels, rule
from labkit.numerics.bounds.bounded import Bounded
from labkit.numerics.bounds.rounding import rounded

Axes = tuple[int, ...]
Weight = Bounded | None


def _statistics(x: Bounded, axes: Axes) -> tuple[Any, Any, Any]:
    """The mean, the deviations from it, and the variance."""
    mean = x.mean(axes, keepdims=True)
    centred = x - mean
    return mean, centred, np.square(centred).mean(axes, keepdims=True)


def _input_gradient(weighted: Any, normed: Any, rstd: Any, axes: Axes) -> Any:
    along = (weighted * normed).mean(axes, keepdims=True)
    return (weighted - weighted.mean(axes, keepdims=True) - normed * along) * rstd


def _affine_gradients(dy: Bounded, normed: Any, axes: Axes, wanted: Sequence[bool]) -> tuple[Any, Any]:
    return (dy * normed).sum(axes) if wanted[1] else None, dy.sum(axes) if wanted[2] else None


def _per_channel(x: Bounded, *values: Weight) -> list[Any]:
    return [None if each is None else along_channels(each, x.ndim) for each in values]


def _all_but_channels(x: Bounded) -> Axes:
    return 0, *range(2, x.ndim)


@rule("native_layer_norm")
def _layer_norm(x: Bounded, shape: Sequence[int], weight: Weight, bias: Weight, eps: float) -> Any:
    mean, centred, variance = _statistics(x, tuple(range(-len(shape), 0)))
    rstd = 1 / np.sqrt(variance + eps)
    return affine(centred * rstd, weight, bias), mean, rstd


@rule("native_layer_norm_backward")
def _layer_norm_backward(
    dy: Bounded, x: Bounded, shape: Any, mean: Any, rstd: Any, weight: Weight, bias: Weight, wanted: Any
) -> Any:
    normed = (x - mean) * rstd
    dx = _input_gradient(affine(dy, weight, None), normed, rstd, tuple(range(-len(shape), 0)))
    return dx, *_affine_gradients(dy, normed, tuple(range(x.ndim - len(shape))), wanted)


@rule("native_group_norm")
def _group_norm(
    x: Bounded, weight: Weight, bias: Weight, n: int, channels: int, area: int, groups: int, eps: float
) -> Any:
    grouped = x.reshape(n, groups, channels // groups * area)
    mean, _, variance = _statistics(grouped, (2,))
    rstd = 1 / np.sqrt(variance + eps)
    # PyTorch's CUDA kernel stores the statistics before it uses them.
    normed = ((grouped - rounded(mean)) * rounded(rstd)).reshape(x.shape)
    return affine(normed, *_per_channel(x, weight, bias)), mean[..., 0], rstd[..., 0]


@rule("native_group_norm_backward")
def _group_norm_backward(dy: Bounded, x: Bounded, mean: Any, rstd: Any, weight: Weight, *rest: Any) -> Any:
    n, channels, area, groups, wanted = rest
    shape, rstd = (n, groups, channels // groups * area), rstd[..., None]
    normed = (x.reshape(shape) - mean[..., None]) * rstd
    weighted = affine(dy, *_per_channel(x, weight, None)).reshape(shape)
    dx = _input_gradient(weighted, normed, rstd, (2,)).reshape(x.shape)
    return dx, *_affine_gradients(dy, normed.reshape(x.shape), _all_but_channels(x), wanted)


@rule("native_batch_norm")
def _batch_norm(
    x: Bounded, weight: Weight, bias: Weight, running_mean: Any, running_var: Any, *rest: Any
) -> Any:
    training, momentum, eps = rest
    if training:
        mean, _, variance = _statistics(x, _all_but_channels(x))
    else:
        mean, variance = _per_channel(x, running_mean, running_var)
    rstd = 1 / np.sqrt(rounded(variance) + eps)
    if training and running_mean is not None:
        count = np.float64(prod(x.shape) // x.shape[1])
        unbiased = variance * (count / (count - 1))
        running_mean[...] = (1 - momentum) * running_mean + momentum * mean.reshape(-1)
        running_var[...] = (1 - momentum) * running_var + momentum * unbiased.reshape(-1)
    # PyTorch's CPU kernel stores them first. It scales x and the mean apart, so they never cancel.
    normed = (x + -rounded(mean)) * rounded(rstd)
    return affine(normed, *_per_channel(x, weight, bias)), mean.reshape(-1), rstd.reshape(-1)


@rule("native_batch_norm_backward")
def _batch_norm_backward(dy: Bounded, x: Bounded, weight: Weight, _mean: Any, _var: Any, *rest: Any) -> Any:
    """The forward rule saves its statistics in eval mode too."""
    mean, rstd, training, _, wanted = rest
    weight, mean, rstd = _per_channel(x, weight, mean, rstd)
    normed, weighted, axes = (x - mean) * rstd, affine(dy, weight, None), _all_but_channels(x)
    dx = _input_gradient(weighted, normed, rstd, axes) if training else weighted * rstd
    return dx, *_affine_gradients(dy, normed, axes, wanted)
