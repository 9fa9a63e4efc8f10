"""One operand of all the calls of a round, filled or compared by one launch. See batch.cuh."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np

from labkit import dtypes
from labkit.backends.base import Array, Backend
from labkit.backends.launch import Launch
from labkit.checks import guarded
from labkit.checks.distinct import padded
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
        if 0 in self.shape:
            return range(0)
        low, high = Layout(self.dtype, self.shape, self.strides).reach()
        return range(low, high - 1 + self.dtype.itemsize)

    def copy_of(self, call: int) -> Array:
        """With the same strides and alignment."""
        start = int(self.addresses[call] + self.extent.start) % VECTOR_BYTES
        buffer = self.backend.buffer(start + max(len(self.extent), 1))
        array = self.backend.view(buffer, start - self.extent.start, self.dtype, self.shape, self.strides)
        Batch.of(self.backend, array).copy_from([int(self.addresses[call])], np.zeros(1, int))
        return array

    def copy_from(self, sources: Sequence[int], picks: np.ndarray) -> None:
        """`sources` are the addresses of one or two arrays of this layout, and `picks` each call's."""
        self._run("labkit_copy", sources, picks)

    def poison(self, byte: int) -> None:
        self._run("labkit_poison", poison=byte * 0x0101010101010101)

    def perturb(self, how: Perturbation, seed: int) -> None:
        self._run("labkit_perturb", seed=seed, how=how)

    def differences(self, others: Sequence[int], picks: np.ndarray) -> np.ndarray:
        """For each call: how many elements differ from its pick's, and in proportion to the most by which."""
        found = self.backend.buffer(16 * len(self.addresses))
        self.backend.fill(found, 0)
        self._run("labkit_differences", others, picks, found)
        counts, largest = self.backend.download(found).view(np.uint64).reshape(-1, 2).T
        return np.stack([counts, np.nan_to_num(largest.view(np.float64), nan=np.inf, posinf=np.inf)], 1)

    def _run(
        self,
        entry: str,
        others: Sequence[int] = (),
        picks: np.ndarray | None = None,
        *arguments: Array,
        poison: int = 0,
        seed: int = 0,
        how: Perturbation = Perturbation(),  # noqa: B008
    ) -> None:
        part, calls, extent = dtypes.real_part(self.dtype), len(self.addresses), self.extent
        nbytes = prod(self.shape) * self.dtype.itemsize
        if not nbytes or not calls:
            return
        # Where there are no gaps, the order of the elements does not matter.
        shape: Shape = ()
        strides: Shape = ()
        if len(extent) == nbytes:
            start = extent.start
        else:
            start = 0
            shape, strides = (
                (*self.shape, self.dtype.itemsize // part.itemsize),
                (*self.strides, part.itemsize),
            )
        fraction_bits = int(dtypes.finfo(part).nmant) if part in dtypes.FLOATS else 0
        words = [calls, nbytes // part.itemsize, part.itemsize, fraction_bits, dtypes.kind(part) in "if"]
        words += [poison, seed, *how, *[address + start for address in others], *[0] * (2 - len(others))]
        words += [len(shape), *padded(shape), *padded(strides)]
        constants = b"".join(
            [
                np.array([word % 2**64 for word in words], np.uint64).tobytes(),
                (self.addresses + start).tobytes().ljust(8 * MOST_CALLS, b"\0"),
                (b"" if picks is None else picks.astype(np.uint8).tobytes()).ljust(MOST_CALLS, b"\0"),
            ]
        )
        blocks = min(calls * ceil_div(nbytes, _CHUNK_BYTES), _MOST_BLOCKS)
        grid = (1, 1) if self.backend.name == "host" else (blocks, _THREADS)
        self.backend.run(Launch(_source(), entry, *grid, constants), *arguments)


def empty_launch(backend: Backend) -> Callable[[], None]:
    return partial(backend.launcher(Launch(_source(), "labkit_nothing", 1, 1, b""), []), ())


@cache
def _source() -> str:
    return read(Path(guarded.__file__).with_name("palette.cuh")) + read(Path(__file__).with_suffix(".cuh"))
