"""The mean that a norm subtracts from a row.

The norm divides what is left by its own size. So a mean that is one ULP off would turn a constant row into
ones, where it must give zeros.
"""

from math import prod

from labkit import dtypes
from labkit.dtypes import FLOAT32, FLOAT64
from labkit.layout import Shape
from labkit.spec.contract import Output
from labkit.spec.signature import parse_inputs
from labkit.trace.builtins import builtin
from labkit.trace.formula import Formula
from labkit.trace.nodes import Traced
from labkit.trace.reduced import COMMON, SCALED_SUM, SUM_SCALE, reduce
from labkit.trace.views import held_dtype

_UNLESS_COMMON = Formula(
    "centre",
    "isinf(common) ? mean : common",
    parse_inputs("mean common"),
    (FLOAT64,),
    lambda mean, _: mean,
    Output(),
)


def exact_mean(x: Traced, axes: Shape) -> Traced:
    """In one pass, and with the axes kept. That of equal elements is exactly their value."""
    length, dtype = prod(x.shape[axis] for axis in axes), held_dtype(x)
    if not length:
        return builtin("mean")(x, axes, keepdims=True)
    if dtype == FLOAT64:  # there is nothing wider to add in
        common = reduce(COMMON, x, axes, FLOAT64, True)
        return _UNLESS_COMMON(builtin("mean")(x, axes, keepdims=True), common)
    if dtype == FLOAT32:
        total = builtin("sum")(x, axes, keepdims=True, dtype=FLOAT64)
        return (total * (1 / length)).astype(FLOAT32)
    spare_bits = dtypes.finfo(FLOAT32).nmant - dtypes.finfo(dtype).nmant
    if length <= 2**spare_bits:  # float32 adds so many equal terms exactly
        return reduce(SCALED_SUM, x, axes, FLOAT32, True) / (length * SUM_SCALE)
    total = reduce(SCALED_SUM, x, axes, FLOAT64, True)
    return (total * (1 / (length * SUM_SCALE))).astype(FLOAT32)
