"""A float parameter, which a kernel may hold in float32. That shows where it cancels, as in 1 - beta."""

import operator
from collections.abc import Callable
from math import isfinite
from typing import Any, Self

import numpy as np

from labkit.dtypes import FLOAT32
from labkit.numerics.bounds.bounded import Arithmetic, Bounded, BoundedFloat

_LARGEST = float(np.finfo(FLOAT32).max)


def as_held(arithmetic: Arithmetic, value: Any, bias: int = 0) -> Any:
    """A parameter with its floats, also those in a tuple such as Adam's betas, as Parameters."""
    if type(value) in (tuple, list):
        return type(value)(as_held(arithmetic, x, bias) for x in value)
    return Parameter(arithmetic, value, 0, bias) if isinstance(value, float) else value


def has_floats(value: Any) -> bool:
    return any(map(has_floats, value)) if type(value) in (tuple, list) else isinstance(value, float)


def _operator(
    plain: Callable[..., Any], ufunc: np.ufunc, is_reflected: bool = False
) -> Callable[["Parameter", Any], Any]:
    def apply(self: "Parameter", other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        operands = (other, self) if is_reflected else (self, other)
        return self.computed(plain(*map(float, operands)), ufunc, operands)

    return apply


class Parameter(BoundedFloat):
    """It is a float to Python, and keeps a bound through arithmetic with other numbers.

    math.sqrt and plain arrays lose that bound. So with a `bias` of 1 or -1 it has none, and is itself rounded
    and moved to that end of each step's bound.
    """

    arithmetic: Arithmetic
    bias: int

    def __new__(cls, arithmetic: Arithmetic, value: float, bound: float, bias: int) -> Self:
        held = float(np.float32(value)) if abs(value) < _LARGEST else value
        self = super().__new__(cls, held + bias * bound if bias and held != value else value)
        self.arithmetic, self.bias = arithmetic, bias
        self.bound = bound + abs(held - value) if isfinite(value) and not bias else 0
        return self

    def computed(self, value: Any, ufunc: np.ufunc, operands: Any) -> Any:
        if not isinstance(value, float) or not isfinite(value):
            return value
        bounded = ufunc(*(self.arithmetic.wrap(x if isinstance(x, float) else float(x)) for x in operands))
        bound = float(bounded.bound + abs(bounded.value - value))
        return Parameter(self.arithmetic, float(value), bound, self.bias)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        if any(isinstance(x, Bounded) for x in (*inputs, *keywords.get("out", ()))):
            return NotImplemented
        plain = (float(x) if isinstance(x, Parameter) else x for x in inputs)
        return self.computed(getattr(ufunc, method)(*plain, **keywords), ufunc, inputs)

    def __neg__(self) -> "Parameter":
        return Parameter(self.arithmetic, -float(self), self.bound, self.bias)

    __add__ = __radd__ = _operator(operator.add, np.add)
    __mul__ = __rmul__ = _operator(operator.mul, np.multiply)
    __sub__, __rsub__ = _operator(operator.sub, np.subtract), _operator(operator.sub, np.subtract, True)
    __truediv__ = _operator(operator.truediv, np.divide)
    __rtruediv__ = _operator(operator.truediv, np.divide, True)
    __pow__ = _operator(operator.pow, np.power)  # type: ignore[assignment]
    __rpow__ = _operator(operator.pow, np.power, True)  # type: ignore[assignment]
