"""Where a reference jumps as an input moves. Random values never land there, so `<` would pass for `<=`."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from labkit import dtypes
from labkit.cases.builder import Builder
from labkit.cases.case import Case, with_data
from labkit.cases.drawing import draw_arrays
from labkit.cases.hard_inputs import takers
from labkit.cases.hard_rows import HardRows, around
from labkit.numerics.bounds.bounded import Arithmetic, Bounded
from labkit.spec.dimensions import Dims, names_of

_MOST_THRESHOLDS = 32
_LENGTH = 1031
_MEETING = around([1.5])  # few values, so that inputs are often equal


@dataclass
class _Watching(Arithmetic):
    compared: list[tuple[Bounded, Bounded]] = field(default_factory=list)
    has_stairs: bool = False

    def at_comparison(self, a: Bounded, b: Bounded) -> None:
        self.compared.append((a.copy(), b.copy()))

    def at_stairs(self, x: Bounded) -> None:
        self.has_stairs |= x.is_float and bool((x.bound == 0).any())


def at_jumps(b: Builder) -> Iterator[Case]:
    """From two small runs of the reference. What is the same in both is a constant."""
    case = b.whole(b.sized({}, "signed"))
    first, second = (_watched(b, case, seed) for seed in (0, 1))
    of_floats: set[float] = set()
    of_integers: set[float] = set()
    inputs_meet = False
    for pair, again in zip(first.compared, second.compared, strict=False):
        varies = [not np.array_equal(x.value, y.value) for x, y in zip(pair, again, strict=True)]
        if all(varies):
            inputs_meet |= all(x.is_exact for x in pair)
        elif any(varies):
            x, constants = pair if varies[0] else pair[::-1]
            if x.is_exact:
                (of_floats if x.is_float else of_integers).update(
                    np.abs(constants.value * 1.0).ravel().tolist()
                )
    for name, dtype, dims in takers(b, _MEETING):
        thresholds = of_floats | of_integers if dtypes.kind(dtype) in "iu" else of_floats
        # Other rows have zeros.
        if points := sorted(x for x in thresholds if 0 < x < np.inf)[:_MOST_THRESHOLDS]:
            yield _long_in(b, dims, HardRows(around(points), None, name))
    for name, _, dims in takers(b, "rounding ties") if first.has_stairs else ():
        yield _long_in(b, dims, HardRows("rounding ties", None, name))
    if inputs_meet and len(list(takers(b, _MEETING))) > 1:
        yield _long_in(b, max(b.dims, key=len), HardRows(_MEETING, everywhere=True))


def _long_in(b: Builder, dims: Dims, rows: HardRows) -> Case:
    """An input of these dimensions has room for all the values."""
    if b.is_flat:
        return b.sized(b.unequal(odd=True), rows)
    free = [name for name in names_of([dims]) if name not in b.rules.listed]
    return b.sized(dict.fromkeys(b.names[:1], 5) | dict.fromkeys(free[-1:], _LENGTH), rows)


@np.errstate(all="ignore")
def _watched(b: Builder, case: Case, seed: int) -> _Watching:
    call = b.whole_call(case)
    arithmetic = _Watching(call.promoted if call else dtypes.FLOAT32)
    if call and (reference := call.reference or call.by_steps):
        with suppress(Exception):  # only "auto" asks that a reference can be followed
            arrays = draw_arrays(np.random.default_rng(seed), case, call.arrays)
            given = [
                arithmetic.exact(x != 0 if operand.role in ("mask", "truth") else x)
                for x, operand in zip(arrays, call.arrays, strict=True)
            ]
            signature = b.op.contract(case.params).signature
            reference(*signature.complete(with_data(case, given), case.params))
    return arithmetic
