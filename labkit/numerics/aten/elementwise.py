"""Rules for ATen's pointwise ops, each written as PyTorch documents it."""

from functools import partial
from math import pi, sqrt
from typing import Any

import numpy as np

from labkit.frameworks.aten import scaled
from labkit.numerics.aten.table import RULES, aten, rule
from labkit.numerics.bounds.bounded import Bounded
from labkit.numerics.bounds.elementwise import smooth
from labkit.numerics.bounds.rounding import rounded

Operand = Any  # a Bounded or a number

_UFUNCS: dict[str, Any] = {
    **{name: getattr(np, name) for name in ("abs", "sign", "floor", "ceil", "trunc", "sqrt", "sin", "cos")},
    **{name: getattr(np, name) for name in ("isnan", "isinf", "isneginf", "isposinf", "signbit", "hypot")},
    **{name: getattr(np, name) for name in ("maximum", "minimum", "fmax", "fmin", "logaddexp", "copysign")},
    **{f"logical_{name}": getattr(np, f"logical_{name}") for name in ("and", "or", "xor", "not")},
    **{f"bitwise_{name}": getattr(np, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    **dict.fromkeys(("lshift", "bitwise_left_shift"), np.left_shift),
    **dict.fromkeys(("rshift", "bitwise_right_shift"), np.right_shift),
    "neg": np.negative,
    "mul": np.multiply,
    "sgn": np.sign,
    "atan2": np.arctan2,
    "floor_divide": np.floor_divide,
}
_SMOOTH = (
    *("exp", "expm1", "log", "log10", "log1p", "erf", "erfc", "erfinv", "lgamma"),
    *("tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)
COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_CUBIC = 0.044715  # of GELU's approximation


def held(number: Operand, like: Bounded) -> Operand:
    """PyTorch converts a number to the tensor's dtype before it adds, compares or stores it."""
    return rounded(like.arithmetic.wrap(float(number))) if like.is_float and _is_number(number) else number


def _is_number(x: Operand) -> bool:
    return isinstance(x, int | float)


def _compared(ufunc: np.ufunc, x: Bounded, y: Operand) -> Any:
    limit = held(y, x)
    if not (_is_number(y) and x.is_float and np.isinf(limit.bound)):
        return ufunc(x, limit)
    # Beyond the dtype's range. A kernel has the number itself, or what it overflows to.
    wide, narrow = ufunc(x, y), ufunc(x, float(x.arithmetic.stored.type(y)))
    return Bounded(x.arithmetic, wide.value, (wide.bound + narrow.bound > 0) | (wide.value != narrow.value))


RULES.update(_UFUNCS)
RULES.update({name: partial(smooth, aten(name), name=name) for name in _SMOOTH})
RULES.update({name: partial(_compared, ufunc) for name, ufunc in COMPARISONS.items()})
exp, erf, tanh = RULES["exp"], RULES["erf"], RULES["tanh"]


def _term(y: Operand, alpha: float, like: Operand) -> Operand:
    if not isinstance(like, Bounded):
        return scaled(y, alpha)
    return held(y, like) if alpha == 1 else rounded(held(y, like) * held(alpha, like))


def sigmoid(x: Operand) -> Any:
    return 1 / (1 + exp(-x))


def softplus(x: Bounded, beta: float = 1, threshold: float = 20) -> Any:
    product = scaled(x, beta)
    return np.where(
        product > threshold, x, scaled(np.log(1 + exp(np.minimum(product, threshold + 1))), 1 / beta)
    )


def log_sigmoid(x: Bounded) -> Any:
    return np.minimum(x, 0) - np.log(1 + exp(-abs(x)))


def xlogy(x: Operand, y: Operand) -> Any:
    if isinstance(x, Bounded) and isinstance(y, Bounded) and np.array_equal(x.value, y.value):
        # As in an entropy, which has no pole at 0.
        least = np.minimum(x.value, 0)
        return smooth(lambda p: aten("xlogy")(*[np.maximum(p, least)] * 2), x)
    return np.where((x == 0) & ~np.isnan(y), 0, x * np.log(y))


@rule("clamp")
def _clamp(x: Bounded, min: Operand = None, max: Operand = None) -> Any:
    return np.clip(x, held(min, x), held(max, x))


@rule("div")
def _div(x: Operand, y: Operand, *, rounding_mode: str | None = None) -> Any:
    return (
        {None: np.positive, "floor": np.floor, "trunc": np.trunc}[rounding_mode](x / y)
        if rounding_mode
        else x / y
    )


@rule("pow")
def _pow(x: Operand, y: Operand) -> Any:
    if _is_number(y) and y in (2, 3):
        return np.square(x) if y == 2 else rounded(np.square(x)) * x
    return np.power(x, y)


@rule("gelu")
def _gelu(x: Bounded, *, approximate: str = "none") -> Any:
    return 0.5 * x * (1 + (erf(x * sqrt(0.5)) if approximate == "none" else _gelu_tanh(x)))


def _gelu_tanh(x: Bounded) -> Any:
    return tanh(sqrt(2 / pi) * (x + _CUBIC * x * np.square(x)))


@rule("gelu_backward")
def _gelu_backward(dy: Bounded, x: Bounded, *, approximate: str = "none") -> Any:
    if approximate == "none":
        return dy * (0.5 * (1 + erf(x * sqrt(0.5))) + x * exp(-0.5 * np.square(x)) / sqrt(2 * pi))
    t, slope = _gelu_tanh(x), sqrt(2 / pi) * (1 + 3 * _CUBIC * np.square(x))
    return dy * (0.5 * (1 + t) + 0.5 * x * (1 - t * t) * slope)


@rule("silu_backward")
def _silu_backward(dy: Bounded, x: Bounded) -> Any:
    s = sigmoid(x)
    return dy * s * (1 + x * (1 - s))


@rule("elu")
def _elu(x: Bounded, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    below = exp(scaled(np.minimum(x, 0), input_scale)) - 1
    return np.where(x > 0, scaled(x, scale), scaled(below, alpha * scale))


@rule("glu")
def _glu(x: Bounded, dim: int = -1) -> Any:
    value, gate = np.split(x, 2, dim)
    return value * sigmoid(gate)


@rule("glu_backward")
def _glu_backward(dy: Bounded, x: Bounded, dim: int) -> Any:
    value, gate = np.split(x, 2, dim)
    s = rounded(sigmoid(gate))
    return np.concatenate([dy * s, dy * value * s * (1 - s)], dim)


@rule("log_sigmoid_backward")
def _log_sigmoid_backward(dy: Bounded, x: Bounded, buffer: Bounded) -> Any:
    power = rounded(exp(-abs(x)))  # PyTorch's CPU kernel stores it
    return dy * np.where(x < 0, 1, power) / (1 + power)


@rule("lerp")
def _lerp(start: Bounded, end: Bounded, weight: Operand) -> Any:
    return start + weight * (end - start)


@rule("nan_to_num")
def _nan_to_num(x: Bounded, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Any:
    largest = float(np.nextafter(x.arithmetic.stored.type(np.inf), x.arithmetic.stored.type(0)))
    posinf, neginf = largest if posinf is None else posinf, -largest if neginf is None else neginf
    return np.nan_to_num(x, nan=nan or 0, posinf=posinf, neginf=neginf)


def _shrink_backward(dy: Bounded, x: Bounded, limit: float) -> Any:
    return np.where(abs(x) <= held(limit, x), 0, dy)


def _elu_backward(dy: Bounded, alpha: float, scale: float, by: float, is_result: bool, x: Bounded) -> Any:
    below = x + alpha * scale if is_result else scaled(exp(scaled(np.minimum(x, 0), by)), alpha * scale)
    return dy * np.where(x > 0, scale, scaled(below, by))


def _mish_backward(dy: Bounded, x: Bounded) -> Any:
    t = tanh(softplus(x))
    return dy * (t + x * sigmoid(x) * (1 - t * t))


def _softplus_backward(dy: Bounded, x: Bounded, beta: float, threshold: float) -> Any:
    return dy * np.where(scaled(x, beta) > threshold, 1, sigmoid(scaled(x, beta)))


def _logit(x: Bounded, eps: float | None = None) -> Any:
    x = x if eps is None or eps < 0 else _clamp(x, eps, 1 - eps)
    return np.log(rounded(x / rounded(1 - x)))


RULES.update(
    add=lambda x, y, alpha=1: x + _term(y, alpha, x),
    sub=lambda x, y, alpha=1: x - _term(y, alpha, x),
    rsub=lambda x, y, alpha=1: _term(y, 1, x) - _term(x, alpha, x),
    addcmul=lambda x, a, b, value=1: x + scaled(a * b, value),
    addcdiv=lambda x, a, b, value=1: x + scaled(a / b, value),
    reciprocal=lambda x: 1 / x,
    rsqrt=lambda x: 1 / rounded(np.sqrt(x)),
    remainder=lambda x, y: x - y * np.floor(x / y) if x.is_float else np.remainder(x, y),
    fmod=lambda x, y: x - y * np.trunc(x / y),
    round=lambda x, decimals=0: np.round(x, decimals),
    hardtanh=lambda x, least=-1, most=1: _clamp(x, least, most),
    clamp_min=lambda x, min: _clamp(x, min=min),
    clamp_max=lambda x, max: _clamp(x, max=max),
    xlogy=xlogy,
    sigmoid=sigmoid,
    softplus=softplus,
    log_sigmoid_forward=lambda x: (log_sigmoid(x), x),
    logit=_logit,
    frac=lambda x: x - np.trunc(x),
    hardshrink=lambda x, limit=0.5: _shrink_backward(x, x, limit),
    softshrink=lambda x, limit=0.5: x - _clamp(x, -limit, limit),
    elu_backward=_elu_backward,
    mish_backward=_mish_backward,
    softplus_backward=_softplus_backward,
    hardtanh_backward=lambda dy, x, min, max: np.where((x <= held(min, x)) | (x >= held(max, x)), 0, dy),
    hardsigmoid_backward=lambda dy, x: np.where(abs(x) < 3, dy / 6, 0),
    hardswish_backward=lambda dy, x: np.where(x <= -3, 0, np.where(x < 3, dy * (x / 3 + 0.5), dy)),
    leaky_relu_backward=lambda dy, x, slope, is_result: np.where(x > 0, dy, dy * slope),
    _prelu_kernel_backward=lambda dy, x, w: (np.where(x > 0, dy, dy * w), np.where(x > 0, 0, dy * x)),
    hardshrink_backward=_shrink_backward,
    softshrink_backward=_shrink_backward,
    relu=lambda x: np.maximum(x, 0),
    leaky_relu=lambda x, negative_slope=0.01: np.where(x > 0, x, x * negative_slope),
    _prelu_kernel=lambda x, weight: np.where(x > 0, x, x * weight),
    celu=lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    silu=lambda x: x / (1 + exp(-x)),
    mish=lambda x: x * tanh(softplus(x)),
    hardsigmoid=lambda x: np.clip(x + 3, 0, 6) / 6,
    hardswish=lambda x: x * np.clip(x + 3, 0, 6) / 6,
    threshold=lambda x, threshold, value: np.where(x <= held(threshold, x), value, x),
    threshold_backward=lambda dy, x, threshold: np.where(x <= held(threshold, x), 0, dy),
    sigmoid_backward=lambda dy, y: dy * rounded(1 - y) * y,
    tanh_backward=lambda dy, y: dy * (1 - rounded(y * y)),
)
