"""Steps in float32 that use the approximate instructions, for results that end in 16 bits."""

from dataclasses import replace
from functools import partial

from labkit.dtypes import DType, c_type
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
