"""Other libraries as impls. Each gets its own arrays before the clock starts."""

import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from math import prod
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from labkit.backends import adopt, backend_of, is_array, is_device_array
from labkit.backends.base import Array
from labkit.checks.impl import Unsupported
from labkit.dtypes import BFLOAT16
from labkit.errors import unknown_name
from labkit.ops.selection import astype

LIBRARIES = ("numpy", "cupy", "cupy.fuse", "torch", "torch.compile", "jax")


def is_installed(library: str) -> bool:
    return importlib.util.find_spec(library.partition(".")[0]) is not None


class Peer:
    """`function`, which takes the op's arguments as arrays of `library`, as an impl.

    It is checked like any impl, but keeps its time if it is outside the ULP budget.
    "torch.compile", "jax" and "cupy.fuse" compile it, for each shape. JAX is switched to 64-bit types.
    """

    def __init__(self, library: str, function: Callable[..., Any]) -> None:
        if library not in LIBRARIES:
            raise unknown_name("peer library", library, LIBRARIES)
        self.library, self.function = library, function
        self.__name__ = library
        parameters = (
            inspect.signature(function).parameters.values()
            if inspect.isfunction(function) or inspect.ismethod(function)
            else ()
        )
        self.__signature__ = inspect.Signature([p for p in parameters if p.name != "out"])
        self._compiled: tuple[Any, Any] = None, None

    @property
    def capturable(self) -> bool:
        """JAX launches on a stream of its own."""
        return self.library != "jax"

    def __call__(self, *args: Any, **keywords: Any) -> Array:
        try:
            result = self.bind(args, keywords)()
            return adopt(result.block_until_ready() if self.library == "jax" else result)
        except (MemoryError, Unsupported):
            raise
        except Exception as error:
            raise Unsupported(
                f"{self.library} raises {type(error).__name__}: {str(error).strip()[:200]}"
            ) from error

    def bind(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> Callable[[], Any]:
        if not is_installed(self.library):
            raise Unsupported(f"{self.library} is not installed")
        if self.library == "jax":
            return self._bind_jax(args, keywords)
        if self.library.startswith("torch"):
            function = (
                self.function if self.library == "torch" else self._once(args, keywords, self._torch_compile)
            )
            return partial(function, *map(_as_tensor, args), **keywords)
        if (backend_of(args).name == "host") != (self.library == "numpy"):
            raise Unsupported(f"{self.library} does not run on this back end")
        if self.library == "cupy.fuse":
            fuse = importlib.import_module("cupy").fuse(
                kernel_name="fused"
            )  # a lambda's name does not compile
            return partial(self._once(args, keywords, lambda: fuse(self.function)), *args, **keywords)
        return partial(self.function, *args, **keywords)

    def _once(self, args: Sequence[Any], keywords: Mapping[str, Any], compile: Callable[[], Any]) -> Any:
        """The compiled function, shared by the sets of buffers of one case."""
        key = repr([*map(_kind_of, args), keywords])
        if self._compiled[0] != key:
            self._compiled = key, compile()
        return self._compiled[1]

    def _torch_compile(self) -> Any:
        function = self.function
        # In a worker, a notebook's globals claim to be __main__, where torch.compile would look for them.
        scope = getattr(function, "__globals__", {})
        if scope.get("__name__") == "__main__" and scope is not vars(sys.modules["__main__"]):
            del scope["__name__"]

        def entry(*args: Any, **keywords: Any) -> Any:
            return function(*args, **keywords)

        # After a few shapes for one code object, torch.compile silently runs eagerly. So each gets its own.
        fresh = FunctionType(entry.__code__.replace(), globals(), closure=entry.__closure__)
        return importlib.import_module("torch").compile(fresh, dynamic=False, fullgraph=True)

    def _bind_jax(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> Callable[[], Any]:
        os.environ.setdefault(
            "XLA_PYTHON_CLIENT_PREALLOCATE", "false"
        )  # or it takes three quarters of the GPU
        jax = importlib.import_module("jax")
        jax.config.update("jax_enable_x64", True)
        views = [_View.of(x) if is_array(x) else x for x in args]
        function = self.function

        def with_views(*buffers: Any) -> Any:
            given = iter(buffers)
            return function(*(x.take(next(given)) if isinstance(x, _View) else x for x in views), **keywords)

        buffers = [
            view.buffer(x, jax) for view, x in zip(views, args, strict=True) if isinstance(view, _View)
        ]
        return partial(self._once(args, keywords, lambda: jax.jit(with_views)), *buffers)

    def __reduce__(self) -> tuple[Any, ...]:
        return Peer, (self.library, self.function)


def _kind_of(value: Any) -> Any:
    """All that a compiler may specialise on."""
    if not is_array(value):
        return value
    return value.dtype, value.shape, value.strides, backend_of([value]).address(value) % 16


def _as_tensor(value: Any) -> Any:
    if not is_array(value):
        return value.item() if isinstance(value, np.generic) else value
    if any(stride < 0 for stride in value.strides):
        raise Unsupported("PyTorch has no negative strides")
    torch = importlib.import_module("torch")
    if is_device_array(value):
        return torch.from_dlpack(value)
    return (
        torch.from_numpy(value.view(np.int16)).view(torch.bfloat16)
        if value.dtype == BFLOAT16
        else torch.from_numpy(value)
    )


class _View(NamedTuple):
    """JAX has no views. It gets the whole buffer, and slices it inside jit, where XLA fuses that away."""

    lead: int
    whole: tuple[int, ...]
    slices: tuple[Any, ...]
    axes: tuple[int, ...]
    shape: tuple[int, ...]

    @staticmethod
    def of(array: Array) -> "_View":
        dims = [axis for axis in range(array.ndim) if array.shape[axis] > 1]
        dims.sort(key=lambda axis: -abs(array.strides[axis]))
        strides = [abs(array.strides[axis]) // array.itemsize for axis in dims]
        if not array.size or 0 in strides or any(outer % inner for outer, inner in pairwise(strides)):
            raise Unsupported("JAX cannot take this view by slicing")
        steps = [outer // inner for outer, inner in pairwise([*strides, 1])]
        index = [
            slice(array.shape[axis] - 1, None, -1) if array.strides[axis] < 0 else slice(array.shape[axis])
            for axis in dims
        ]
        lead = (
            backend_of([array]).address(array) % 16 // array.itemsize
            if min(array.strides, default=0) >= 0
            else 0
        )
        whole = (array.shape[dims[0]], *steps) if dims else (1,)
        return _View(lead, whole, (*index, slice(1)), (*np.argsort(dims).tolist(), len(dims)), array.shape)

    def take(self, buffer: Any) -> Any:
        return buffer[self.lead :].reshape(self.whole)[self.slices].transpose(self.axes).reshape(self.shape)

    def buffer(self, array: Array, jax: Any) -> Any:
        backend = backend_of([array])
        buffer = backend.xp.zeros(self.lead + prod(self.whole), array.dtype)
        astype(array, array.dtype, out=self.take(buffer))
        backend.synchronize()
        return (
            jax.dlpack.from_dlpack(buffer)
            if backend.name == "cuda"
            else jax.device_put(buffer, jax.devices("cpu")[0])
        )
