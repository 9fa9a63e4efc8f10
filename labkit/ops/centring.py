"""The mean that a norm subtracts from a row.

The norm divides what is left by its own size. So a mean that is one ULP off would turn a constant row into
ones, where it must give zeros.
"""

from labkit import dtypes
from labkit.api.declare import elementwise, fuse
from labkit.dtypes import FLOAT32, FLOAT64, DType, as_dtype
from labkit.ops import reductions as over
from labkit.trace.formula import Computed, stored_dtype
from labkit.trace.nodes import Traced, without_new_axes
from labkit.trace.reduced import COMMON, SCALED_SUM, SUM_SCALE, reduce

_unless_common = elementwise(
    "centre",
    "isinf(common) ? mean : common",
    inputs="mean common",
    dtypes="float64",
    reference=lambda mean, _: mean,
)


def _centre(x: Traced) -> Traced:
    """The mean along the last axis, in one pass. That of equal elements is exactly their value."""
    length, last, dtype = x.shape[-1], (x.ndim - 1,), _held_in(x)
    if not length:
        return over.mean(x, -1, keepdims=True)
    if dtype == FLOAT64:  # there is nothing wider to add in
        common = reduce(COMMON, x, last, FLOAT64, True)
        return _unless_common(over.mean(x, -1, keepdims=True), common)
    if dtype == FLOAT32:
        total = over.sum(x, -1, keepdims=True, dtype=FLOAT64)
        return (total * (1 / length)).astype(FLOAT32)
    spare_bits = dtypes.finfo(FLOAT32).nmant - dtypes.finfo(dtype).nmant
    if length <= 2**spare_bits:  # float32 adds so many equal terms exactly
        return reduce(SCALED_SUM, x, last, FLOAT32, True) / (length * SUM_SCALE)
    total = reduce(SCALED_SUM, x, last, FLOAT64, True)
    return (total * (1 / (length * SUM_SCALE))).astype(FLOAT32)


def _held_in(x: Traced) -> DType:
    """A 16-bit step of a wide chain is held in float32."""
    source = without_new_axes(x)
    return stored_dtype(source) if isinstance(source, Computed) else as_dtype(x.dtype)


centre = fuse(_centre, wide=True, name="centre", derivative=lambda dy, x: dy / x.shape[-1])
