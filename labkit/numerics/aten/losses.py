"""Rules for the losses that PyTorch has as single ops."""

from typing import Any

import numpy as np

from labkit.frameworks.aten import MEAN, NO_REDUCTION
from labkit.numerics.aten.elementwise import held, log_sigmoid
from labkit.numerics.aten.table import RULES, rule
from labkit.numerics.bounds.bounded import Bounded
from labkit.numerics.bounds.rounding import rounded

_LEAST_VARIANCE = 1e-12  # by which the gradient of a binary cross-entropy divides
Weight = Bounded | None


def _reduced(losses: Any, reduction: int, weight: Weight = None) -> Any:
    losses = losses if weight is None else rounded(losses) * weight
    if reduction == NO_REDUCTION:
        return losses
    return rounded(losses).mean() if reduction == MEAN else rounded(losses).sum()


@rule("mse_loss")
def _mse(x: Bounded, target: Bounded, reduction: int = MEAN) -> Any:
    return _reduced(np.square(rounded(x - target)), reduction)


@rule("huber_loss")
def _huber(x: Bounded, target: Bounded, reduction: int = MEAN, delta: float = 1) -> Any:
    return _reduced(_huber_terms(x, target, delta), reduction)


@rule("smooth_l1_loss")
def _smooth_l1(x: Bounded, target: Bounded, reduction: int = MEAN, beta: float = 1) -> Any:
    return _reduced(rounded(_huber_terms(x, target, beta)) / beta if beta else abs(x - target), reduction)


def _huber_terms(x: Bounded, target: Bounded, delta: float) -> Any:
    apart = abs(rounded(x - target))
    return np.where(apart < delta, 0.5 * np.square(apart), delta * rounded(apart - 0.5 * delta))


def _spread(dy: Bounded, slopes: Any, reduction: int) -> Any:
    """The gradient of losses that are `_reduced`."""
    return slopes * (rounded(dy * held(1 / max(slopes.size, 1), dy)) if reduction == MEAN else dy)


@rule("mse_loss_backward")
def _mse_backward(dy: Bounded, x: Bounded, target: Bounded, reduction: int) -> Any:
    return _spread(dy, rounded(2 * rounded(x - target)), reduction)


@rule("huber_loss_backward")
def _huber_backward(dy: Bounded, x: Bounded, target: Bounded, reduction: int, delta: float) -> Any:
    return _spread(dy, rounded(RULES["clamp"](rounded(x - target), -delta, delta)), reduction)


@rule("smooth_l1_loss_backward")
def _smooth_l1_backward(dy: Bounded, x: Bounded, target: Bounded, reduction: int, beta: float) -> Any:
    if not beta:
        return _spread(dy, np.sign(x - target), reduction)
    return rounded(_huber_backward(dy, x, target, reduction, beta)) / held(beta, x)


@rule("binary_cross_entropy_backward")
def _bce_backward(
    dy: Bounded, x: Bounded, target: Bounded, weight: Weight = None, reduction: int = MEAN
) -> Any:
    slopes = rounded(rounded(x - target) / np.maximum(rounded(rounded(1 - x) * x), _LEAST_VARIANCE))
    return _spread(dy, slopes if weight is None else rounded(slopes * weight), reduction)


@rule("binary_cross_entropy")
def _bce(x: Bounded, target: Bounded, weight: Weight = None, reduction: int = MEAN) -> Any:
    yes, no = (rounded(np.maximum(np.log(chance), -100)) for chance in (x, 1 - x))
    return _reduced(rounded(rounded(target - 1) * no) - rounded(target * yes), reduction, weight)


@rule("binary_cross_entropy_with_logits")
def _bce_with_logits(
    x: Bounded, target: Bounded, weight: Weight = None, pos_weight: Weight = None, reduction: int = MEAN
) -> Any:
    logarithm = rounded(log_sigmoid(x))
    if pos_weight is not None:
        logarithm = rounded(logarithm * rounded(rounded(rounded(pos_weight - 1) * target) + 1))
    return _reduced(rounded(rounded(1 - target) * x) - logarithm, reduction, weight)


def _targets(x: Bounded, target: Bounded, weight: Weight, ignore_index: int) -> tuple[int, Any, Any, Any]:
    """The axis of the classes. Then for each target whether it counts, its class, and its weight."""
    axis, counts = min(x.ndim - 1, 1), target != ignore_index
    classes = np.where(counts, target, 0)
    weights = counts.astype(float) if weight is None else np.where(counts, weight[classes], 0)
    return axis, counts, np.expand_dims(classes, axis), weights


@rule("nll_loss_forward", "nll_loss2d_forward")
def _nll(x: Bounded, target: Bounded, weight: Weight, reduction: int, ignore_index: int) -> Any:
    axis, counts, classes, weights = _targets(x, target, weight, ignore_index)
    picked = -RULES["gather"](x, axis, classes).squeeze(axis)
    losses = np.where(counts, picked if weight is None else rounded(picked * weights), 0)
    total = counts.sum().astype(float) if weight is None else weights.sum()
    if reduction == NO_REDUCTION:
        return losses, total
    return rounded(losses.sum()) / rounded(total) if reduction == MEAN else losses.sum(), total


@rule("nll_loss_backward", "nll_loss2d_backward")
def _nll_backward(dy: Bounded, x: Bounded, target: Bounded, weight: Weight, *rest: Any) -> Any:
    reduction, ignore_index, total = rest
    axis, counts, classes, weights = _targets(x, target, weight, ignore_index)
    share = rounded(dy / total) if reduction == MEAN else dy
    dx = np.zeros_like(x)
    np.put_along_axis(dx, classes, np.expand_dims(np.where(counts, -share * weights, 0), axis), axis)
    return dx
