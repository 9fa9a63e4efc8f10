"""What a caller passes, as the arrays and numbers that a program takes."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from labkit import dtypes
from labkit.backends import is_array, is_device_array
from labkit.backends.base import Allocating, Array, Backend
from labkit.frameworks import adopt, is_tensor, mark_written
from labkit.layout import Layout, layout_of
from labkit.spec.signature import Signature
from labkit.trace.builtins import builtin

# A subclass of a Python number, such as an enum, is added at first sight.
number_types: set[type] = {*dtypes.WEAK_TYPES, *(x.type for x in dtypes.ALL), np.longlong, np.ulonglong}
device_types: set[type] = set()  # learnt at first sight, so that CuPy is never imported for a host call


def is_number(value: Any) -> bool:
    if isinstance(value, dtypes.WEAK_TYPES):
        number_types.add(type(value))
    return type(value) in number_types


def adopt_all(signature: Signature, inputs: Sequence[Any], out: Array) -> tuple[list[Any], Array]:
    named = zip(signature.input_names, inputs, strict=True)
    operands = [_as_operand(f"{signature.op_name}: {name}", value) for name, value in named]
    label = f"{signature.op_name}: out"
    if isinstance(out, tuple):
        return operands, tuple(_as_out(label, each) for each in out)
    return operands, out if out is None else _as_out(label, out)


def _as_out(label: str, out: Array) -> Array:
    if not is_tensor(out):  # which is marked when it is written
        mark_written(out)
    if not is_array(adopt(out)):
        raise TypeError(f"{label} must be an array, or a tuple of them, not {type(out).__name__}.")
    if isinstance(out, np.ndarray) and not out.flags.writeable:
        raise ValueError("`out` is read-only. Pass a writable array.")
    return _as_operand(label, out)


def _as_operand(label: str, given: Any) -> Any:
    """As one of the types that a call knows at sight."""
    value = adopt(given)
    if is_device_array(value):
        device_types.add(type(value))
    elif isinstance(value, np.ndarray):
        if hasattr(value, "mask"):
            raise TypeError(f"{label} is a masked array, whose mask would be lost. Pass its `filled()`.")
        value = np.asarray(value)
    elif isinstance(value, np.generic):
        dtypes.as_dtype(value.dtype)
    if not is_array(value) and not is_number(value):
        raise TypeError(f"{label} must be an array or a number, not {type(given).__name__}. Use asarray.")
    return value


def layout_in(array: Array, backend: Backend) -> Layout:
    return layout_of(dtypes.as_dtype(array.dtype), array.shape, array.strides, backend.address(array))


def each_of(out: Any) -> tuple[Any, ...]:
    return out if isinstance(out, tuple) else (out,)


def with_copies(inputs: Sequence[Any], positions: Sequence[int], memory: Allocating | None) -> list[Any]:
    with memory or nullcontext():
        return [_copied(x) if i in positions else x for i, x in enumerate(inputs)]


def _copied(array: Array) -> Array:
    if is_array(array) and array.dtype in dtypes.FP8:  # a tensor would not lie in a graph's memory
        return _copied(array.view(dtypes.UINT8)).view(array.dtype)
    return builtin("astype")(array, array.dtype)


def read_parameter(name: str, value: Any) -> Any:
    array = adopt(value)
    if array.size != 1:
        raise ValueError(f"{name} must be one number, but has shape {array.shape}.")
    return array.dtype.type(array.item())  # strong, as the array is


def wider_float(*arrays: Any) -> dtypes.DType | None:
    """What a sum of the first adds in, if the others are its `out`. None leaves it to the sum."""
    found = [dtypes.as_dtype(each.dtype) for each in arrays if is_array(each)]
    if len(found) > 1 and found[0].kind in "iu" and found[0].itemsize >= 4:  # in 64 bits these can wrap
        found[0] = dtypes.FLOAT64
    return dtypes.common(*found) if found and all(dtypes.kind(each) in "fc" for each in found) else None
