"""Whether a function decides anything by its inputs' sizes. If not, one trace serves a range of them."""

import sys
from collections.abc import Sequence
from contextvars import ContextVar
from math import prod
from typing import Any, NoReturn


class SizeUsed(BaseException):
    """It ends the trace at once, past the function's own handlers: the sizes are not real ones."""


class SizeWatch:
    """The sizes that it follows are large primes, so that their multiples can be told from all others."""

    def __init__(self, primes: Sequence[int]) -> None:
        self.primes = primes
        self.is_used = False

    def follows(self, size: int) -> bool:
        return size != 0 and any(size % prime == 0 for prime in self.primes)

    def stop(self) -> NoReturn:
        self.is_used = True
        raise SizeUsed

    def hidden(self, value: Any, kind: "type[HiddenSize]") -> Any:
        """A size or a shape, as the function is to get it."""
        if isinstance(value, tuple) and all(type(each) is int for each in value):
            return HiddenShape(self.hidden(each, kind) for each in value)
        return kind(value, self) if type(value) is int and self.follows(value) else value


# Set while a trace is watched.
size_watch: ContextVar[SizeWatch | None] = ContextVar("size_watch", default=None)


def is_labkits(depth: int) -> bool:
    """Whether the code so many frames above the caller is."""
    return sys._getframe(depth + 1).f_globals.get("__name__", "").partition(".")[0] in (
        "labkit",
        "dataclasses",
    )


class HiddenShape(tuple[Any, ...]):
    def __getitem__(self, index: Any) -> Any:
        part = super().__getitem__(index)
        return HiddenShape(part) if isinstance(index, slice) else part

    def numel(self) -> Any:
        return prod(self)


class HiddenSize:
    """It may be multiplied, divided without a remainder, and given to a view. Any other use stops the trace.

    It is no int, as C code would read one unseen.
    """

    def __init__(self, value: int, watch: SizeWatch) -> None:
        self._value, self._watch = value, watch

    def _number(self, other: Any) -> int:
        if not isinstance(other, HiddenSize | int):
            self._watch.stop()
        return other._value if isinstance(other, HiddenSize) else other

    def __mul__(self, other: Any) -> Any:
        return self._watch.hidden(self._value * self._number(other), type(self))

    __rmul__ = __mul__

    def __floordiv__(self, other: Any) -> Any:
        quotient, rest = divmod(self._value, self._number(other))
        return self._watch.stop() if rest else self._watch.hidden(quotient, type(self))

    def __eq__(self, other: object) -> bool:
        return True if isinstance(other, HiddenSize) and other._value == self._value else self._watch.stop()

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __index__(self) -> int:
        return self._value if is_labkits(1) else self._watch.stop()

    def __repr__(self) -> str:
        """A log that has kept it may be read after the trace."""
        return self._watch.stop() if size_watch.get() is self._watch else "<any size>"


def _stop(self: HiddenSize, *others: Any) -> NoReturn:
    self._watch.stop()


_BINARY = "add sub truediv mod divmod pow lshift rshift and or xor"
_OTHERS = "rfloordiv lt le gt ge hash bool neg pos abs invert int float round trunc floor ceil"
for _name in (*_BINARY.split(), *(f"r{each}" for each in _BINARY.split()), *_OTHERS.split()):
    setattr(HiddenSize, f"__{_name}__", _stop)


class WatchedShape:
    """A node's `shape` while a trace is watched. At any other time the node's own attribute hides this."""

    def __get__(self, node: Any, owner: type) -> Any:
        if node is None:
            return self
        shape, watch = node.watched_shape, size_watch.get()
        return shape if watch is None or is_labkits(1) else watch.hidden(shape, HiddenSize)
