"""A memory handler for NumPy's arrays (NEP 49), built from C++ source."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import PYFUNCTYPE, c_char_p, c_void_p, py_object
from importlib import import_module
from pathlib import Path

from labkit.backends.cache import retry_if_evicted
from labkit.backends.host.backend import load_library
from labkit.backends.host.compiler import build_library

_SET_HANDLER, _DEFAULT_HANDLER = 304, 306  # places in NumPy's C API
_new_capsule = PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))
_open_capsule = PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


class NumPyHandler:
    """`source` includes shim/numpy_handler.h, and exports `labkit_handler`."""

    def __init__(self, source: Path, *flags: str) -> None:
        text = source.read_text()
        self.library = retry_if_evicted(lambda: load_library(build_library(text, {}, ("-O2", *flags))))
        self.library.labkit_handler.restype = self.library.labkit_capsule_name.restype = c_void_p
        name = c_char_p(self.library.labkit_capsule_name())
        table = _open_capsule(import_module("numpy._core._multiarray_umath")._ARRAY_API, None)
        api = ctypes.cast(table, ctypes.POINTER(c_void_p))
        default = _open_capsule(py_object.from_address(api[_DEFAULT_HANDLER]).value, name)
        self._capsule = _new_capsule(self.library.labkit_handler(c_void_p(default)), name, None)
        self._set = PYFUNCTYPE(py_object, py_object)(api[_SET_HANDLER])

    @contextmanager
    def installed(self) -> Iterator[None]:
        """For the arrays that this thread makes."""
        before = self._set(self._capsule)
        try:
            yield
        finally:
            self._set(before)
