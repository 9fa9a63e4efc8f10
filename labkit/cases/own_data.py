"""A user's own arrays, as the data of a case."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from labkit import dtypes
from labkit.backends import backend_of
from labkit.layout import VECTOR_BYTES, Layout, layout_of


@dataclass(frozen=True)
class OwnData:
    digest: str
    arrays: tuple[np.ndarray, ...] = field(compare=False, repr=False)


def copy_of(arrays: list[Any]) -> OwnData:
    """On the host, so that later writes to the originals change nothing."""
    copies = tuple(np.array(backend_of([x]).download(x), order="C") for x in arrays)
    digest = hashlib.sha256()
    for copy in copies:
        digest.update(copy.reshape(-1).view(np.uint8).data)
        copy.flags.writeable = False
    return OwnData(digest.hexdigest()[:8], copies)


def layout_name(array: Any) -> str:
    """The layout that gives an array the same strides and alignment."""
    address = backend_of([array]).address(array)
    return name_of_layout(layout_of(dtypes.as_dtype(array.dtype), array.shape, array.strides, address))


def name_of_layout(layout: Layout) -> str:
    if not layout.size:
        return "dense"
    lanes, before = max(1, VECTOR_BYTES // layout.dtype.itemsize), -layout.reach()[0]
    skip = (layout.phase // layout.dtype.itemsize - before) % lanes
    if layout.is_dense:
        return f"offset:{skip}" if skip else "dense"
    return f"view:{','.join(map(str, (before + skip, *layout.strides)))}"
