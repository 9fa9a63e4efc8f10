"""The host back end: NumPy arrays, and the same kernel text compiled for the CPU."""

import ctypes
import platform
from collections.abc import Callable, Sequence
from math import prod
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from labkit.backends.base import Array, Backend, once
from labkit.backends.host import compiler
from labkit.backends.launch import Launch, Launcher, ThreadArguments
from labkit.dtypes import DType

_load = once(compiler.load_kernel)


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
        kernel, geometry = _load(launch.source, launch.entry), launch.geometry
        arguments = ThreadArguments(codes, launch.constants)

        def run(values: Sequence[Any]) -> None:
            buffer = arguments.buffer
            buffer.pack(buffer.storage, 0, *values)
            kernel.launch(
                geometry.grid, geometry.block, geometry.shared_bytes, ctypes.addressof(buffer.table)
            )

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


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())
