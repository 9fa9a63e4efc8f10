"""An operand's memory: its elements, the gaps between them, and a guard band at each end."""

import numpy as np

from labkit.backends import is_device_array
from labkit.backends.base import Array, Backend
from labkit.cases.case import ArraySpec
from labkit.cases.layouts import place
from labkit.dtypes import UINT8
from labkit.layout import ceil_div

GUARD_BYTES = 8192  # a block of 512 threads that all overrun by a vector
_ALIGNMENT = 256


class GuardedArray:
    """An array between guard bands, or several `copies` side by side for a timer to rotate through."""

    def __init__(self, backend: Backend, spec: ArraySpec, copies: int = 1, guard: int = GUARD_BYTES) -> None:
        self.backend, self.spec, self._guard = backend, spec, guard
        size = spec.dtype.itemsize
        self.length, offset, strides = place(spec.shape, spec.layout)
        self._start, self._strides = guard + offset * size, tuple(stride * size for stride in strides)
        self.pitch = ceil_div(self.length * size, _ALIGNMENT) * _ALIGNMENT
        self.nbytes = 2 * guard + (copies - 1) * self.pitch + self.length * size
        self.buffer = backend.buffer(self.nbytes)
        self.arrays = [
            backend.view(self.buffer, self._start + copy * self.pitch, spec.dtype, spec.shape, self._strides)
            for copy in range(copies)
        ]

    @property
    def memory(self) -> Array:
        """The first array's elements, and the gaps between them, in one aligned dimension."""
        size = self.spec.dtype.itemsize
        return self.backend.view(self.buffer, self._guard, self.spec.dtype, (self.length,), (size,))

    def holds(self, array: Array) -> bool:
        """Whether it starts in this memory."""
        is_here = is_device_array(array) == is_device_array(self.buffer)
        return is_here and 0 <= self.backend.address(array) - self.backend.address(self.buffer) < self.nbytes

    def image(self, poison: int) -> np.ndarray:
        """Bytes on the host, to fill in and `write`."""
        return np.full(self.nbytes, poison, UINT8)

    def elements(self, image: np.ndarray) -> np.ndarray:
        """The first array's elements within such bytes."""
        if 0 in self.spec.shape:
            return np.empty(self.spec.shape, self.spec.dtype)
        return np.ndarray(self.spec.shape, self.spec.dtype, image, self._start, self._strides)

    def write(self, image: np.ndarray) -> None:
        self.backend.write(self.buffer, image)

    def read(self) -> np.ndarray:
        return self.backend.download(self.buffer).copy()

    def poison(self, byte: int) -> None:
        self.backend.fill(self.buffer, byte)

    def first_stray_write(self, image: np.ndarray, poison: int) -> int | None:
        """The byte offset, from the array's first element, of the first slot outside it that was written."""
        outside = image.copy()
        self.elements(outside)[...] = self.elements(self.image(poison))
        touched = outside != poison
        if not touched.any():
            return None
        offset = int(touched.argmax()) - self._start
        return offset - offset % self.spec.dtype.itemsize

    def guards_hold(self, poison: int) -> bool:
        """Whether the bands at both ends are still poison."""
        bands = (self.buffer[: self._guard], self.buffer[self.nbytes - self._guard :])
        return all((self.backend.download(band) == poison).all() for band in bands)


def as_bytes(array: Array) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(UINT8)
