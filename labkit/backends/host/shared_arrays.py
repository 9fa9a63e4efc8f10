"""Where a launch's arrays lie in the memory that is shared with the sandbox.

A view brings its whole base buffer along, so a kernel that strays from the view does to the buffer just what
it would do on a GPU. Beyond each buffer lie a margin, whose bytes must survive, and pages that fault.
"""

import ctypes
import mmap
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from labkit.layout import ceil_div

_GUARD_BYTES = 1 << 20
_ALIGNMENT = 256  # of a GPU allocation; a copy keeps its address modulo this

_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)


@dataclass
class Region:
    """One buffer of this process, and its copy's place in the shared memory."""

    address: int
    size: int
    writable: bool
    names: list[str]
    first_page: int = 0
    offset: int = 0
    end_page: int = 0


class SharedArrays:
    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.regions = _merge([_region(name, array) for name, array in arrays.items()])
        self.offsets: dict[str, int] = {}
        self._arrays = arrays
        self.size = _GUARD_BYTES
        for region in self.regions:
            region.first_page = self.size
            region.offset = self.size + _ALIGNMENT + region.address % _ALIGNMENT
            region.end_page = (
                ceil_div(region.offset + region.size + _ALIGNMENT, mmap.PAGESIZE) * mmap.PAGESIZE
            )
            self.size = region.end_page + _GUARD_BYTES
            for name in region.names:
                self.offsets[name] = region.offset + arrays[name].ctypes.data - region.address

    def copy_in(self, shared: np.ndarray) -> None:
        for position, region in enumerate(self.regions):
            ctypes.memmove(shared.ctypes.data + region.offset, region.address, region.size)
            for start, end in _margins(region):
                shared[start:end] = _margin_byte(position)

    def copy_out(self, shared: np.ndarray) -> str | None:
        """Bring the kernel's writes back. If it made one that it must not, bring none, and say which."""
        start = shared.ctypes.data
        for position, region in enumerate(self.regions):
            for first, end in _margins(region):
                if (damaged := np.flatnonzero(shared[first:end] != _margin_byte(position))).size:
                    return f"wrote out of bounds, {self.locate(first + int(damaged[0]))}"
        changed = [r for r in self.regions if _memcmp(r.address, start + r.offset, r.size)]
        for region in changed:
            if not region.writable:
                return f"wrote to the read-only array {region.names[0]}"
        for region in changed:
            ctypes.memmove(region.address, start + region.offset, region.size)
        return None

    def locate(self, offset: int) -> str:
        """A place in the shared memory, in terms of the nearest argument."""

        def distance(name: str) -> int:
            return max(self.offsets[name] - offset, offset - self.offsets[name] - self._arrays[name].nbytes)

        for name, array in self._arrays.items():
            if 0 <= (inside := offset - self.offsets[name]) < array.nbytes:
                return f"element {inside // array.itemsize} of {name}"
        name = min(self.offsets, key=distance)
        side = "before the start" if offset < self.offsets[name] else "past the end"
        return f"{distance(name)} bytes {side} of {name}"


def _region(name: str, array: np.ndarray) -> Region:
    start, end = array.ctypes.data, array.ctypes.data + array.nbytes
    writable = array.flags.writeable
    owner: object = array
    while (owner := getattr(owner, "base", None)) is not None:  # as_strided puts a plain object in the chain
        if isinstance(owner, np.ndarray) and owner.flags.forc and owner.size:
            start, end = min(start, owner.ctypes.data), max(end, owner.ctypes.data + owner.nbytes)
            writable |= owner.flags.writeable
    return Region(start, end - start, writable, [name])


def _merge(regions: list[Region]) -> list[Region]:
    """Arguments that alias each other must do so in the copy too."""
    merged: list[Region] = []
    for region in sorted(regions, key=lambda region: region.address):
        if merged and region.address < (last := merged[-1]).address + last.size:
            last.size = max(last.size, region.address + region.size - last.address)
            last.writable |= region.writable
            last.names += region.names
        else:
            merged.append(region)
    return merged


def _margins(region: Region) -> tuple[tuple[int, int], ...]:
    return (region.first_page, region.offset), (region.offset + region.size, region.end_page)


def _margin_byte(position: int) -> int:
    """Each buffer's differs, so that copying one margin to another shows."""
    return 0x4B + position % 32
