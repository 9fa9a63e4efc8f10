"""A kernel with its grid, and its arguments as the driver reads them."""

import ctypes
import struct
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from labkit.backends.geometry import Dim3, Geometry, parse_geometry
from labkit.layout import ceil_div

POINTER = "Q"  # the struct code of an argument that is an address; any other is bytes, such as "16s"

# Launches one kernel on one grid, given an address or bytes for each argument.
Launcher = Callable[[Sequence[Any]], None]
# The same, also given its constants, its grid and a stream.
StreamLauncher = Callable[[Sequence[Any], bytes, Dim3, int], None]


@dataclass(frozen=True)
class Launch:
    """A hand-written kernel and its grid, which the `kernel=` function of `lk.fuse` returns.

    The kernel's parameters are the output, the inputs, and then one struct that holds `constants`.

    Args:
        source: CUDA text.
        entry: The name of an `extern "C"` kernel in `source`.
        blocks: The grid: an integer, or a tuple of up to three.
        threads: The block: an integer, or a tuple of up to three.
        constants: The bytes of the struct.
        overlap: Whether to ask for programmatic dependent launch.
        shared_bytes: Dynamic shared memory per block.
    """

    source: str
    entry: str
    blocks: int | tuple[int, ...]
    threads: int | tuple[int, ...]
    constants: bytes
    # Dependent launch. Only for a kernel that calls lk::follow_previous_kernel() before it touches memory.
    overlap: bool = False
    shared_bytes: int = 0

    @property
    def geometry(self) -> Geometry:
        return parse_geometry((self.blocks, self.threads, self.shared_bytes))


class ArgumentBuffer:
    """A kernel's arguments in aligned slots, and the void*[] that points at them."""

    def __init__(self, codes: Sequence[str], constants: bytes = b"") -> None:
        sizes = [struct.calcsize(code) for code in codes]
        slots = [ceil_div(size, 16) * 16 for size in sizes]
        starts = list(accumulate(slots, initial=0))
        # A long double is aligned to 16.
        self.storage = (ctypes.c_longdouble * (starts[-1] // 16 + len(constants) // 16 + 1))()
        address = ctypes.addressof(self.storage)
        ctypes.memmove(address + starts[-1], constants, len(constants))
        self.table = (ctypes.c_void_p * len(starts))(*(address + start for start in starts))
        padded = (f"{code}{slot - size}x" for code, size, slot in zip(codes, sizes, slots, strict=True))
        self.pack = struct.Struct("=" + "".join(padded)).pack_into  # pack(storage, 0, *values)


class ThreadArguments(threading.local):
    """Each thread's own buffer for one kernel's arguments."""

    def __init__(self, codes: Sequence[str], constants: bytes = b"") -> None:
        self.buffer = ArgumentBuffer(codes, constants)
