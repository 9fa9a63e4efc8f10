"""Keys under which two values are equal only if they trace alike: 0.0 is not -0.0, and 1 is not True."""

import struct
from collections.abc import Iterable
from dataclasses import is_dataclass
from types import MethodType
from typing import Any

import numpy as np

_AS_THEY_ARE = frozenset((int, bool, str, bytes, type, type(None)))
_MOST_BYTES = 1 << 16  # a larger array is not worth a copy at each call
_MOST_DEPTH = 8  # a value may contain itself
_bits = struct.Struct("d").pack


def exact(value: Any, depth: int = 0) -> object:
    """Data is keyed by its contents. Any other object is keyed by identity, and needs a Watch."""
    kind = type(value)
    if kind is float:
        return _bits(value)
    if kind in _AS_THEY_ARE:
        return kind, value
    if kind is tuple and all(type(item) is int for item in value):  # axes
        return value
    if kind.__eq__ is object.__eq__ and kind.__hash__ is object.__hash__:
        return kind, value
    if issubclass(kind, np.dtype):
        return kind, value
    if kind is complex:
        return kind, _bits(value.real), _bits(value.imag)
    if issubclass(kind, np.generic) or is_small_array(value):
        return kind, value.dtype, value.shape, value.tobytes()
    parts = _parts(value) if depth < _MOST_DEPTH else None
    if parts is None:
        return MethodType(id, value)  # holds its object, and compares and hashes it by identity
    return kind, *[exact(part, depth + 1) for part in parts]


def is_small_array(value: Any) -> bool:
    return type(value) is np.ndarray and value.nbytes <= _MOST_BYTES and not value.dtype.hasobject


def content_keys(values: Iterable[Any]) -> set[object]:
    """Of those values whose keys do not tell them from a copy."""
    return {exact(value) for value in values if _parts(value) is not None or is_small_array(value)}


def _parts(value: Any) -> Any:
    kind = type(value)
    if kind in (tuple, list, set, frozenset):
        return value
    if kind is dict:
        return [*value, *value.values()]
    if issubclass(kind, tuple):
        return [*value, object.__getstate__(value)]
    if is_dataclass(kind) and kind.__dataclass_params__.eq:  # type: ignore[attr-defined]
        return [object.__getstate__(value)]
    return None
