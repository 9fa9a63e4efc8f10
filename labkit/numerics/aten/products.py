"""Rules for products, convolutions and averages. One serves them all: the same op on absolute values."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from labkit.frameworks.aten import scaled
from labkit.numerics.aten.table import RULES, along_channels, aten, rule
from labkit.numerics.bounds.bounded import Bounded
from labkit.numerics.bounds.products import contracted
from labkit.numerics.bounds.rounding import rounded
from labkit.numerics.bounds.sums import finite_sizes, summed, unordered_loss

# Each result adds a few elements of the first argument, with weights that are not negative.
_AVERAGES = (
    *(f"avg_pool{rank}d{way}" for rank in (2, 3) for way in ("", "_backward")),
    *(f"_adaptive_avg_pool{rank}d{way}" for rank in (2, 3) for way in ("", "_backward")),
    *(f"{kind}{rank}d_backward" for rank in (1, 2, 3) for kind in ("reflection_pad", "replication_pad")),
    *(
        f"{kind}{rank}d_backward"
        for rank in (1, 2, 3)
        for kind in ("upsample_nearest", "_upsample_nearest_exact")
    ),
    *("col2im", "unfold_backward"),
)

rule("mm", "bmm", "mv", "dot", "vdot")(np.matmul)


def _with_start(start: Bounded, product: Bounded, count: int) -> Bounded:
    """A kernel may add the terms to `start` one by one, or round their sum first."""
    arithmetic, product = product.arithmetic, rounded(product)
    own = finite_sizes(start.value)
    size, loss = own + finite_sizes(product.value), unordered_loss(arithmetic, start.value, own, count)
    return summed(arithmetic, start.value + product.value, size, start.slack + product.slack, loss)


@rule("addmm", "baddbmm", "addmv")
def _addmm(start: Bounded, a: Bounded, b: Bounded, *, beta: float = 1, alpha: float = 1) -> Any:
    product = scaled(a @ b, alpha)
    return _with_start(scaled(start, beta), product, a.shape[-1]) if beta else product


@rule("convolution")
def _convolution(x: Bounded, weight: Bounded, bias: Bounded | None, *settings: Any) -> Any:
    groups = settings[-1]
    count = x.shape[1] // groups * prod(weight.shape[2:])
    convolve = aten("convolution")
    product = contracted(x.arithmetic, lambda a, b: convolve(a, b, None, *settings), [x, weight], count)
    _, padding, _, is_transposed, *_ = settings
    if (is_transposed or any(padding)) and not (is_finite := np.isfinite(weight.value)).all():
        # A kernel may multiply such a weight by the zeros of the padding, or skip those.
        reached = convolve(np.ones((1, *x.shape[1:])), 1.0 * ~is_finite, None, *settings)
        product[:, reached.any((0, *range(2, x.ndim)))] = Bounded(x.arithmetic, np.nan, np.inf)
    return product if bias is None else _with_start(along_channels(bias, x.ndim), product, count)


@rule("convolution_backward")
def _convolution_backward(dy: Bounded, x: Bounded, weight: Bounded, bias_shape: Any, *rest: Any) -> Any:
    *settings, wanted = rest
    backward, dx, dweight = aten("convolution_backward"), None, None
    if wanted[0]:
        dx = contracted(
            x.arithmetic,
            lambda a, b: backward(a, x, b, bias_shape, *settings, [True, False, False])[0],
            [dy, weight],
            dy.shape[1] // settings[-1] * prod(weight.shape[2:]),
        )
    if wanted[1]:
        dweight = contracted(
            x.arithmetic,
            lambda a, b: backward(a, b, weight, bias_shape, *settings, [False, True, False])[1],
            [dy, x],
            len(dy) * prod(dy.shape[2:]),
        )
    return dx, dweight, dy.sum((0, *range(2, dy.ndim))) if wanted[2] else None


def _average(name: str, x: Bounded, *args: Any) -> Any:
    def function(values: np.ndarray) -> Any:
        return aten(name)(values, *args)

    return contracted(x.arithmetic, function, [x], _terms(name, x, args))


def _terms(name: str, x: Bounded, args: Sequence[Any]) -> int:
    """At least as many as one result has."""
    if name.startswith("avg_pool"):
        kernel = args[name.endswith("backward")]
        return prod(np.broadcast_to(kernel, int(name[len("avg_pool")])).tolist())
    results = aten(name)(x, *args).size
    return 8 * (x.size // max(results, 1) + 1)  # windows may overlap, along each of three axes


RULES.update({name: partial(_average, name) for name in _AVERAGES})
