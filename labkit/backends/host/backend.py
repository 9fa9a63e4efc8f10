"""The host back end: NumPy arrays, and the same kernel text compiled for the CPU."""

import ctypes
import platform
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from math import prod
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from labkit.backends.base import Array, Backend, once
from labkit.backends.cache import retry_if_evicted
from labkit.backends.geometry import Dim3
from labkit.backends.host import compiler
from labkit.backends.includes import gather
from labkit.backends.launch import Launch, Launcher, StreamLauncher, ThreadArguments
from labkit.dtypes import DType
from labkit.errors import BackendError, CompileError, LaunchError

_ASCENDING = 0  # the first of order.ORDERS
# The scheduler and each kernel's threadIdx and shared memory are globals: one launch at a time.
_launching = threading.Lock()


class HostBackend(Backend):
    name = "host"
    xp = np
    address = staticmethod(attrgetter("ctypes.data"))

    def describe(self) -> dict[str, str]:
        return {
            "backend": "host",
            "device": f"host ({_processor()})",
            "driver": "",
            "toolchain": compiler.version(),
        }

    def launcher(self, launch: Launch, codes: Sequence[str], device: int | None = None) -> Launcher:
        run, grid = self.stream_launcher(launch, codes, device), launch.geometry.grid
        return lambda values: run(values, launch.constants, grid, 0)

    def stream_launcher(self, launch: Launch, codes: Sequence[str], device: int | None) -> StreamLauncher:
        kernel, geometry = _load_kernel(launch.source, launch.entry), launch.geometry
        start = partial(_runtime().labkit_launch, kernel)
        arguments = ThreadArguments([*codes, f"{len(launch.constants)}s"])

        def run(values: Sequence[Any], constants: bytes, grid: Dim3, stream: int) -> None:
            buffer = arguments.buffer
            buffer.pack(buffer.storage, 0, *values, constants)
            with _launching:
                failure = start(*grid, *geometry.block, geometry.shared_bytes, buffer.table, _ASCENDING)
            if failure:
                raise LaunchError(failure.decode())

        return run

    def allocator(
        self, shape: Sequence[int], dtype: DType, strides: Sequence[int] | None, device: int | None = None
    ) -> Callable[[], Array]:
        if strides is None:
            return lambda: np.empty(shape, dtype)
        return lambda: np.ndarray(shape, dtype, np.empty(prod(shape), dtype).view(np.uint8), 0, strides)

    def view(
        self, buffer: Array, offset: int, dtype: DType, shape: Sequence[int], strides: Sequence[int]
    ) -> Array:
        return np.ndarray(shape, dtype, buffer, offset, strides)

    def buffer(self, size: int) -> Array:
        raw = np.empty(size + 256, np.uint8)
        return raw[-raw.ctypes.data % 256 :][:size]

    def fill(self, buffer: Array, byte: int) -> None:
        buffer.fill(byte)

    def write(self, buffer: Array, content: np.ndarray) -> None:
        buffer[...] = content

    def release(self) -> None:
        """NumPy keeps nothing back."""

    def thread_initializer(self) -> None:
        return None

    def upload(self, array: np.ndarray) -> Array:
        return np.array(array, order="C")

    def download(self, array: Array) -> np.ndarray:
        return np.asarray(array)

    def synchronize(self) -> None:
        """A host launch has ended when it returns."""


@once
def _load_kernel(source: str, entry: str) -> ctypes.c_void_p:
    """labkit's own kernels are trusted, so they run in this process and not in the sandbox."""
    library = retry_if_evicted(lambda: load_library(compiler.build_kernel(gather(source), entry)))
    return ctypes.cast(library.labkit_kernel, ctypes.c_void_p)


@cache
def _runtime() -> ctypes.CDLL:
    runtime = retry_if_evicted(lambda: load_library(compiler.build_runtime()))
    runtime.labkit_launch.restype = ctypes.c_char_p
    return runtime


def load_library(library: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(library))
    except OSError as error:
        library.stat()  # raises FileNotFoundError if it was evicted
        if "symbol" in str(error):
            raise CompileError(f"The kernel uses something that is not defined: {error}") from error
        raise BackendError(
            f"A compiled kernel did not load: {error}. Set LABKIT_CACHE_DIR to a folder without noexec."
        ) from error


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())
