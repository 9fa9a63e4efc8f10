"""Whether writing `out` could change an input before it is read."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from labkit.compiler.lowering import Place
from labkit.layout import Layout, phantom

_MOST_WORK: Any = 10_000  # for NumPy's exact test, which is exponential at worst


class Overlap:
    """Of one result with the inputs."""

    def __init__(self) -> None:
        self._pairs: list[tuple[int, int, int, int, bool, Layout, Layout]] = []

    def add(self, write: Place, together: Sequence[Place], later: Sequence[Place]) -> None:
        """Arrays are read `together` with that part's writing, broadcast to what is walked, or `later`."""
        out = write.layout
        low, high = _byte_reach(out)
        for number, read in enumerate([*together, *later] if out.size else ()):
            position, layout, offset = read.position, read.layout, read.offset
            first, last = _byte_reach(layout)
            is_alike = (layout.dtype.itemsize, layout.shape) == (out.dtype.itemsize, out.shape)
            in_step = number < len(together) and is_alike and layout.strides == out.strides
            self._pairs.append(
                (position, offset - write.offset, low - last, high - first, in_step, layout, out)
            )

    def clashes(self, addresses: Sequence[int], result: int) -> tuple[int, ...]:
        """The positions of the inputs that must be copied first. Element for element in place is safe."""
        found: tuple[int, ...] = ()
        for position, offset, lowest, highest, in_step, layout, out in self._pairs:
            gap = addresses[position] + offset - result
            if lowest < gap < highest and (gap or not in_step) and _share(layout, out, gap):
                found += (position,)
        return found


def _share(layout: Layout, out: Layout, gap: int) -> bool:
    """Interleaved arrays, such as the two halves of each row, lie in one range and share nothing."""
    try:
        return bool(np.shares_memory(phantom(layout, gap), phantom(out), max_work=_MOST_WORK))
    except np.exceptions.TooHardError:
        return True


def _byte_reach(layout: Layout) -> tuple[int, int]:
    low, high = layout.reach()
    return low * layout.dtype.itemsize, high * layout.dtype.itemsize
