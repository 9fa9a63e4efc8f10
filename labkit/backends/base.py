"""What a back end provides."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from labkit.backends.launch import POINTER, Launch, Launcher, StreamLauncher
from labkit.dtypes import DType

Array: TypeAlias = Any  # a NumPy or a CuPy array
Allocating: TypeAlias = AbstractContextManager[Any]  # decides where arrays made within it come from

# No contraction, so that a fused chain rounds exactly as its separate steps do.
# Generic lambdas need the last.
NVRTC_OPTIONS = ("--fmad=false", "--device-int128", "--device-as-default-execution-space")


def once(load: Callable[..., Any]) -> Callable[..., Any]:
    """A cache under which threads that want the same kernel wait for one compile, and others go on."""
    locks: dict[Any, threading.Lock] = {}
    cached = cache(load)

    def locked(*key: Any) -> Any:
        with locks.setdefault(key, threading.Lock()):
            return cached(*key)

    return locked


class Capacity(NamedTuple):
    """What a planner needs to know of a device."""

    multiprocessors: int
    shared_bytes: int  # the most for a block
    cluster: int  # the most blocks in one; 1 where there are none


class Backend(ABC):
    """Where kernels run: on a GPU, or on the host's CPU. `lk.get_backend` returns one.

    Attributes:
        name: `"cuda"` or `"host"`.
        xp: The module of its arrays, `cupy` or `numpy`.
    """

    name: str
    xp: Any
    address: Callable[[Array], int]

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """Return a dict that names the back end, device, driver and toolchain."""

    def capacity(self, device: int | None = None) -> Capacity:
        """By default that of a small GPU, so that small arrays take the paths that large ones would."""
        return Capacity(multiprocessors=1, shared_bytes=64 << 10, cluster=1)

    @abstractmethod
    def launcher(self, launch: Launch, codes: Sequence[str], device: int | None = None) -> Launcher:
        """Compile and load it. `codes` has the struct code of each argument but the constants."""

    @abstractmethod
    def stream_launcher(self, launch: Launch, codes: Sequence[str], device: int | None) -> StreamLauncher:
        """The same for any grid, constants and stream. The host has no streams."""

    def prepared(
        self, launch: Launch, codes: Sequence[str], values: Sequence[Any], result: Array, device: int | None
    ) -> Callable[[], Array]:
        """A function that launches it with these arguments, and returns `result`."""
        launcher = self.launcher(launch, codes, device)

        def run() -> Array:
            launcher(values)
            return result

        return run

    @abstractmethod
    def allocator(
        self, shape: Sequence[int], dtype: DType, strides: Sequence[int] | None, device: int | None = None
    ) -> Callable[[], Array]:
        """A function that gives a new array. `strides`, in bytes, leave no gaps."""

    def graph_memory(self, device: int | None) -> Allocating | None:
        """While the current stream is captured, memory that stays the graph's when its arrays are dropped."""
        return None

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
        """Return a C-contiguous copy of an array on this back end.

        Args:
            array: A NumPy array.
        """

    @abstractmethod
    def download(self, array: Array) -> np.ndarray:
        """Return an array's contents as a NumPy array.

        Args:
            array: An array on this back end.
        """

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all work on the device. Raise `lk.LaunchError` if a kernel has faulted."""

    def run(self, launch: Launch, *values: Array) -> None:
        """Launch once, with arrays and NumPy scalars."""
        codes = ["16s" if isinstance(value, np.generic) else POINTER for value in values]
        packed = [
            value.tobytes() if isinstance(value, np.generic) else self.address(value) for value in values
        ]
        self.launcher(launch, codes)(packed)
