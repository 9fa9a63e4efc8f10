"""What the reference of a long case would cost in memory, found before that is spent."""

import tracemalloc
from dataclasses import replace
from math import prod

import numpy as np

from labkit.cases.case import ArraySpec, with_data
from labkit.reference.oracle import Oracle

_SHORT = 512
_MOST_BYTES = 1 << 31


def is_too_costly(oracle: Oracle) -> bool:
    """A reference may build all pairs along a dimension, as attention does. Two short calls show that."""
    longest = max((size for x in oracle.case.arrays for size in x.shape), default=0)
    try:
        short, twice = (max(1, _peak_bytes(oracle, longest, size)) for size in (_SHORT, 2 * _SHORT))
    except Exception:  # the real call will say why
        return False
    return bool(twice * (twice / short) ** np.log2(longest / (2 * _SHORT)) > _MOST_BYTES)


def _peak_bytes(oracle: Oracle, longest: int, size: int) -> int:
    """With the longest dimension at `size`, and those that follow from it in proportion."""
    arrays = oracle.case.arrays
    base = min((n for n in map(prod, oracle.call.sizes.values()) if n > 2 * _SHORT), default=longest)
    shapes = [tuple(n - n // (base - 16) * (base - size) for n in x.shape) for x in arrays]
    specs = [ArraySpec(x.dtype, shape) for x, shape in zip(arrays, shapes, strict=True)]
    small = Oracle(oracle.op, replace(oracle.case, operands=with_data(oracle.case, specs), out="dense"))
    ones = [np.ones(x.shape, x.dtype) for x in specs]
    was_tracing = tracemalloc.is_tracing()
    tracemalloc.start()
    try:
        tracemalloc.reset_peak()
        before = tracemalloc.get_traced_memory()[0]
        small.unrounded(ones, small.case.params)
        return tracemalloc.get_traced_memory()[1] - before
    finally:
        if not was_tracing:
            tracemalloc.stop()
