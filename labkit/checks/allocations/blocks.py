"""The guarded allocations of one call, whether PyTorch or CuPy made them."""

import weakref
from collections import defaultdict
from importlib import import_module
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from labkit.backends.base import Backend
from labkit.checks.guarded import GUARD_BYTES

MOST_CACHED = 64  # of the buffers that impls have kept from earlier calls, the newest stay under guard
# Bands differ from the poison and from each other, or a copy that ran past two ends would change nothing.
BAND_VALUES = 8
_MOST_NEW_BYTES, _MOST_NEW_BLOCKS = 256 << 20, 256  # then the blocks that the impl has freed are let go
_LONG_FILL_BYTES = 16 << 20


class StrayWrite(NamedTuple):
    address: int  # of the array
    nbytes: int
    offset: int


class _Block(NamedTuple):
    owner: weakref.ref[Any]  # the memory lives as long as this does
    address: int  # of the array, between the bands
    nbytes: int
    band: int
    is_new: bool

    @property
    def bands(self) -> tuple[int, int]:
        return self.address - GUARD_BYTES, self.address + self.nbytes


_earlier: dict[int | None, list[_Block]] = defaultdict(list)  # by device


class Blocks:
    """A freed block is held until its bands have been read, so that one wait for the device serves many."""

    def __init__(self, backend: Backend, poison: int) -> None:
        self._backend, self._poison = backend, poison
        self._memory = import_module(f"labkit.backends.{backend.name}.addresses")
        self.device: int | None = self._memory.current_device()
        self._bands = ((poison + 1 + number % BAND_VALUES) % 256 for number in count())
        self._stray: StrayWrite | None = None
        self._blocks: list[_Block] = []

    def __enter__(self) -> None:
        self._watch(_earlier.pop(self.device, []), MOST_CACHED)
        self._blocks = [block._replace(band=next(self._bands), is_new=False) for block in self._blocks]
        for block in self._blocks:  # a write since the last call is not this one's fault
            for start in block.bands:
                self._memory.fill(start, GUARD_BYTES, block.band)
        if self._blocks:
            self._backend.synchronize()

    def __exit__(self, *error: object) -> None:
        _earlier[self.device] += self._blocks

    def takes(self, nbytes: int, device: int | None, stream: int) -> bool:
        """Whether to guard an allocation. A graph would replay the fills, in timed calls too."""
        return nbytes > 0 and device == self.device and not self._memory.is_capturing(stream)

    def make_room(self, nbytes: int) -> None:
        """Before an allocation."""
        is_full = self._new_bytes + nbytes > _MOST_NEW_BYTES or len(self._blocks) >= self._most_blocks
        if is_full and self._blocks:
            self._backend.synchronize()
            self.stray_write()
            self._watch(self._blocks, len(self._blocks))

    def add(self, owner: Any, start: int, nbytes: int, stream: int) -> None:
        """Fill new memory, which has room for `nbytes` and for a band at each end."""
        block = _Block(weakref.ref(owner), start + GUARD_BYTES, nbytes, next(self._bands), is_new=True)
        self._memory.fill(block.address, nbytes, self._poison, stream)
        for band in block.bands:
            self._memory.fill(band, GUARD_BYTES, block.band, stream)
        if nbytes >= _LONG_FILL_BYTES:  # a kernel on another stream could overtake it
            self._backend.synchronize()
        self._blocks.append(block)
        self._owners.append(owner)
        self._new_bytes += nbytes

    def holds(self, address: int) -> bool:
        return any(block.is_new and 0 <= address - block.address < block.nbytes for block in self._blocks)

    def stray_write(self) -> StrayWrite | None:
        """The first so far. The device must be idle."""
        if self._stray or not self._blocks:
            return self._stray
        bands = self._memory.read([start for block in self._blocks for start in block.bands], GUARD_BYTES)
        written = bands != np.array([block.band for block in self._blocks], np.uint8).repeat(2)[:, None]
        if written.any():
            row, byte = divmod(int(written.argmax()), GUARD_BYTES)
            block = self._blocks[row // 2]
            offset = block.bands[row % 2] + byte - block.address
            self._stray = StrayWrite(block.address, block.nbytes, offset)
        return self._stray

    def _watch(self, blocks: list[_Block], most: int) -> None:
        """Let go of all, and then hold those that the impl still uses."""
        self._owners: list[Any] = []
        alive = [(block, owner) for block in blocks if (owner := block.owner()) is not None][-most:]
        self._blocks, self._owners = [block for block, _ in alive], [owner for _, owner in alive]
        self._new_bytes, self._most_blocks = 0, 2 * len(alive) + _MOST_NEW_BLOCKS
