"""Whether a function decides anything by its inputs' sizes. If not, one trace serves a range of them."""

import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from types import FrameType
from typing import Any

_LIBRARIES = ("labkit", "numpy")


def is_in_library(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES


class SizeWatch:
    """The sizes that it follows are large primes, so that their multiples can be told from all others."""

    def __init__(self, primes: Sequence[int]) -> None:
        self.primes = primes
        self.is_used = False

    def follows(self, size: int) -> bool:
        return bool(size) and any(int.__mod__(size, prime) == 0 for prime in self.primes)

    def marked(self, value: Any) -> Any:
        """A size or a tuple of them, as the function is to get it."""
        if isinstance(value, tuple) and all(isinstance(each, int) for each in value):
            return tuple(map(self.marked, value))
        return _Size(value) if type(value) is int and self.follows(value) else value


# Set while a trace is watched.
size_watch: ContextVar[SizeWatch | None] = ContextVar("size_watch", default=None)


class _Size(int):
    """It may be passed on, multiplied, and divided without a remainder. Any other use is noted."""


def _watched(name: str) -> Callable[..., Any]:
    def method(self: _Size, *others: Any) -> Any:
        result, watch = getattr(int, name)(self, *others), size_watch.get()
        if watch is None or result is NotImplemented or is_in_library(sys._getframe(1)):
            return result
        is_exact = name in ("__mul__", "__rmul__") or (
            name == "__floordiv__" and not int.__mod__(self, *others)
        )
        is_itself = name in ("__eq__", "__ne__") and type(others[0]) is _Size and int.__eq__(self, *others)
        watch.is_used |= not (is_itself or (is_exact and watch.follows(result)))
        return watch.marked(result)

    return method


_BINARY = "add sub mul truediv floordiv mod divmod pow lshift rshift and or xor"
_OTHERS = "eq ne lt le gt ge hash neg pos abs invert int float round trunc floor ceil repr str format"
for _name in (*_BINARY.split(), *(f"r{each}" for each in _BINARY.split()), *_OTHERS.split()):
    setattr(_Size, f"__{_name}__", _watched(f"__{_name}__"))
for _name in ("bit_length", "bit_count", "to_bytes"):
    setattr(_Size, _name, _watched(_name))
