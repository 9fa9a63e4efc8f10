"""Poison and guard bands for the outputs and scratch memory that an impl allocates itself."""

from collections.abc import Callable, Sequence
from typing import Any

from labkit.backends import is_device_array
from labkit.backends.base import Array, Backend
from labkit.checks.allocations.blocks import Blocks
from labkit.checks.allocations.cupy import guarding_cupy
from labkit.checks.allocations.numpy import NumPyBlocks
from labkit.checks.allocations.torch import guarding_torch


class Allocations:
    """Those of one call, on the back end's device."""

    def __init__(self, backend: Backend, poison: int) -> None:
        self._backend = backend
        self._blocks = Blocks(backend, poison)
        self._numpy = NumPyBlocks(poison) if backend.name == "host" else None

    def run(self, call: Callable[[], Any]) -> Any:
        arrays = self._numpy or guarding_cupy(self._backend.xp, self._blocks)
        with self._blocks, arrays, guarding_torch(self._blocks):
            return call()

    def holds(self, result: Array) -> bool:
        """Whether it lies in memory that was allocated under guard, in this call."""
        if not result.size:
            return True
        if (address := self._address(result)) is None:
            return False
        return self._blocks.holds(address) or bool(self._numpy and self._numpy.holds(address))

    def stray_write(self, results: Sequence[Array]) -> str:
        """What to say of a write into a guard band, or "". The device must be idle."""
        stray = self._blocks.stray_write() or (self._numpy and self._numpy.stray_write())
        if not stray:
            return ""
        places = range(stray.address, stray.address + stray.nbytes)
        is_output = any((self._address(result) or -1) in places for result in results)
        what = "its output" if is_output else "its scratch memory"
        return f"wrote outside {what}, at byte {stray.offset} of an array of {stray.nbytes} bytes"

    def _address(self, array: Array) -> int | None:
        is_here = is_device_array(array) == (self._backend.name == "cuda")
        return self._backend.address(array) if is_here else None
