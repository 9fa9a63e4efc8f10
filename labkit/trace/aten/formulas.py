"""The steps that ATen's ops need, and that no built-in has. The budgets are those that CUDA documents."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import labkit as lk
from labkit.dtypes import FLOATS_BUT_FP8, INTEGERS, DType, c_type
from labkit.engine.headers import read
from labkit.spec.contract import Output
from labkit.spec.signature import parse_inputs
from labkit.spec.tolerance import Budget, with_tolerances
from labkit.trace.formula import Applied, Derivative, Formula
from labkit.trace.nodes import Traced, as_traced

Step = Callable[..., Traced]

_HEADER = read(Path(__file__).with_suffix(".cuh"))
_NUMBERS = (*INTEGERS, *FLOATS_BUT_FP8)
_ROUGH = Output(ulp=1024, atol=2.0**-126)  # in float32. A float16's ULP is 8192 of these


def rough(step: Traced, dtype: DType) -> Traced:
    """A step of exp, sigmoid, silu or gelu that stays in float32, but is computed as for a 16-bit `dtype`."""
    assert isinstance(step, Applied)
    assert step.formula.derivative
    formula = replace(
        step.formula,
        expression=step.formula.expression.replace("<Stored>", f"<{c_type(dtype)}>"),
        tolerance=_ROUGH,
        derivative=partial(step.formula.derivative, form=partial(rough, dtype=dtype)),
    )
    return replace(step, formula=formula)


def _step(
    name: str,
    expression: str,
    reference: Callable[..., Any],
    derivative: Derivative | None = None,
    *,
    inputs: str = "x y",
    dtypes: tuple[DType, ...] = FLOATS_BUT_FP8,
    ulp: Budget = 0,
) -> Step:
    tolerance = with_tolerances([Output()], ulp, 0)[0]
    formula = Formula(
        name,
        expression,
        parse_inputs(inputs),
        dtypes,
        reference,
        tolerance,
        header=_HEADER,
        derivative=derivative,
    )
    return lambda *operands: formula(*map(as_traced, operands))


def _function(name: str, reference: Callable[..., Any], ulp: int, slope: Step | None) -> Step:
    """One of C's. With no `slope` it is constant between its jumps."""
    return _step(name, f"{name}(x)", reference, lambda dy, x: slope and dy * slope(x), inputs="x", ulp=ulp)


def _erfc(x: np.ndarray) -> np.ndarray:
    return np.frompyfunc(math.erfc, 1, 1)(x[None]).astype(x.dtype)[0]


def _truncated_quotient(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.trunc(x / y) if np.result_type(x.dtype, y.dtype).kind == "f" else (x - np.fmod(x, y)) // y


def _bce(x: np.ndarray, target: np.ndarray) -> np.ndarray:
    return (target - 1) * np.maximum(np.log1p(-x), -100) - target * np.maximum(np.log(x), -100)


def _bce_derivative(dy: Traced, x: Traced, target: Traced) -> tuple[Traced, Traced]:
    return dy * (x - target) / lk.maximum((1 - x) * x, 1e-12), dy * (lk.log1p(-x) - lk.log(x))


def _atan2_derivative(dy: Traced, x: Traced, y: Traced) -> tuple[Traced, Traced]:
    square = x * x + y * y
    share = lk.where(square == 0, 0, dy / square)
    return share * y, -share * x


FUNCTIONS: dict[str, Step] = {
    name: _function(name, reference, ulp, slope)
    for name, reference, ulp, slope in (
        ("exp2", np.exp2, 2, lambda x: FUNCTIONS["exp2"](x) * math.log(2)),
        ("expm1", np.expm1, 1, lambda x: lk.exp(x)),
        ("log2", np.log2, 1, lambda x: 1 / (x * math.log(2))),
        ("log10", np.log10, 2, lambda x: 1 / (x * math.log(10))),
        ("erfc", _erfc, 5, lambda x: -2 / math.sqrt(math.pi) * lk.exp(-x * x)),
        ("tan", np.tan, 4, lambda x: 1 + FUNCTIONS["tan"](x) * FUNCTIONS["tan"](x)),
        ("asin", np.arcsin, 2, lambda x: lk.rsqrt(1 - x * x)),
        ("acos", np.arccos, 2, lambda x: -lk.rsqrt(1 - x * x)),
        ("atan", np.arctan, 2, lambda x: 1 / (1 + x * x)),
        ("sinh", np.sinh, 3, lambda x: FUNCTIONS["cosh"](x)),
        ("cosh", np.cosh, 2, lambda x: FUNCTIONS["sinh"](x)),
        ("asinh", np.arcsinh, 3, lambda x: lk.rsqrt(x * x + 1)),
        ("acosh", np.arccosh, 4, lambda x: lk.rsqrt(x * x - 1)),
        ("atanh", np.arctanh, 3, lambda x: 1 / (1 - x * x)),
        ("floor", np.floor, 0, None),
        ("ceil", np.ceil, 0, None),
        ("trunc", np.trunc, 0, None),
    )
}
atan2 = _step("atan2", "atan2(x, y)", np.arctan2, _atan2_derivative, ulp=3)
bce = _step("bce", "binary_cross_entropy(x, y)", _bce, _bce_derivative, ulp="auto")

_division = partial(_step, dtypes=_NUMBERS)
trunc_divide = _division(
    "trunc_divide", "truncated_quotient(x, y)", _truncated_quotient, lambda dy, x, y: (None, None)
)
floor_divide = _division(
    "floor_divide", "floored_quotient(x, y)", np.floor_divide, lambda dy, x, y: (None, None)
)
fmod = _division(
    "fmod", "truncated_remainder(x, y)", np.fmod, lambda dy, x, y: (dy, -dy * trunc_divide(x, y))
)
remainder = _division(
    "remainder", "floored_remainder(x, y)", np.remainder, lambda dy, x, y: (dy, -dy * floor_divide(x, y))
)


def _shared_derivative(dy: Traced, x: Traced, y: Traced) -> tuple[Traced, Traced]:
    return shared_divide(dy, y), -shared_divide(dy, y) * shared_divide(x, y)


# These two compute in float32 alone.
shared_divide: Step = _step("divide", "shared_quotient(x, y)", np.divide, _shared_derivative, ulp=2)
divide_by_number: Step = _step(
    "divide", "quotient_by_number(x, y)", np.divide, lambda dy, x, y: (divide_by_number(dy, y), None), ulp=1
)

detach = _step("detach", "x", lambda x: x, lambda dy, x: None, inputs="x:choice")
# A write that autograd does not see: the gradient goes on to the old value.
overwrite = _step("overwrite", "y", lambda x, y: y, lambda dy, x, y: (dy, None), inputs="x:like y:choice")
