"""A trial whose arrays are filled and examined where they live: for benchmarks, and past 2^31 elements."""

from math import prod

import numpy as np

from labkit import dtypes
from labkit.backends import is_device_array
from labkit.backends.base import Array, Backend
from labkit.cases import values
from labkit.cases.case import VALUES
from labkit.checks import distinct
from labkit.checks.guarded import GUARD_BYTES, GuardedArray
from labkit.checks.outcome import Outcome
from labkit.checks.repeated import RepeatedTrial
from labkit.checks.trial import Trial
from labkit.reference.expected import Expected
from labkit.reference.oracle import Oracle
from labkit.spec.contract import CallOperand

_COMBINATIONS = 1 << 16  # of the inputs' palettes
_ON_DEVICE_FROM = 1 << 17  # elements; NumPy is quicker on fewer
_MOST_COLOURS = 1 << 22
_TABLE_ELEMENTS = 1 << 22


class LargeTrial(Trial):
    """Every element is still checked: see palette.cuh."""

    def load(self, varied: bool = False) -> None:
        self._seeds = self.rng.integers(0, 2**62, len(self.arrays)).tolist()
        self._palettes = []
        for array, operand in zip(self.arrays, self.call.arrays, strict=True):
            count, style = self._colours(array, operand), values.VARIED if varied else self.case.values
            self._palettes.append(values.draw(self.rng, count, array.spec.dtype, operand, style))
        self.restore()
        self.wanted_on_device = []
        self._on_host = False
        if not self._on_device:
            self._download()
        elif self.oracle.is_elementwise:  # so that a scalar that the op refuses raises here
            self.oracle.elementwise([palette[:1] for palette in self._palettes])
        elif self._looks_up:
            self.wanted_on_device = [self._looked_up()]
        else:
            self.wanted_on_device = self.oracle.stepwise([array.arrays[0] for array in self.arrays])

    def _colours(self, array: GuardedArray, operand: CallOperand) -> int:
        """The size of an operand's palette."""
        if not self._on_device:  # few values would round alike in a sum, and few rows would stay in the cache
            return max(1, array.length if operand.role == "index" else min(array.length, _MOST_COLOURS))
        if self._looks_up:
            row = self.call.elements // max(prod(array.spec.shape), 1)
            return max(16, min(4096, _TABLE_ELEMENTS // max(row, 1)))
        numbers = sum(x.dtype != dtypes.BOOL for x in self.case.arrays)
        return round(_COMBINATIONS ** (1 / max(1, numbers)))

    def restore(self) -> None:
        for array, palette, seed in zip(self.arrays, self._palettes, self._seeds, strict=True):
            array.scatter(palette, seed)

    @property
    def _looks_up(self) -> bool:
        """Whether each element of the one input gives a row of the result."""
        return (
            self.contract.pointwise
            and not self.oracle.is_elementwise
            and [bool(x.shape) for x in self.case.arrays] == [True]
        )

    @property
    def _on_device(self) -> bool:
        known = self.oracle.is_elementwise or self._looks_up or self.oracle.compares_unfused
        return known and len(self.arrays) < distinct.MOST_ARRAYS and self.call.elements >= _ON_DEVICE_FROM

    def _download(self) -> None:
        self._host = [np.array(self.backend.download(array.arrays[0])) for array in self.arrays]
        self.expected = self.oracle.expected(self._host, self.backend)
        self._on_host = True

    def _looked_up(self) -> Array:
        """The reference's row for each colour of the palette, gathered by the colour of each element."""
        (array,), (palette,), (seed,) = self.arrays, self._palettes, self._seeds
        added, shape = self.call.added_axes, array.spec.shape
        last = list(range(-len(added), 0))
        column = palette.reshape(-1, *[1] * (len(shape) - 1))
        (table,) = self.oracle.reference([column], self.case.params).values
        table = np.ascontiguousarray(np.moveaxis(table, added, last))
        colours = GuardedArray(self.backend, array.spec._replace(dtype=dtypes.INT32))
        colours.scatter(np.arange(len(palette), dtype=np.int32), seed)
        rows = self.backend.upload(table.reshape(len(palette), -1).view(np.uint8))
        known = rows.take(colours.arrays[0].ravel(), axis=0).view(table.dtype)
        return self.backend.xp.moveaxis(known.reshape(*shape, *table.shape[len(shape) :]), last, added)

    def _inputs_intact(self) -> list[bool]:
        each = zip(self.arrays, self._palettes, self._seeds, strict=True)
        return [array.scatter(palette, seed, only_compare=True) for array, palette, seed in each]

    def _stray_write(self, out: GuardedArray) -> str:
        return "" if out.guards_hold(self.poison) else "wrote outside its output"

    def _compare(self, number: int, result: Array, guarded: bool) -> Outcome:
        in_place = self._on_device and is_device_array(result) == (self.backend.name == "cuda")
        if in_place and (outcome := self._judged_on_device(number, result, guarded)):
            return outcome
        if not self._on_host:
            self._download()
        return super()._compare(number, result, guarded)

    def _judged_on_device(self, number: int, result: Array, guarded: bool) -> Outcome | None:
        """None if the result has too many distinct values, as one that is far off may."""
        inputs = [array.arrays[0] for array in self.arrays]
        others = [self.wanted_on_device[number]] if self.wanted_on_device else self.oracle.spread(inputs)
        if not (found := distinct.find_tuples(self.backend, [result, *others], result.shape)):
            return None
        flat, (got, *beside) = found
        if self.wanted_on_device:
            outputs = self.call.outputs
            return self._judged(number, got, Expected(outputs, beside * len(outputs)), [], flat, guarded)
        return self._judged(number, got, self.oracle.elementwise(beside), beside, flat, guarded)


def large_trial(oracle: Oracle, backend: Backend, guard: int = GUARD_BYTES) -> Trial:
    """A palette suits an op with a kernel, on values that are drawn one by one."""
    call = oracle.call
    is_traced = any(output.auto for output in call.outputs) and not oracle.is_elementwise
    suits = not oracle.is_by_rows and oracle.case.values in VALUES and not call.overwritten
    return (LargeTrial if suits and not is_traced else RepeatedTrial)(oracle, backend, guard)
