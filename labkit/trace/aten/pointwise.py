"""ATen's pointwise ops. At a kink, each chooses its branch so that the gradient is PyTorch's.

A branch that is not taken still gets a cotangent of 0, so its argument is kept where its slope is finite.
"""

from math import inf

import labkit as lk
from labkit import dtypes
from labkit.dtypes import BFLOAT16, FLOAT32, as_dtype
from labkit.frameworks.aten import scaled
from labkit.trace.aten import formulas
from labkit.trace.aten.derivatives import with_derivative
from labkit.trace.aten.formulas import FUNCTIONS, Step
from labkit.trace.aten.values import Operand, filled, held, stored
from labkit.trace.formula import widened
from labkit.trace.nodes import Traced
from labkit.trace.rough import cheapest, rough

_POWERS: dict[float, Step] = {
    0: lambda x: filled(x, 1),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: lk.sqrt(x),
    -0.5: lambda x: lk.rsqrt(x),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}
_DIVISIONS = {"floor": formulas.floor_divide, "trunc": formulas.trunc_divide}


def power(x: Operand, y: Operand) -> Traced:
    if isinstance(y, Traced) or y not in _POWERS:
        return lk.power(x, y)
    return with_derivative(_POWERS[y](x), lambda dy, x: dy * (y * power(x, y - 1)) if y else None, x)


def divide(x: Operand, y: Operand, *, rounding_mode: str | None = None) -> Traced:
    if rounding_mode:
        return _DIVISIONS[rounding_mode](x, y)
    if not isinstance(x, Traced) or widened(as_dtype(x.dtype)) != FLOAT32:
        return x / y
    if not isinstance(y, Traced):
        return formulas.divide_by_number(x, y) if 2.0**-126 <= abs(y) < 2.0**126 else x / y
    is_shared = y.shape[-1:] in ((), (1,)) and x.shape[-1:] not in ((), (1,))
    return formulas.shared_divide(x, y) if is_shared else x / y


def exp(x: Traced) -> Traced:
    source = x.step.name if x.step else ""
    if source == "log_softmax" and x.dtype == FLOAT32:  # whose own rounding costs as much as the short form's
        return rough(lk.exp(x), BFLOAT16)
    # The compiler finds sum(exp(x - max(x))) by its built-ins.
    return lk.exp(x) if source == "subtract" else cheapest(lk.exp)(x)


def to_whole(name: str) -> Step:
    return lambda x: FUNCTIONS[name](x) if x.kind == "f" else x


def sign(x: Traced) -> Traced:
    return x if x.kind == "b" else (x > 0).astype(x.dtype) - (x < 0)


def _flat_at_nan(x: Traced) -> Traced:
    return with_derivative(x, lambda dy, x: lk.where(lk.isnan(x), 0, dy), x)


def clamp(x: Traced, min: Operand = None, max: Operand = None) -> Traced:
    return lk.clip(x, *(None if limit is None else held(limit, x) for limit in (min, max)))


def relu(x: Traced) -> Traced:
    return with_derivative(lk.maximum(x, 0), lambda dy, x: lk.where(x <= 0, 0, dy), x)


def threshold(x: Traced, threshold: float, value: float) -> Traced:
    return lk.where(x <= held(threshold, x), held(value, x), x)


def hardtanh(x: Traced, min_val: float = -1, max_val: float = 1) -> Traced:
    return lk.where(x >= held(max_val, x), held(max_val, x), threshold(x, min_val, min_val))


def hardsigmoid(x: Traced) -> Traced:
    return lk.where(x <= -3, 0, lk.where(x >= 3, 1, (_flat_at_nan(x) + 3) * (1 / 6)))


def leaky_relu(x: Traced, negative_slope: float = 0.01) -> Traced:
    return lk.where(x > 0, x, x * negative_slope)


def elu(x: Traced, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Traced:
    below = FUNCTIONS["expm1"](scaled(lk.where(x > 0, 0, x), input_scale))
    return lk.where(x > 0, scaled(x, scale), scaled(below, alpha * scale))


def softplus(x: Traced, beta: float = 1, threshold: float = 20) -> Traced:
    product = scaled(x, beta)
    is_linear = product > threshold
    return lk.where(is_linear, x, scaled(lk.log1p(lk.exp(lk.where(is_linear, 0, product))), 1 / beta))


def log_sigmoid(x: Traced) -> Traced:
    result = lk.minimum(x, 0) - lk.log1p(lk.exp(-abs(x)))
    return with_derivative(result, lambda dy, x: dy * lk.sigmoid(-x), x)


def logaddexp(x: Traced, y: Traced) -> Traced:
    total = lk.maximum(x, y) + lk.log1p(lk.exp(lk.where(x == y, 0, -abs(x - y))))  # equal infinities too
    return with_derivative(total, lambda dy, x, y: (dy * lk.sigmoid(x - y), dy * lk.sigmoid(y - x)), x, y)


def xlogy(x: Traced, y: Traced) -> Traced:
    return x * lk.log(lk.where((x == 0) & ((y <= 0) | (y == inf)), 1, y))


def nan_to_num(x: Traced, nan: Operand = None, posinf: Operand = None, neginf: Operand = None) -> Traced:
    if x.kind != "f":
        return x
    largest = float(dtypes.finfo(as_dtype(x.dtype)).max)
    above = held(largest if posinf is None else posinf, x)
    below = held(-largest if neginf is None else neginf, x)
    x = stored(x)  # or what overflows 16 bits would only do so afterwards
    return lk.where(lk.isnan(x), held(nan or 0, x), lk.where(x == inf, above, lk.where(x == -inf, below, x)))
