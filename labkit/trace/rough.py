"""Steps in float32 that use the approximate instructions, for results that end in 16 bits."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from labkit.dtypes import BFLOAT16, FLOAT16, DType, as_dtype, c_type
from labkit.spec.contract import Output
from labkit.trace.formula import Applied
from labkit.trace.nodes import Traced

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


def cheapest(builtin: Callable[..., Traced]) -> Callable[..., Traced]:
    """The built-in, in its rough form for a 16-bit operand: that result needs no more."""

    def step(x: Traced, **params: Any) -> Traced:
        result = builtin(x, **params)
        return rough(result, as_dtype(x.dtype)) if x.dtype in (FLOAT16, BFLOAT16) else result

    return step
