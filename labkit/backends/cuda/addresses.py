"""Memory by its address alone, whichever library owns it. Importing it needs CuPy."""

from collections.abc import Sequence

import cupy
import numpy as np
from cupy.cuda import runtime

from labkit.backends.cuda.capture import is_capturing as is_capturing

current_device = runtime.getDevice


def fill(address: int, nbytes: int, byte: int, stream: int = 0) -> None:
    runtime.memsetAsync(address, byte, nbytes, stream)


def read(addresses: Sequence[int], nbytes: int) -> np.ndarray:
    """A row of bytes from each address, in one download. The device must be idle."""
    rows = np.empty((len(addresses), nbytes), np.uint8)
    gathered = cupy.get_default_memory_pool().malloc(
        rows.size
    )  # not the current allocator, which may call this
    for row, address in enumerate(addresses):
        runtime.memcpy(gathered.ptr + row * nbytes, address, nbytes, runtime.memcpyDeviceToDevice)
    runtime.memcpy(rows.ctypes.data, gathered.ptr, rows.size, runtime.memcpyDeviceToHost)
    return rows
