"""`concatenate`, `stack` and `flip`: steps in a fused function, and a kernel each on arrays."""

import inspect
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from labkit.api.declare import fuse
from labkit.api.op import Op
from labkit.backends.base import Array
from labkit.trace import views
from labkit.trace.nodes import Traced


def concatenate(arrays: Sequence[Array], axis: int | None = 0) -> Array:
    """Join arrays along an existing axis, and promote them to one dtype.

    It takes traced values inside a fused function, and arrays outside one.

    Args:
        arrays: Their shapes must match except along `axis`.
        axis: The axis to join along. With `None`, the arrays are flattened first.
    """
    return _call(views.concatenate, arrays, axis)


def stack(arrays: Sequence[Array], axis: int = 0) -> Array:
    """Join arrays along a new axis, and promote them to one dtype.

    It takes traced values inside a fused function, and arrays outside one.

    Args:
        arrays: They must all have the same shape.
        axis: The position of the new axis.
    """
    return _call(views.stack, arrays, axis)


def flip(x: Array, axis: int | tuple[int, ...] | None = None) -> Array:
    """Reverse the order of elements along some axes.

    Args:
        x: A traced value inside a fused function, or an array outside one.
        axis: One axis, a tuple of axes, or `None` for all.
    """
    return views.flip(x, axis) if isinstance(x, Traced) else _flip(x, axis=axis)


_flip = fuse(lambda x, *, axis: views.flip(x, axis), name="flip")


def _call(join: Callable[..., Traced], arrays: Sequence[Array], axis: int | None) -> Array:
    if not isinstance(arrays, list | tuple) or not arrays or any(isinstance(x, Traced) for x in arrays):
        return join(arrays, axis)
    return _joining(join, len(arrays))(*arrays, axis=axis)


@cache
def _joining(join: Callable[..., Traced], count: int) -> Op:
    def function(*arrays: Traced, axis: Any) -> Traced:
        return join(arrays, axis)

    parameters = [inspect.Parameter(f"x{i}", inspect.Parameter.POSITIONAL_ONLY) for i in range(count)]
    parameters.append(inspect.Parameter("axis", inspect.Parameter.KEYWORD_ONLY))
    function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return fuse(function, name=join.__name__)
