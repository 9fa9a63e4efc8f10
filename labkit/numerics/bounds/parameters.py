"""A float parameter, which a kernel may hold in float32. That shows where it cancels, as in 1 - beta."""

import operator
from collections.abc import Callable
from math import isfinite
from typing import Any, Self

import numpy as np

from labkit.dtypes import FLOAT32
from labkit.numerics.bounds.bounded import Arithmetic, Bounded, BoundedFloat


def in_float32(value: Any) -> Any:
    """Anything but a float that float32 can hold is left as it is."""
    fits = isinstance(value, float) and abs(value) < float(np.finfo(FLOAT32).max)
    return float(np.float32(value)) if fits else value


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
    """It is a float to Python, and keeps a bound through arithmetic with other numbers."""

    arithmetic: Arithmetic

    def __new__(cls, arithmetic: Arithmetic, value: float, bound: float = 0) -> Self:
        self = super().__new__(cls, value)
        self.arithmetic = arithmetic
        self.bound = bound + abs(in_float32(value) - value) if isfinite(value) else 0
        return self

    def computed(self, value: Any, ufunc: np.ufunc, operands: Any) -> Any:
        if not isinstance(value, float):
            return value
        bounded = ufunc(*(self.arithmetic.wrap(x if isinstance(x, float) else float(x)) for x in operands))
        return Parameter(self.arithmetic, float(value), float(bounded.bound + abs(bounded.value - value)))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        if any(isinstance(x, Bounded) for x in (*inputs, *keywords.get("out", ()))):
            return NotImplemented
        plain = (float(x) if isinstance(x, Parameter) else x for x in inputs)
        return self.computed(getattr(ufunc, method)(*plain, **keywords), ufunc, inputs)

    def __neg__(self) -> "Parameter":
        return Parameter(self.arithmetic, -float(self), self.bound)

    __add__ = __radd__ = _operator(operator.add, np.add)
    __mul__ = __rmul__ = _operator(operator.mul, np.multiply)
    __sub__, __rsub__ = _operator(operator.sub, np.subtract), _operator(operator.sub, np.subtract, True)
    __truediv__ = _operator(operator.truediv, np.divide)
    __rtruediv__ = _operator(operator.truediv, np.divide, True)
    __pow__ = _operator(operator.pow, np.power)  # type: ignore[assignment]
    __rpow__ = _operator(operator.pow, np.power, True)  # type: ignore[assignment]
