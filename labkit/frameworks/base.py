"""What an adapter provides."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, ClassVar

from labkit.backends import backend_of, is_array
from labkit.backends.base import Array


class Adapter:
    """Calls a function on one library's arrays. This one hands over the back end's own.

    An adapter imports its library only to call a function. The static methods are used once it is imported.
    """

    capturable: ClassVar[bool] = True  # whether its work goes to the current stream, and so into a CUDA graph
    writable: ClassVar[bool] = True
    saves_values: ClassVar[bool] = False  # `bind` computes from the inputs, so new data need a new call

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._compiled: tuple[str, Any] = "", None

    def bind(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> Callable[[], Any]:
        """The call, with the back end's arrays converted beforehand. Raises Unsupported if one cannot be."""
        return partial(self.function, *args, **keywords)

    @staticmethod
    def wait(result: Any) -> None:
        """Return once the work behind `result` has been given to the device."""

    @staticmethod
    def require_launched() -> None:
        """After a call on a GPU: raises the error of a launch that it did not check."""

    @staticmethod
    def adopt(array: Any) -> Array | None:
        """One of the library's arrays as the back end's, where DLPack alone would not do."""
        return None

    @staticmethod
    def mark_written(array: Any) -> None:
        """Told before labkit writes to one of the library's arrays. Raises if it must not."""

    @staticmethod
    def on_stream(stream: int, device: int) -> AbstractContextManager[Any]:
        """Makes a CUDA stream the library's current one."""
        return nullcontext()

    @staticmethod
    def release() -> None:
        """Give back memory that the library has cached."""

    def _once(self, args: Sequence[Any], keywords: Mapping[str, Any], compile: Callable[[], Any]) -> Any:
        """The compiled function, shared by the sets of buffers of one case."""
        key = repr([map_arrays(_kind_of, tuple(args)), keywords])
        if self._compiled[0] != key:
            self._compiled = key, compile()
        return self._compiled[1]


def map_arrays(function: Callable[[Array], Any], value: Any) -> Any:
    """An argument with each array replaced. It may be a tuple, as a gradient's cotangents are."""
    if type(value) is tuple:
        return tuple(map_arrays(function, member) for member in value)
    return function(value) if is_array(value) else value


def arrays_in(values: Iterable[Any]) -> list[Array]:
    """In the order in which `map_arrays` meets them."""
    arrays: list[Array] = []
    map_arrays(arrays.append, tuple(values))
    return arrays


def _kind_of(array: Array) -> Any:
    """All that a compiler may specialise on."""
    return array.dtype, array.shape, array.strides, backend_of([array]).address(array) % 16
