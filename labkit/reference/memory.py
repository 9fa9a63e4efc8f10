"""A limit on the memory of a reference. No forecast knows all that one allocates, so NumPy enforces it."""

from contextlib import AbstractContextManager, nullcontext
from ctypes import c_int64
from functools import cache
from pathlib import Path

from labkit.backends.host.numpy_handler import NumPyHandler
from labkit.errors import BackendError


def at_most(nbytes: int | None) -> AbstractContextManager[None]:
    """Within it, this thread's new arrays raise MemoryError once they would hold more together."""
    if nbytes is None or not (handler := _handler()):
        return nullcontext()
    handler.library.labkit_allow(c_int64(nbytes))
    return handler.installed()


@cache
def _handler() -> NumPyHandler | None:
    try:
        return NumPyHandler(Path(__file__).with_suffix(".cpp"))
    except BackendError:  # a machine with a GPU may have no C++ compiler
        return None
