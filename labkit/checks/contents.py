"""How a trial's buffers are filled and examined: from the host, or where they lie."""

from collections.abc import Sequence
from math import prod
from pathlib import Path

import numpy as np

from labkit import dtypes
from labkit.backends import is_device_array
from labkit.backends.base import Array, Backend
from labkit.backends.launch import Launch
from labkit.checks.guarded import GuardedArray
from labkit.engine.headers import read
from labkit.layout import Shape, ceil_div
from labkit.numerics import ulp
from labkit.reference.repetition import Repetition, Span, block_of

INPUT_POISON = 0x99  # not an output's, or a copy that ran past the end would leave the guard band as it was
ELEMENTS_HEADER = Path(__file__).with_name("elements.cuh")
_MOST_DIMS = 32  # as in elements.cuh
_THREADS = 256

# Values that stand for all of a result, and where they lie in it. None: they are the whole result.
Sample = tuple[np.ndarray, np.ndarray | None]


class HostContents:
    """NumPy writes every byte and looks at it afterwards, those between a view's elements too."""

    def __init__(self, arrays: Sequence[GuardedArray], data: Sequence[np.ndarray]) -> None:
        self._images = [array.image(INPUT_POISON) for array in arrays]
        for array, image, values in zip(arrays, self._images, data, strict=True):
            array.elements(image)[...] = values

    def write(self, position: int, array: GuardedArray) -> None:
        array.write(self._images[position])

    def is_intact(self, position: int, array: GuardedArray, is_overwritten: bool) -> bool:
        now, image = array.read(), self._images[position]
        if is_overwritten:
            array.elements(now)[...] = array.elements(image)
        return np.array_equal(now, image)

    def stray_write(self, out: GuardedArray, poison: int) -> str:
        offset = out.first_stray_write(out.read(), poison)
        if offset is None:
            return ""
        return f"wrote outside its output, at byte {offset} of an array of {out.spec.nbytes} bytes"

    def samples(self, number: int, result: Array) -> list[Sample]:
        return [(ulp.on_host(result), None)]


class DeviceContents:
    """Kernels spread the data, which may be a few rows that repeat, and compare them. See repeated.cuh."""

    def __init__(
        self, backend: Backend, data: Sequence[np.ndarray], repetition: Repetition | None, seed: int
    ) -> None:
        self._backend, self._repetition, self._seed = backend, repetition, seed
        self._data = [backend.upload(x) for x in data]
        self._differs = backend.buffer(4)

    def write(self, position: int, array: GuardedArray) -> None:
        array.poison(INPUT_POISON)
        self._spread(position, array, only_compare=False)

    def is_intact(self, position: int, array: GuardedArray, is_overwritten: bool) -> bool:
        self._backend.fill(self._differs, 0)
        if not is_overwritten:
            self._spread(position, array, only_compare=True)
        return not self._backend.download(self._differs).any() and array.guards_hold(INPUT_POISON)

    def stray_write(self, out: GuardedArray, poison: int) -> str:
        return "" if out.guards_hold(poison) else "wrote outside its output"

    def samples(self, number: int, result: Array) -> list[Sample]:
        """The least and the greatest of each element's repeats. If those two are right, all are."""
        backend, repetition = self._backend, self._repetition
        if not repetition or not (span := repetition.outputs[number]) or not result.size:
            return [(ulp.on_host(result), None)]
        if is_device_array(result) != (backend.name == "cuda"):
            result = backend.upload(ulp.on_host(result))
        shape = repetition.shrunk(result.shape, span)
        parts = result.itemsize // dtypes.real_part(result.dtype).itemsize
        values, places = (
            backend.buffer(2 * prod(shape) * result.itemsize),
            backend.buffer(16 * prod(shape) * parts),
        )
        backend.run(self._launch("labkit_extremes", result, span), result, values, places)
        extremes = backend.download(values).view(result.dtype).reshape(2, *shape)
        flat = backend.download(places).view(np.int64).reshape(2, -1)[:, ::parts] // parts
        samples: list[Sample] = list(zip(extremes, flat, strict=True))
        return samples[:1] if extremes[0].tobytes() == extremes[1].tobytes() else samples

    def _spread(self, position: int, guarded: GuardedArray, only_compare: bool) -> None:
        array, span = guarded.arrays[0], self._repetition.inputs[position] if self._repetition else None
        if array.size:
            launch = self._launch("labkit_repeat", array, span, only_compare)
            self._backend.run(launch, array, self._data[position], self._differs)

    def _launch(self, entry: str, array: Array, span: Span, only_compare: bool = False) -> Launch:
        """A complex number is one more axis, of its two parts."""
        part, shape, strides = dtypes.real_part(array.dtype), array.shape, array.strides
        if part != array.dtype:
            shape, strides = (*shape, 2), (*strides, part.itemsize)
        rows, distinct = (
            (self._repetition.rows, self._repetition.distinct) if self._repetition and span else (1, 1)
        )
        if span and (block := block_of(shape, span, rows)) > 1:  # which is one more axis of the row
            last = span[-1]
            shape = (*shape[:last], shape[last] // block, block, *shape[span.stop :])
            strides = (*strides[:last], strides[last] * block, *strides[last:])
        span, count = span or range(0), prod(shape) // rows * distinct
        infinity = dtypes.top_bits(part) if part in dtypes.FLOATS else 0
        words = [count, rows, distinct, prod(shape[span.stop :]), self._seed]
        words += [part.itemsize, part.kind == "i", infinity, only_compare]
        words += [len(shape), span.start, span.stop, *padded(shape), *padded(strides)]
        source = read(ELEMENTS_HEADER) + read(Path(__file__).with_name("repeated.cuh"))
        # The host's threads take turns, so more of them only cost switches.
        grid = (1, 1) if self._backend.name == "host" else (min(ceil_div(count, _THREADS), 1 << 16), _THREADS)
        return Launch(source, entry, *grid, np.array(words, np.int64).tobytes())


def padded(values: Shape) -> list[int]:
    return [*values, *[0] * (_MOST_DIMS - len(values))]
