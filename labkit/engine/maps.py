"""From positions to offsets: the counterpart of Map in loads.cuh."""

from collections.abc import Sequence
from typing import TypeAlias

from labkit.engine.headers import divisor_words
from labkit.layout import ceil_div

Dims: TypeAlias = tuple[tuple[int, int], ...]  # (extent, stride), from the innermost


def merged(dims: Sequence[tuple]) -> tuple:
    """Join neighbours that every stride runs straight through. A dimension is (extent, *strides)."""
    result = [dims[0]]
    for extent, *strides in dims[1:]:
        inner, *inner_strides = result[-1]
        if strides == [inner * stride for stride in inner_strides]:
            result[-1] = (inner * extent, *inner_strides)
        else:
            result.append((extent, *strides))
    return tuple(result)


def map_words(base: int, advance: int, dims: Dims, bits: int) -> list[int]:
    """A Map of loads.cuh."""
    words, inside, covered = [base, advance], 1, 0
    for extent, stride in dims:
        words += [*divisor_words(inside, bits), ceil_div(1 << 16, inside), stride - covered]
        inside, covered = inside * extent, extent * stride
    return words
