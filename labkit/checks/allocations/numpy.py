"""NumPy's arrays under guard, through a memory handler: see numpy.cpp.

Replacing `np.empty` would miss compiled callers, and break Numba, which knows it by its identity.
"""

from ctypes import c_bool, c_int64, c_void_p
from functools import cache
from pathlib import Path

from labkit.backends.host.numpy_handler import NumPyHandler
from labkit.checks.allocations.blocks import BAND_VALUES, MOST_CACHED, StrayWrite
from labkit.checks.guarded import GUARD_BYTES


class NumPyBlocks:
    """Within it, the arrays that this thread makes are guarded."""

    def __init__(self, poison: int) -> None:
        self._poison, self._stray = poison, (c_int64 * 3)()
        self._library, self._installed = _handler().library, _handler().installed()

    def __enter__(self) -> None:
        self._library.labkit_begin(self._poison)
        self._installed.__enter__()

    def __exit__(self, *error: object) -> None:
        self._installed.__exit__(None, None, None)
        self._library.labkit_end(self._stray)

    def holds(self, address: int) -> bool:
        return self._library.labkit_holds(c_void_p(address))

    def stray_write(self) -> StrayWrite | None:
        return StrayWrite(*self._stray) if any(self._stray) else None


@cache
def _handler() -> NumPyHandler:
    constants = {"GUARD_BYTES": GUARD_BYTES, "BAND_VALUES": BAND_VALUES, "MOST_CACHED": MOST_CACHED}
    handler = NumPyHandler(Path(__file__).with_suffix(".cpp"), *(f"-D{k}={v}" for k, v in constants.items()))
    handler.library.labkit_holds.restype = c_bool
    return handler
