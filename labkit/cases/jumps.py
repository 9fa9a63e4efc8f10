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


@dataclass
class _Jumps:
    of_floats: set[float] = field(default_factory=set)  # the sizes of the constants that floats meet
    of_integers: set[float] = field(default_factory=set)
    inputs_meet: bool = False
    has_stairs: bool = False


def at_jumps(b: Builder) -> Iterator[Case]:
    jumps, inputs = _found(b), list(takers(b, _MEETING))
    for name, dtype, dims in inputs:
        thresholds = jumps.of_floats | jumps.of_integers if dtypes.kind(dtype) in "iu" else jumps.of_floats
        # Other rows have zeros.
        if points := sorted(x for x in thresholds if 0 < x < np.inf)[:_MOST_THRESHOLDS]:
            yield _long_in(b, dims, HardRows(around(points), None, name))
    for name, _, dims in takers(b, "rounding ties") if jumps.has_stairs else ():
        yield _long_in(b, dims, HardRows("rounding ties", None, name))
    if jumps.inputs_meet and len(inputs) > 1:
        yield _long_in(b, max(b.dims, key=len), HardRows(_MEETING, everywhere=True))


def _found(b: Builder) -> _Jumps:
    """By a small run of the reference. If it compares, what is the same in a second run is a constant."""
    case = b.whole(b.sized({}, "signed"))
    first = _watched(b, case, seed=0)
    second = _watched(b, case, seed=1).compared if first.compared else []
    jumps = _Jumps(has_stairs=first.has_stairs)
    for pair, again in zip(first.compared, second, strict=False):
        varies = [not np.array_equal(x.value, y.value) for x, y in zip(pair, again, strict=True)]
        x, other = pair if varies[0] else pair[::-1]
        if all(varies):
            jumps.inputs_meet |= x.is_exact and other.is_exact
        elif any(varies) and x.is_exact:
            sizes = jumps.of_floats if x.is_float else jumps.of_integers
            sizes.update(np.abs(other.value * 1.0).ravel().tolist())
    return jumps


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
