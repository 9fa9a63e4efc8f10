"""One operand of all the calls of a round, filled or compared by one launch. See batch.cuh."""

import struct
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np

from labkit import dtypes
from labkit.backends.base import Array, Backend
from labkit.backends.launch import Launch, Launcher
from labkit.checks.contents import ELEMENTS_HEADER, padded
from labkit.dtypes import DType
from labkit.engine.headers import read
from labkit.layout import VECTOR_BYTES, Layout, Shape, ceil_div

MOST_CALLS = 256
_CHUNK_BYTES = 32 << 10
_THREADS, _MOST_BLOCKS = 256, 1 << 20


class Perturbation(NamedTuple):
    """Random flips of the bits in `mask`, in elements whose magnitude's bits are from `least` to `limit`."""

    mask: int = 0
    least: int = 0
    limit: int = 0


class Batch(NamedTuple):
    """Arrays of one layout, by their addresses. It does not keep them alive."""

    backend: Backend
    dtype: DType
    shape: Shape
    strides: Shape  # in bytes
    addresses: np.ndarray

    @classmethod
    def like(cls, backend: Backend, array: Array, addresses: Sequence[int] | np.ndarray) -> "Batch":
        return cls(backend, array.dtype, array.shape, array.strides, np.asarray(addresses, np.int64))

    @classmethod
    def of(cls, backend: Backend, array: Array) -> "Batch":
        return cls.like(backend, array, [backend.address(array)])

    def at(self, calls: np.ndarray | slice) -> "Batch":
        return self._replace(addresses=self.addresses[calls])

    @property
    def extent(self) -> range:
        """The bytes that an array spans, from its address."""
        return _extent(self.dtype, self.shape, self.strides)

    def copy_of(self, call: int) -> Array:
        """With the same strides and alignment."""
        start = int(self.addresses[call] + self.extent.start) % VECTOR_BYTES
        buffer = self.backend.buffer(start + max(len(self.extent), 1))
        array = self.backend.view(buffer, start - self.extent.start, self.dtype, self.shape, self.strides)
        Batch.of(self.backend, array).copy_from([int(self.addresses[call]), 0], np.zeros(1, int))
        return array

    def copy_from(self, sources: Sequence[int], picks: np.ndarray) -> None:
        """`sources` are the addresses of two arrays of this layout, and `picks` says which each call's is."""
        self._run("labkit_copy", _Task(sources, picks))

    def poison(self, byte: int) -> None:
        self._run("labkit_poison", _Task(poison=byte * 0x0101010101010101))

    def perturb(self, how: Perturbation, seed: int) -> None:
        self._run("labkit_perturb", _Task(seed=seed, how=how))

    def differences(self, others: Sequence[int], picks: np.ndarray) -> np.ndarray:
        """For each call: a Difference of batch.cuh, from its pick."""
        found = self.backend.buffer(24 * len(self.addresses))
        self.backend.fill(found, 0)
        self._run("labkit_differences", _Task(others, picks, found=self.backend.address(found)))
        rows = self.backend.download(found).view(np.float64).reshape(-1, 3)
        rows[:, :2] = rows.view(np.uint64)[:, :2]
        return np.fmin(rows, np.inf)  # a NaN against a number is the largest difference

    def _run(self, entry: str, task: "_Task") -> None:
        start, chunks, described = _described(self.dtype, self.shape, self.strides)
        calls = len(self.addresses)
        if not chunks or not calls:
            return
        others = [address + start if address else 0 for address in task.others]
        words = struct.pack("=9Q", calls, task.poison, task.seed, *task.how, task.found, *others)
        addresses = (self.addresses + start).tobytes().ljust(8 * MOST_CALLS, b"\0")
        picks = task.picks.astype(np.uint8).tobytes().ljust(MOST_CALLS, b"\0")
        argument = words + described + addresses + picks
        blocks = min(calls * chunks, _MOST_BLOCKS)
        _launcher(self.backend, device_id(self.backend), entry, blocks, len(argument))([argument])


class _Task(NamedTuple):
    """What the kernels take besides the batch. Each reads only some of it."""

    others: Sequence[int] = (0, 0)
    picks: np.ndarray = np.zeros(0)
    poison: int = 0
    seed: int = 0
    how: Perturbation = Perturbation()
    found: int = 0


def empty_launch(backend: Backend) -> Callable[[], None]:
    return partial(backend.launcher(Launch(_source(), "labkit_nothing", 1, 1, b""), []), ())


def device_id(backend: Backend) -> int:
    return int(backend.xp.cuda.runtime.getDevice()) if backend.name == "cuda" else 0


@lru_cache(maxsize=64)
def _extent(dtype: DType, shape: Shape, strides: Shape) -> range:
    if 0 in shape:
        return range(0)
    low, high = Layout(dtype, shape, strides).reach()  # in bytes, as these strides are
    return range(low, high - 1 + dtype.itemsize)


@lru_cache(maxsize=64)
def _described(dtype: DType, shape: Shape, strides: Shape) -> tuple[int, int, bytes]:
    """Where the kernels start from an array's address, its number of chunks, and its layout for them."""
    part, extent = dtypes.real_part(dtype), _extent(dtype, shape, strides)
    nbytes = prod(shape) * dtype.itemsize
    if len(extent) == nbytes:  # with no gaps, the order of the elements does not matter
        start, shape, strides = extent.start, (), ()
    else:
        start, shape, strides = 0, (*shape, dtype.itemsize // part.itemsize), (*strides, part.itemsize)
    fraction_bits = int(dtypes.finfo(part).nmant) if part in dtypes.FLOATS else 0
    words = [nbytes // part.itemsize, part.itemsize, fraction_bits, dtypes.kind(part) in "if"]
    words += [len(shape), *padded(shape), *padded(strides)]
    return start, ceil_div(nbytes, _CHUNK_BYTES), np.array(words, np.int64).tobytes()


@lru_cache(maxsize=256)
def _launcher(backend: Backend, device: int, entry: str, blocks: int, argument_bytes: int) -> Launcher:
    grid = (1, 1) if backend.name == "host" else (blocks, _THREADS)
    return backend.launcher(Launch(_source(), entry, *grid, b""), [f"{argument_bytes}s"])


@cache
def _source() -> str:
    return read(ELEMENTS_HEADER) + read(Path(__file__).with_suffix(".cuh"))
