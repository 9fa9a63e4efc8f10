"""A trial for a declared op's large or timed cases. If rows can repeat, NumPy sees only distinct ones."""

from math import prod
from typing import Any

import numpy as np

from labkit import dtypes
from labkit.backends import is_device_array
from labkit.backends.base import Array, Backend
from labkit.backends.launch import Launch
from labkit.cases.drawing import draw_arrays
from labkit.cases.rare_values import RareValues
from labkit.checks import distinct
from labkit.checks.guarded import GUARD_BYTES, GuardedArray, palette_launch
from labkit.checks.outcome import Outcome, merged
from labkit.checks.trial import INPUT_POISON, Trial
from labkit.numerics import ulp
from labkit.numerics.bounds.bounded import Bounded
from labkit.numerics.bounds.sums import unordered_loss
from labkit.reference.expected import Expected
from labkit.reference.oracle import Oracle
from labkit.reference.repetition import Repetition, Span, find_repetition, take_rows
from labkit.reference.touched import with_touched
from labkit.spec.contract import Call

_LONGEST_RUN = 1 << 16  # of additions in one accumulator, in a kernel that is worth timing


class RepeatedTrial(Trial):
    """Every element is still judged: see repeated.cuh."""

    def __init__(self, oracle: Oracle, backend: Backend, guard: int = GUARD_BYTES) -> None:
        super().__init__(oracle, backend, guard)
        self.repetition = find_repetition(oracle)
        self._differs = backend.buffer(4)

    def load(self, varied: bool = False, rare: str = "") -> None:
        """`rare` is a kind of RareValues."""
        repetition = self.repetition
        oracle = repetition.sample if repetition else self.oracle
        self._seed = int(self.rng.integers(2**62))
        # Indices are drawn over the domains of the real case.
        few = RareValues(rare, max(x.size for x in self.expected.values)) if rare else None
        self._host = draw_arrays(self.rng, oracle.case, self.oracle.call.arrays, varied, few)
        self._distinct_rows = [self.backend.upload(x) for x in self._host]
        self.restore()
        self._expect(oracle.expected(self._host, self.backend))
        if repetition:
            self.expected, self._shapes = self._with_sums(repetition), list(repetition.shapes)

    def counted(self) -> Call:
        oracle = self.repetition.sample if self.repetition else self.oracle
        return with_touched(self.call, oracle, self._host, self.expected.wide)

    def rare_kinds(self) -> list[str]:
        """Those on which a result could show that only a part of its row was read."""
        largest = max((prod(x.shape) for x in self.case.arrays), default=0)
        shrunk = [x for x in self.call.outputs if prod(x.shape or ()) < largest]
        if self.case.data or not shrunk:  # a result for each element needs them all
            return []
        gives_bools = any(x.dtype == dtypes.BOOL for x in shrunk)
        return ["peaked", "dipped", *(["mostly zero", "mostly nonzero"] if gives_bools else [])]

    def restore(self) -> None:
        for position, array in enumerate(self.arrays):
            array.poison(INPUT_POISON)
            self._repeat(position)

    def reset(self) -> None:
        for position in self.call.overwritten:
            self._repeat(position)

    def _with_sums(self, repetition: Repetition) -> Expected:
        """An output that sums the rows has each run of them: whole, halved or short."""
        once = self.expected
        if all(repetition.outputs):
            return once
        runs, rest = divmod(repetition.rows, repetition.distinct)
        halved, rank = runs // 2, max(len(span) for span in repetition.inputs if span)
        wide = [
            x if span else x * (runs - halved) for x, span in zip(once.wide, repetition.outputs, strict=True)
        ]
        for count, times in ((repetition.distinct // 2, 2 * halved), (rest, 1)):
            if count:
                first = take_rows(
                    self._host, repetition.inputs, np.arange(count).reshape(*[1] * (rank - 1), -1)
                )
                parts = zip(
                    wide,
                    repetition.sample.unrounded(first, self.case.params),
                    repetition.outputs,
                    strict=True,
                )
                wide = [x if span else np.asarray(x + times * more) for x, more, span in parts]

        def derive(loops: bool) -> list[Bounded]:
            assert once.derive
            bounds = list(once.derive(loops))
            for number, (x, span) in enumerate(zip(bounds, repetition.outputs, strict=True)):
                if not span:
                    # Repeated terms round alike.
                    lean = unordered_loss(x.arithmetic, wide[number], 0, min(repetition.rows, _LONGEST_RUN))
                    bound = x.bound * (runs + halved + 1) + lean * x.is_float
                    bounds[number] = Bounded(x.arithmetic, wide[number], bound)
            return bounds

        return Expected(once.outputs, wide, once.derive and derive, once.is_hard)

    def _launch(self, entry: str, array: Array, span: Span, only_compare: bool = False) -> Launch:
        rows, few = (self.repetition.rows, self.repetition.distinct) if self.repetition and span else (1, 1)
        span, dtype = span or range(0), array.dtype
        count, inner = array.size // rows * few, prod(array.shape[span.stop :])
        is_float = dtype in dtypes.FLOATS
        infinity = int(dtypes.bits(np.array(np.inf, dtype))) if is_float else 0
        header = [
            count,
            rows,
            few,
            inner,
            self._seed,
            dtype.itemsize,
            dtype.kind == "i",
            infinity,
            only_compare,
        ]
        axes = [
            array.ndim,
            span.start,
            span.stop,
            *distinct.padded(array.shape),
            *distinct.padded(array.strides),
        ]
        return palette_launch(self.backend, entry, 4 * count, [*header, *axes])

    def _repeat(self, position: int, only_compare: bool = False) -> None:
        array = self.arrays[position].arrays[0]
        span = self.repetition.inputs[position] if self.repetition else None
        if array.size:
            launch = self._launch("labkit_repeat", array, span, only_compare)
            self.backend.run(launch, array, self._distinct_rows[position], self._differs)

    def _inputs_intact(self) -> list[bool]:
        intact = []
        for position, array in enumerate(self.arrays):
            self.backend.fill(self._differs, 0)
            if position not in self.call.overwritten:
                self._repeat(position, only_compare=True)
            intact.append(not self.backend.download(self._differs).any() and array.guards_hold(INPUT_POISON))
        return intact

    def _stray_write(self, out: GuardedArray) -> str:
        return "" if out.guards_hold(self.poison) else "wrote outside its output"

    def _representatives(self, number: int, result: Array) -> list[tuple[np.ndarray, Any]]:
        """Arrays of the expected shape that stand for all of the result, with their flat indices there."""
        backend, shape = self.backend, self.expected.values[number].shape
        if is_device_array(result) != (backend.name == "cuda"):
            result = backend.upload(ulp.on_host(result))
        span = self.repetition.outputs[number] if self.repetition else None
        if not span or not result.size:
            return [(backend.download(result), None)]
        values, places = backend.buffer(2 * prod(shape) * result.itemsize), backend.buffer(16 * prod(shape))
        backend.run(self._launch("labkit_extremes", result, span), result, values, places)
        extremes = backend.download(values).view(result.dtype).reshape(2, *shape)
        return list(zip(extremes, backend.download(places).view(np.int64).reshape(2, -1), strict=True))

    def _compare(self, number: int, result: Array, guarded: bool) -> Outcome:
        if not self.repetition:
            return super()._compare(number, result, guarded)
        found = self._representatives(number, result)
        return merged([self._judged(number, got, self.expected, [], flat, guarded) for got, flat in found])
