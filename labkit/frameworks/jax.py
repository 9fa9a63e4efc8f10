"""JAX: arrays that are immutable and never views, and a stream of its own."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

import numpy as np

from labkit import dtypes
from labkit.backends import backend_of, is_array
from labkit.backends.base import Array
from labkit.errors import Unsupported
from labkit.frameworks.base import Adapter


class Jax(Adapter):
    capturable = False
    writable = False

    def bind(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> Callable[[], Any]:
        """JAX would narrow a 64-bit array, so a call that has one runs with 64-bit types on."""
        arrays = [x for x in (*args, *keywords.values()) if is_array(x)]
        is_wide = any(dtypes.real_part(x.dtype).itemsize == 8 for x in arrays)
        with _64_bits():
            call = partial(
                self.function, *map(_copied, args), **{name: _copied(x) for name, x in keywords.items()}
            )
        return partial(_call_in_64_bits, call) if is_wide else call

    @staticmethod
    def mark_written(array: Any) -> None:
        raise TypeError("A JAX array is immutable, so it cannot be written to.")

    @staticmethod
    def wait(result: Any) -> None:
        import jax

        jax.block_until_ready(result)

    @staticmethod
    def adopt(array: Any) -> Array | None:
        lacks_dlpack = array.dtype in dtypes.EXTENSIONS and array.device.platform == "cpu"
        return np.asarray(array) if lacks_dlpack else None


class JittedJax(Jax):
    """Compiles the function, with the slicing that stands for each view."""

    def bind(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> Callable[[], Any]:
        views = [_View.of(x) if is_array(x) else x for x in args]
        function = self.function

        def with_views(*buffers: Any) -> Any:
            given = iter(buffers)
            return function(*(x.take(next(given)) if isinstance(x, _View) else x for x in views), **keywords)

        with _64_bits():
            buffers = [view.buffer(x) for view, x in zip(views, args, strict=True) if isinstance(view, _View)]
        return partial(_call_in_64_bits, self._once(args, keywords, lambda: _jax().jit(with_views)), *buffers)


@cache
def _jax() -> Any:
    """Started so that it does not take three quarters of the GPU, unless the user has said otherwise."""
    from unittest.mock import patch  # slow to import

    with patch.dict(os.environ, {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ}):
        import jax

        jax.devices()
    return jax


def _64_bits() -> Any:
    """A context, which leaves the user's own setting as it is."""
    return _jax().enable_x64(True)


def _call_in_64_bits(function: Callable[..., Any], *args: Any) -> Any:
    with _64_bits():
        return function(*args)


def _copied(value: Any) -> Any:
    return _to_jax(value.copy(order="C")) if is_array(value) else value


def _to_jax(dense: Array) -> Any:
    backend, jax = backend_of([dense]), _jax()
    backend.synchronize()
    if backend.name == "cuda":
        return jax.dlpack.from_dlpack(dense)
    return jax.device_put(dense, jax.devices("cpu")[0])


class _View(NamedTuple):
    """JAX has no views. It gets the whole buffer, and slices it inside jit, where XLA fuses that away."""

    lead: int
    whole: tuple[int, ...]
    slices: tuple[Any, ...]
    axes: tuple[int, ...]
    shape: tuple[int, ...]
    is_plain: bool  # then it goes as it is: XLA does not find its row kernels behind a reshape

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
        runs_forwards = min(array.strides, default=0) >= 0
        lead = backend_of([array]).address(array) % 16 // array.itemsize if runs_forwards else 0
        whole = (array.shape[dims[0]], *steps) if dims else (1,)
        axes = (*np.argsort(dims).tolist(), len(dims))
        is_plain = not lead and array.flags.c_contiguous
        return _View(lead, whole, (*index, slice(1)), axes, array.shape, is_plain)

    def take(self, buffer: Any) -> Any:
        if self.is_plain:
            return buffer
        return buffer[self.lead :].reshape(self.whole)[self.slices].transpose(self.axes).reshape(self.shape)

    def buffer(self, array: Array) -> Any:
        if self.is_plain:
            return _copied(array)
        buffer = backend_of([array]).xp.zeros(self.lead + prod(self.whole), array.dtype)
        self.take(buffer)[...] = array
        return _to_jax(buffer)
