"""Rules for ATen's reductions and scans that add or multiply."""

from math import inf
from typing import Any

import numpy as np

from labkit.numerics.aten.elementwise import RULES, exp
from labkit.numerics.aten.table import aten, axes_of, rule
from labkit.numerics.bounds.bounded import Bounded
from labkit.numerics.bounds.elementwise import monotone
from labkit.numerics.bounds.rounding import rounded

_REDUCTIONS = {
    "sum": np.sum,
    "nansum": np.nansum,
    "mean": np.mean,
    "prod": np.prod,
    "any": np.any,
    "all": np.all,
}


def _reduction(function: Any) -> Any:
    return lambda x, dim=None, keepdim=False: function(x, axes_of(x, dim), keepdims=keepdim)


def _scan(function: Any) -> Any:
    return lambda x, dim: function(x, dim) if x.ndim else x


RULES.update({name: _reduction(function) for name, function in _REDUCTIONS.items()})
RULES.update(amax=_reduction(np.max), amin=_reduction(np.min))
RULES.update(cumsum=_scan(np.cumsum), cumprod=_scan(np.cumprod), trace=np.trace)
RULES.update(count_nonzero=_reduction(np.count_nonzero))


@rule("var")
def _var(x: Bounded, dim: Any = None, *, correction: float | None = None, keepdim: bool = False) -> Any:
    return np.var(x, axes_of(x, dim), ddof=1 if correction is None else correction, keepdims=keepdim)


@rule("std")
def _std(*args: Any, **keywords: Any) -> Any:
    return np.sqrt(_var(*args, **keywords))


@rule("var_mean")
def _var_mean(x: Bounded, dim: Any = None, *, keepdim: bool = False, **correction: Any) -> Any:
    return _var(x, dim, keepdim=keepdim, **correction), RULES["mean"](x, dim, keepdim)


@rule("std_mean")
def _std_mean(*args: Any, **keywords: Any) -> Any:
    variance, mean = _var_mean(*args, **keywords)
    return np.sqrt(variance), mean


@rule("linalg_vector_norm")
def _vector_norm(x: Bounded, ord: float = 2, dim: Any = None, keepdim: bool = False) -> Any:
    if ord in (inf, -inf):
        return RULES["amax" if ord > 0 else "amin"](abs(x), dim, keepdim)
    if ord in (0, 1):
        return RULES["sum"](abs(x) if ord else (x != 0).astype(float), dim, keepdim)
    total = RULES["sum"](RULES["pow"](abs(x), ord), dim, keepdim)
    return np.sqrt(total) if ord == 2 else total ** (1 / ord)


@rule("norm")
def _norm(x: Bounded, ord: float | None = 2, dim: Any = None, keepdim: bool = False) -> Any:
    return _vector_norm(x, 2 if ord is None else ord, dim, keepdim)


@rule("aminmax")
def _aminmax(x: Bounded, *, dim: int | None = None, keepdim: bool = False) -> Any:
    return RULES["amin"](x, dim, keepdim), RULES["amax"](x, dim, keepdim)


@rule("logsumexp")
def _logsumexp(x: Bounded, dim: Any, keepdim: bool = False) -> Any:
    """What PyTorch's steps lose, one by one, and how far it rises and falls with its terms."""
    axes, exact = axes_of(x, dim), x.arithmetic.exact(x.value)
    top = np.max(exact, axes, keepdims=True, initial=-inf)
    top = np.where(np.isfinite(top), top, 0)
    total = rounded(exp(rounded(exact - top))).sum(axes, keepdims=True)
    own = rounded(np.log(rounded(total))) + top
    inherited = monotone(lambda terms: aten("logsumexp")(terms, axes, True), [x]).bound
    result = Bounded(x.arithmetic, own.value, own.bound + inherited, True)
    return result if keepdim else result.squeeze(axes)


@rule("logcumsumexp", "_logcumsumexp")
def _logcumsumexp(x: Bounded, dim: int) -> Any:
    """No result moves further than the terms do, and each step of the scan rounds the result so far."""
    arithmetic, value = x.arithmetic, aten("logcumsumexp")(x, dim)
    size = np.maximum.accumulate(np.where(np.isfinite(value), 1 + np.abs(value), 0), dim)
    steps = np.ones(x.shape).cumsum(dim)
    return arithmetic.step(
        value, np.maximum.accumulate(x.slack, dim) + arithmetic.eps * np.sqrt(steps) * size
    )


def _shifted(x: Bounded, dim: int) -> Any:
    return x - np.max(x, axes_of(x, dim), keepdims=True, initial=-inf)


@rule("_softmax")
def _softmax(x: Bounded, dim: int, half_to_float: bool = False) -> Any:
    powers = exp(_shifted(x, dim))
    return powers / powers.sum(axes_of(x, dim), keepdims=True)


@rule("_safe_softmax")
def _safe_softmax(x: Bounded, dim: int, dtype: Any = None) -> Any:
    return np.where(np.all(x == -inf, dim, keepdims=True), 0, _softmax(x, dim))


@rule("_log_softmax")
def _log_softmax(x: Bounded, dim: int, half_to_float: bool = False) -> Any:
    shifted = _shifted(x, dim)
    total = exp(shifted).sum(axes_of(x, dim), keepdims=True)
    return shifted - rounded(np.log(rounded(total)))  # as PyTorch's CPU kernel does


@rule("_softmax_backward_data")
def _softmax_backward(dy: Bounded, y: Bounded, dim: int, input_dtype: Any) -> Any:
    product = dy * y
    product = rounded(product)  # as PyTorch's CUDA kernel does
    return product - y * product.sum(axes_of(y, dim), keepdims=True)


@rule("_log_softmax_backward_data")
def _log_softmax_backward(dy: Bounded, y: Bounded, dim: int, input_dtype: Any) -> Any:
    return dy - exp(y) * dy.sum(axes_of(y, dim), keepdims=True)
