"""NumPy's arrays under guard, through a memory handler: see numpy.cpp.

Replacing `np.empty` would miss compiled callers, and break Numba, which knows it by its identity.
"""

import ctypes
from ctypes import PYFUNCTYPE, c_bool, c_char_p, c_int64, c_void_p, py_object
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from labkit.backends.cache import retry_if_evicted
from labkit.backends.host import compiler
from labkit.backends.host.backend import _load as _load_library
from labkit.checks.allocations.blocks import BAND_VALUES, MOST_CACHED, StrayWrite
from labkit.checks.guarded import GUARD_BYTES

_SET_HANDLER = 304  # PyDataMem_SetHandler's place in NumPy's C API


class NumPyBlocks:
    """Within it, the arrays that this thread makes are guarded."""

    def __init__(self, poison: int) -> None:
        self._poison, self._stray = poison, (c_int64 * 3)()
        self._library, self._handler, self._set_handler = _load()

    def __enter__(self) -> None:
        self._library.labkit_begin(self._poison)
        self._before = self._set_handler(self._handler)

    def __exit__(self, *error: object) -> None:
        self._set_handler(self._before)
        self._library.labkit_end(self._stray)

    def holds(self, address: int) -> bool:
        return self._library.labkit_holds(c_void_p(address))

    def stray_write(self) -> StrayWrite | None:
        return StrayWrite(*self._stray) if any(self._stray) else None


@cache
def _load() -> tuple[ctypes.CDLL, object, Any]:
    """The library, the capsule of its handler, and NumPy's function that installs one."""
    source = Path(__file__).with_suffix(".cpp").read_text()
    flags = (
        "-O2",
        f"-DGUARD_BYTES={GUARD_BYTES}",
        f"-DBAND_VALUES={BAND_VALUES}",
        f"-DMOST_CACHED={MOST_CACHED}",
    )
    library = retry_if_evicted(lambda: _load_library(compiler._build(source, {}, flags)))
    library.labkit_holds.restype = c_bool
    python = ctypes.pythonapi
    new_capsule = PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", python))
    open_capsule = PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", python))
    api = open_capsule(import_module("numpy._core._multiarray_umath")._ARRAY_API, None)
    set_handler = PYFUNCTYPE(py_object, py_object)(ctypes.cast(api, ctypes.POINTER(c_void_p))[_SET_HANDLER])
    library.labkit_handler.restype = library.labkit_capsule_name.restype = c_void_p
    name = c_char_p(library.labkit_capsule_name())
    return library, new_capsule(library.labkit_handler(), name, None), set_handler
