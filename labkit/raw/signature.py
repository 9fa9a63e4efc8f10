"""A compiled kernel's parameters, and the check of a launch's arguments against them."""

import math
import operator
import struct
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from labkit import dtypes
from labkit.backends import is_array, is_device_array
from labkit.dtypes import DType
from labkit.errors import CompileError
from labkit.raw.declarations import Declaration

# The layout of `Signature` in include/signature.cuh.
_MARKER = b"labkit signature v1\0"
_COUNT, _RECORD = struct.Struct("=i"), struct.Struct("=cchii")
_ELEMENTS: dict[tuple[str, int], DType] = {(dtype.kind, dtype.itemsize): dtype for dtype in dtypes.REAL}


class Address(int):
    """Of a device array whose like has passed its parameter's checks before."""


@dataclass(frozen=True)
class KernelParameter(ABC):
    label: str
    size: int

    @abstractmethod
    def convert(self, value: Any) -> Any:
        """The argument in the form that a launch takes. Raises if it does not suit."""

    def wrong_type(self, wanted: str, value: Any) -> TypeError:
        given = f"an array of {value.dtype}" if is_array(value) else repr(value)
        return TypeError(f"{self.label} takes {wanted}, not {given[:80]}.")


@dataclass(frozen=True)
class Pointer(KernelParameter):
    accepted: tuple[DType, ...]  # empty for void* and pointers to structs
    writable: bool
    alignment: int

    def convert(self, value: Any) -> Any:
        """A device array's address, a host array itself, or None for a null pointer."""
        if value is None or type(value) is Address:
            return value
        on_host = isinstance(value, np.ndarray)
        if not on_host and not is_device_array(value):
            raise self.wrong_type("an array", value)
        if value.dtype not in self.accepted and (self.accepted or value.dtype.hasobject):
            raise self.wrong_type(f"an array of {self.accepted[0] if self.accepted else 'numbers'}", value)
        if not (value.flags.c_contiguous if on_host else value._c_contiguous):  # CuPy's `flags` is slow
            raise ValueError(
                f"{self.label} is not C-contiguous (shape {value.shape}, strides {value.strides}), and a "
                "kernel sees only its address. Pass ascontiguousarray(...), or a flat view and the strides."
            )
        if on_host and self.writable and not value.flags.writeable:
            raise ValueError(f"{self.label} is a read-only array, but the pointer is not declared const.")
        address = value.ctypes.data if on_host else value.data.ptr
        if address % self.alignment and value.size:
            raise ValueError(
                f"{self.label} is misaligned: its type needs a multiple of {self.alignment} bytes, "
                f"and the array starts {address % self.alignment} bytes past one."
            )
        return value if on_host else address


@dataclass(frozen=True)
class Integer(KernelParameter):
    dtype: DType
    lowest: int
    highest: int

    def convert(self, value: Any) -> bytes:
        if type(value) is not int:
            if not isinstance(value, int | np.integer | np.bool_):
                raise self.wrong_type("a bool" if self.dtype == dtypes.BOOL else "an integer", value)
            value = int(value)
        if not self.lowest <= value <= self.highest:
            raise OverflowError(f"{self.label} has type {self.dtype}, which cannot hold {value}.")
        return value.to_bytes(self.size, "little", signed=self.lowest < 0)


@dataclass(frozen=True)
class Real(KernelParameter):
    dtype: DType

    def convert(self, value: Any) -> bytes:
        try:
            if type(value) is float and self.size > 2:
                return struct.pack("=f" if self.size == 4 else "=d", value)
            return self._round(value)
        except OverflowError:
            raise OverflowError(f"{self.label} has type {self.dtype}, which cannot hold {value}.") from None

    def _round(self, value: Any) -> bytes:
        numeric = isinstance(value, np.generic) and dtypes.kind(value.dtype) in "biuf"
        if not numeric and not isinstance(value, int | float):
            raise self.wrong_type("a real number", value)
        exact = np.asarray(value)
        rounded = dtypes.cast(np.asarray(float(value)) if exact.dtype.hasobject else exact, self.dtype)
        if math.isinf(float(rounded)) and math.isfinite(float(value)):
            raise OverflowError
        return rounded.tobytes()


@dataclass(frozen=True)
class Record(KernelParameter):
    """A struct or vector passed by value."""

    accepted: tuple[DType, ...]  # the complex dtype that a float2 or double2 stands for

    def convert(self, value: Any) -> bytes:
        if self.accepted and isinstance(value, complex | np.complexfloating):
            return np.asarray(value, self.accepted[0]).tobytes()
        content = value.tobytes() if isinstance(value, np.void) else value
        if not isinstance(content, bytes) or len(content) != self.size:
            raise self.wrong_type(
                f"a struct of {self.size} bytes (a NumPy structured scalar, or bytes)", value
            )
        return content


class KernelSignature:
    def __init__(self, binary: bytes, kernel: Declaration) -> None:
        start = binary.rfind(_MARKER) + len(_MARKER)
        if start < len(_MARKER):
            raise CompileError(
                f"The binary of {kernel.name} does not describe its parameters. Check its options."
            )
        (count,) = _COUNT.unpack_from(binary, start)
        start += _COUNT.size
        names = [declared.name for declared in kernel.parameters or ()]
        names = names if len(names) == count else [""] * count  # a macro or #if stands among them
        self.names = [name or f"#{position}" for position, name in enumerate(names, 1)]
        self.kernel = kernel.name
        records = _RECORD.iter_unpack(binary[start : start + count * _RECORD.size])
        self.parameters = [
            _parameter(f"Argument {name} of {kernel.name}", *record)
            for name, record in zip(self.names, records, strict=True)
        ]
        self.written = [
            i for i, each in enumerate(self.parameters) if isinstance(each, Pointer) and each.writable
        ]
        self._converters = [parameter.convert for parameter in self.parameters]

    def convert(self, arguments: Sequence[Any]) -> list[Any]:
        """What `Pointer.convert` gives for each pointer, and bytes for each value."""
        if len(arguments) != len(self.parameters):
            declared = f"{self.kernel}({', '.join(self.names)})"
            raise TypeError(f"{declared} takes {len(self.names)} arguments, not {len(arguments)}.")
        return list(map(operator.call, self._converters, arguments))


def _parameter(
    label: str, access: bytes, kind: bytes, element_size: int, size: int, alignment: int
) -> KernelParameter:
    element = _ELEMENTS.get((kind.decode(), element_size))
    is_pair = kind == b"f" and element_size > 2 and size == 2 * element_size
    as_complex = (np.dtype(f"c{size}"),) if is_pair else ()
    if access != b"v":
        as_bool = (dtypes.BOOL,) if element_size == 1 else ()  # masks are often read as bytes
        accepted = () if element is None else (element, *as_complex, *as_bool)
        return Pointer(label, 8, accepted, access == b"w", alignment)
    if element is None or size != element_size:
        return Record(label, size, as_complex)
    if element == dtypes.BOOL:
        return Integer(label, size, element, 0, 1)
    if element.kind in "iu":
        return Integer(label, size, element, np.iinfo(element).min, np.iinfo(element).max)
    return Real(label, size, element)
