"""The distinct element tuples of large arrays, found where the arrays live. See palette.cuh."""

from collections.abc import Sequence
from math import prod

import numpy as np

from labkit.backends.base import Array, Backend
from labkit.checks.guarded import palette_launch
from labkit.layout import Layout, Shape

MOST_ARRAYS, _MOST_DIMS = 8, 32
_CAPACITY = 1 << 20


def find_tuples(
    backend: Backend, arrays: Sequence[Array], shape: Shape
) -> tuple[np.ndarray, list[np.ndarray]] | None:
    """A flat index for each distinct tuple, and each array's values there. None if they are too many."""
    width = 1 + 2 * len(arrays)
    capacity = min(_CAPACITY, 1 << (prod(shape) - 1).bit_length())
    words = [prod(shape), len(shape), len(arrays), 4 * capacity, capacity, *padded(shape)]
    for array in arrays:
        axes = tuple(range(len(shape) - array.ndim, len(shape)))
        strides = Layout(array.dtype, array.shape, array.strides).placed(axes, shape).strides
        words += [backend.address(array), array.itemsize, *padded(strides)]
    words += [0] * (2 + _MOST_DIMS) * (MOST_ARRAYS - len(arrays))
    table, records, found = (backend.buffer(8 * count) for count in (4 * capacity, width * capacity, 1))
    backend.fill(table, 0)
    backend.fill(found, 0)
    backend.run(palette_launch(backend, "labkit_distinct", prod(shape), words), table, records, found)
    count = int(backend.download(found).view(np.uint64)[0])
    if count > capacity:
        return None
    rows = backend.download(records[: 8 * width * count]).view(np.int64).reshape(count, width)
    rows = rows.take(rows[:, 0].argsort(), axis=0)
    fields = [
        rows.view(np.uint8)[:, 8 + 16 * i :][:, : x.itemsize].view(x.dtype) for i, x in enumerate(arrays)
    ]
    return rows[:, 0], [field.ravel() for field in fields]


def padded(values: Shape) -> list[int]:
    return [*values, *[0] * (_MOST_DIMS - len(values))]
