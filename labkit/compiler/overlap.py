"""Whether writing `out` could change an input before it is read."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from labkit.layout import Layout

Read: TypeAlias = tuple[int, Layout]  # an array, with its position among the arguments

_MOST_WORK: Any = 10_000  # for NumPy's exact test, which is exponential at worst


class Overlap:
    def __init__(self, out: Layout, together: Sequence[Read], later: Sequence[Read] = ()) -> None:
        """Arrays are read `together` with the writing, broadcast to what is walked, or `later`."""
        self._out = out
        low, high = _byte_reach(out)
        self._inputs = []
        for number, (position, layout) in enumerate([*together, *later] if out.size else ()):
            first, last = _byte_reach(layout)
            is_alike = (layout.dtype.itemsize, layout.shape) == (out.dtype.itemsize, out.shape)
            in_step = number < len(together) and is_alike and layout.strides == out.strides
            self._inputs.append((position, low - last, high - first, in_step, layout))

    def clashes(self, addresses: Sequence[int], out: int) -> tuple[int, ...]:
        """The positions of the inputs that must be copied first. Element for element in place is safe."""
        found: tuple[int, ...] = ()
        for position, lowest, highest, in_step, layout in self._inputs:
            gap = addresses[position] - out
            if lowest < gap < highest and (gap or not in_step) and self._shares(layout, gap):
                found += (position,)
        return found

    def _shares(self, layout: Layout, gap: int) -> bool:
        """Interleaved arrays, such as the two halves of each row, lie in one range and share nothing."""
        base = 1 << 60
        try:
            return bool(
                np.shares_memory(_phantom(layout, base + gap), _phantom(self._out, base), max_work=_MOST_WORK)
            )
        except np.exceptions.TooHardError:
            return True


def _byte_reach(layout: Layout) -> tuple[int, int]:
    low, high = layout.reach()
    return low * layout.dtype.itemsize, high * layout.dtype.itemsize


def _phantom(layout: Layout, address: int) -> np.ndarray:
    """A NumPy array that describes the memory, and is never read."""
    interface = {
        "version": 3,
        "data": (address, True),
        "shape": layout.shape,
        "strides": layout.byte_strides,
        "typestr": f"V{layout.dtype.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
