"""The grid, block and shared memory of a launch, held to CUDA's limits on both back ends."""

import math
import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, SupportsIndex

from labkit.errors import LaunchError

Dim3 = tuple[int, int, int]
Extent = SupportsIndex | Sequence[SupportsIndex]  # a grid or a block, as it is given

_MAX_GRID, _MAX_BLOCK = (2**31 - 1, 65535, 65535), (1024, 1024, 64)
_MAX_THREADS, _MAX_SHARED_BYTES = 1024, 227 * 1024


class Geometry(NamedTuple):
    grid: Dim3
    block: Dim3
    shared_bytes: int
    threads: int  # in a block
    is_empty: bool


def parse_geometry(index: Any) -> Geometry:
    """From what stands in `kernel[grid, block]` or `kernel[grid, block, shared_bytes]`."""
    if not isinstance(index, tuple) or len(index) not in (2, 3):
        raise TypeError(
            "Launch a kernel as kernel[grid, block](...) or kernel[grid, block, shared_bytes](...)."
        )
    if type(index[0]) is type(index[1]) is type(index[-1]) is int:
        return _remembered(index)
    return _parse(index)


def _parse(index: tuple[Any, ...]) -> Geometry:
    grid, block = _dimensions("grid", index[0], _MAX_GRID), _dimensions("block", index[1], _MAX_BLOCK)
    if (threads := math.prod(block)) > _MAX_THREADS:
        raise LaunchError(f"Invalid launch: the block {index[1]} has more than {_MAX_THREADS} threads.")
    shared_bytes = _whole("shared memory size", index[2]) if len(index) == 3 else 0
    if not 0 <= shared_bytes <= _MAX_SHARED_BYTES:
        raise LaunchError(
            f"Invalid launch: shared memory is 0 to {_MAX_SHARED_BYTES} bytes, not {shared_bytes}."
        )
    return Geometry(grid, block, shared_bytes, threads, threads == 0 or 0 in grid)


_remembered = lru_cache(maxsize=1024)(_parse)  # for plain integers only: 4.0 would find 4


def too_many_threads(kernel: str, threads: int, limit: int) -> LaunchError:
    return LaunchError(
        f"Invalid launch: a block of {threads} threads, where the __launch_bounds__ or the registers "
        f"of {kernel} allow {limit}."
    )


def _dimensions(what: str, value: Any, limits: Dim3) -> Dim3:
    sizes = [_whole(what, size) for size in (value if isinstance(value, tuple | list) else [value])]
    if not 1 <= len(sizes) <= 3:
        raise LaunchError(f"Invalid launch: a {what} has 1 to 3 dimensions, not {len(sizes)}.")
    if not all(0 <= size <= limit for size, limit in zip(sizes, limits, strict=False)):
        hint = " Are grid and block swapped?" if what == "block" and sizes[0] > limits[0] else ""
        raise LaunchError(f"Invalid launch: the {what} {value} is not within (1, 1, 1) to {limits}.{hint}")
    x, y, z = (*sizes, 1, 1)[:3]
    return x, y, z


def _whole(what: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(
            f"A {what} is given in integers, not {value!r}. Divide with // rather than /."
        ) from None
