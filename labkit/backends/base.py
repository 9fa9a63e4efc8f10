"""What a back end provides."""

import ctypes
import struct
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from labkit.dtypes import DType

Array: TypeAlias = Any  # a NumPy or a CuPy array

# No contraction, so that a fused chain rounds exactly as its separate steps do.
NVRTC_OPTIONS = ("--fmad=false", "--device-int128")
MOST_ARGUMENTS = 128
_SLOT_BYTES = 16
_CONSTANT_BYTES = 32 << 10


@dataclass(frozen=True)
class Launch:
    """A kernel and its grid. It takes pointers and scalars, then one struct that holds `constants`."""

    source: str
    entry: str  # declared extern "C"
    blocks: int
    threads: int
    constants: bytes
    # Only for a kernel that calls lk::follow_previous_kernel() before it touches memory.
    overlap: bool = False


def once(load: Callable[..., Any]) -> Callable[..., Any]:
    """A cache under which threads that want the same kernel wait for one compile, and others go on."""
    locks: dict[Any, threading.Lock] = {}
    cached = cache(load)

    def locked(*key: Any) -> Any:
        with locks.setdefault(key, threading.Lock()):
            return cached(*key)

    return locked


class Arguments:
    """A kernel's arguments in 16-byte slots, and the void*[] that points at them."""

    def __init__(self, slots: int = MOST_ARGUMENTS + 1, spare: int = _CONSTANT_BYTES) -> None:
        self.buffer = (ctypes.c_longdouble * (slots + spare // 8 + 2))()  # for its alignment
        start = ctypes.addressof(self.buffer)
        self.pointers = (ctypes.c_void_p * slots)(*range(start, start + slots * _SLOT_BYTES, _SLOT_BYTES))
        self.address = ctypes.addressof(self.pointers)


class Launcher(NamedTuple):
    """One kernel on one grid. A value is an address, or a scalar's bytes. Closures are quickest."""

    launch: Callable[[int, Sequence[Any]], None]  # (the output's address, the other values)
    bind: Callable[..., Callable[[], Any]]  # (result, *values): a call that launches, and returns `result`


def packer(launch: Launch, pointers: Sequence[bool]) -> Callable[..., None]:
    """pack(buffer, 0, *values, constants), for the slots of Arguments."""
    slots = "".join("Q8x" if pointer else "16s" for pointer in pointers)
    return struct.Struct(f"={slots}{len(launch.constants)}s").pack_into


def packed(launch: Launch, pointers: Sequence[bool], values: Sequence[int | bytes]) -> Arguments:
    arguments = Arguments(len(values) + 1, len(launch.constants))
    packer(launch, pointers)(arguments.buffer, 0, *values, launch.constants)
    return arguments


class Backend(ABC):
    name: str
    xp: Any
    address: Callable[[Array], int]

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """The back end, device, driver and toolchain."""

    @abstractmethod
    def launcher(self, launch: Launch, pointers: Sequence[bool], device: int | None = None) -> Launcher: ...

    @abstractmethod
    def allocator(
        self, shape: Sequence[int], dtype: DType, strides: Sequence[int] | None, device: int | None = None
    ) -> Callable[[], Array]:
        """A function that gives a new array. `strides`, in bytes, leave no gaps."""

    @abstractmethod
    def view(
        self, buffer: Array, offset: int, dtype: DType, shape: Sequence[int], strides: Sequence[int]
    ) -> Array:
        """An array over a buffer of bytes, with `offset` and `strides` in bytes."""

    @abstractmethod
    def buffer(self, size: int) -> Array:
        """Bytes that start at a multiple of 256."""

    @abstractmethod
    def fill(self, buffer: Array, byte: int) -> None: ...

    @abstractmethod
    def write(self, buffer: Array, content: np.ndarray) -> None: ...

    @abstractmethod
    def release(self) -> None:
        """Give back memory that is cached but not in use."""

    @abstractmethod
    def thread_initializer(self) -> Callable[[], None] | None:
        """What a new thread must call to use the device that this one does."""

    @abstractmethod
    def upload(self, array: np.ndarray) -> Array:
        """A dense copy on this back end."""

    @abstractmethod
    def download(self, array: Array) -> np.ndarray: ...

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all work on the device. Raises LaunchError if a kernel has faulted."""

    def run(self, launch: Launch, *values: Array) -> None:
        """Launch once, with arrays and NumPy scalars."""
        pointers = [not isinstance(value, np.generic) for value in values]
        raw: list[Any] = [
            value.tobytes() if isinstance(value, np.generic) else self.address(value) for value in values
        ]
        self.launcher(launch, pointers).launch(raw[0], raw[1:])

    def __reduce__(self) -> tuple[Any, ...]:
        from labkit.backends import get_backend

        return get_backend, (self.name,)
