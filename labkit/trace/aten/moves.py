"""ATen's ops that copy elements to other places."""

from collections.abc import Sequence
from itertools import chain

from labkit.dtypes import as_dtype
from labkit.trace import views
from labkit.trace.aten.values import expanded, full
from labkit.trace.nodes import Traced


def _along(x: Traced, axis: int, start: int | None, stop: int | None) -> Traced:
    return x[(*[slice(None)] * (axis % x.ndim), slice(start, stop))]


def cat(tensors: Sequence[Traced], dim: int = 0) -> Traced:
    """PyTorch skips an empty vector, whatever the rank of the others."""
    return views.concatenate([x for x in tensors if x.shape != (0,)] or tensors, dim)


def roll(x: Traced, shifts: Sequence[int], dims: Sequence[int] = ()) -> Traced:
    if not dims:
        return roll(x.reshape(-1), shifts, [0]).reshape(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        cut = -shift % max(x.shape[dim], 1)
        x = views.concatenate([_along(x, dim, cut, None), _along(x, dim, None, cut)], dim)
    return x


def repeat(x: Traced, repeats: Sequence[int]) -> Traced:
    shape = (1,) * (len(repeats) - x.ndim) + x.shape
    pairs = list(zip(repeats, shape, strict=True))
    spaced = x.reshape([size for own in shape for size in (1, own)])
    return expanded(spaced, tuple(chain(*pairs))).reshape([times * size for times, size in pairs])


def constant_pad(x: Traced, pad: Sequence[int], value: float = 0) -> Traced:
    """`pad` has a pair for each axis from the last. A negative width crops."""
    for number, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        axis = x.ndim - 1 - number
        shapes = [(*x.shape[:axis], max(width, 0), *x.shape[axis + 1 :]) for width in (before, after)]
        first, last = (full(shape, value, as_dtype(x.dtype)) for shape in shapes)
        padded = views.concatenate([first, x, last], axis)
        x = _along(padded, axis, max(-before, 0), min(after, 0) or None)
    return x


def pixel_shuffle(x: Traced, factor: int) -> Traced:
    *batch, channels, height, width = x.shape
    planes = channels // factor**2
    parts = x.reshape(-1, factor, factor, height, width).transpose(0, 3, 1, 4, 2)
    return parts.reshape(*batch, planes, height * factor, width * factor)


def pixel_unshuffle(x: Traced, factor: int) -> Traced:
    *batch, channels, height, width = x.shape
    parts = x.reshape(-1, height // factor, factor, width // factor, factor).transpose(0, 2, 4, 1, 3)
    return parts.reshape(*batch, channels * factor**2, height // factor, width // factor)
