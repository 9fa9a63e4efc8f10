"""A trial whose arrays are filled and examined where they live: for benchmarks, and past 2^31 elements."""

from math import prod
from typing import Any

import numpy as np

from labkit import dtypes
from labkit.backends import is_device_array
from labkit.backends.base import Array
from labkit.cases import values
from labkit.cases.case import with_data
from labkit.checks import distinct
from labkit.checks.guarded import GuardedArray
from labkit.checks.outcome import Outcome
from labkit.checks.trial import Trial
from labkit.graph.op import is_builtin

_COMBINATIONS = 1 << 16  # of the inputs' palettes
_ON_DEVICE_FROM = 1 << 17  # elements; NumPy is quicker on fewer
_TABLE_ELEMENTS = 1 << 22


class LargeTrial(Trial):
    """Every element is still checked: see palette.cuh."""

    def load(self) -> None:
        colours = round(_COMBINATIONS ** (1 / max(1, sum(x.dtype != dtypes.BOOL for x in self.case.arrays))))
        if self._looks_up:
            colours = max(16, min(4096, _TABLE_ELEMENTS // self.case.params["depth"]))
        self._seeds = self.rng.integers(0, 2**62, len(self.arrays)).tolist()
        self._palettes = [
            values.draw(self.rng, colours, array.spec.dtype, spec.role, self.case.values, self.case.params)
            for array, spec in zip(self.arrays, self.inputs, strict=True)
        ]
        self.restore()
        self._known: Array = None
        self._on_host = False
        if not self._on_device:
            self._download()
        elif not self.oracle.is_elementwise:
            self._known = self._looked_up() if self._looks_up else self._chained()
        else:  # so that a scalar that the op refuses raises here
            self._reference([palette[:1] for palette in self._palettes])

    def restore(self) -> None:
        """The same data again."""
        for array, palette, seed in zip(self.arrays, self._palettes, self._seeds, strict=True):
            array.scatter(palette, seed)

    @property
    def _looks_up(self) -> bool:
        """Whether each input element gives a row of the result, as in one_hot."""
        return is_builtin(self.op) and "depth" in self.case.params and len(self.arrays) == 1

    @property
    def _on_device(self) -> bool:
        known = self.oracle.is_elementwise or self._looks_up or self.op.reference is None
        return (
            known
            and len(self.arrays) < distinct.MOST_ARRAYS
            and prod(self.oracle.shape or ()) >= _ON_DEVICE_FROM
        )

    def _download(self) -> None:
        self._host = [np.array(self.backend.download(array.arrays[0])) for array in self.arrays]
        self._wanted = self.oracle.expected(with_data(self.case, self._host), self.backend)
        self._on_host = True

    def _reference(self, arrays: list[np.ndarray]) -> np.ndarray:
        signature = self.op.signature
        return self.oracle.reference(
            *signature.bind(*signature.arrange(with_data(self.case, arrays), self.case.params))
        )

    def _chained(self) -> Array:
        args, keywords = self.arguments()
        return self.op.unfused(*args, **keywords)

    def _looked_up(self) -> Array:
        """The reference's row for each colour of the palette, gathered by the colour of each index."""
        (array,), (palette,), (seed,) = self.arrays, self._palettes, self._seeds
        params = {**self.case.params, "axis": -1}
        table = np.ascontiguousarray(self.oracle.reference(*self.op.signature.bind([palette], params)))
        colours = GuardedArray(self.backend, array.spec._replace(dtype=dtypes.INT32))
        colours.scatter(np.arange(len(palette), dtype=np.int32), seed)
        rows = self.backend.upload(table.view(np.uint8)).take(colours.arrays[0].ravel(), axis=0)
        shape = (*array.spec.shape, table.shape[1])
        known = rows.view(table.dtype).reshape(shape)
        return self.backend.xp.moveaxis(known, -1, self.case.params.get("axis", -1))

    def _inputs_intact(self) -> list[bool]:
        each = zip(self.arrays, self._palettes, self._seeds, strict=True)
        return [array.scatter(palette, seed, only_compare=True) for array, palette, seed in each]

    def _stray_write(self) -> str:
        return "" if self.out.guards_hold(self.poison) else "wrote outside its output"

    def _compare(self, result: Any, guarded: bool) -> Outcome:
        in_place = self._on_device and is_device_array(result) == (self.backend.name == "cuda")
        if in_place and (outcome := self._judged_on_device(result, guarded)):
            return outcome
        if not self._on_host:
            self._download()
        return super()._compare(result, guarded)

    def _judged_on_device(self, result: Array, guarded: bool) -> Outcome | None:
        """None if the result has too many distinct values, as one that is far off may."""
        inputs = [array.arrays[0] for array in self.arrays]
        others = self._per_element(inputs) if self._known is None else [self._known]
        if not (found := distinct.find_tuples(self.backend, [result, *others], self.shape)):
            return None
        flat, (got, *beside) = found
        if self._known is not None:
            return self._judged(got, beside[0], [], flat, guarded)
        given = [x[:1] if spec.role == "fill" else x for x, spec in zip(beside, self.inputs, strict=True)]
        return self._judged(got, np.broadcast_to(self._reference(given), got.shape), beside, flat, guarded)
