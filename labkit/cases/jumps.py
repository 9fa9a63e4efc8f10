"""Where a reference jumps as an input moves. Random floats never land there, so `<` would pass for `<=`."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from labkit import dtypes
from labkit.cases.builder import Builder
from labkit.cases.case import Case, with_data
from labkit.cases.drawing import draw_arrays
from labkit.cases.hard_inputs import in_each_alone
from labkit.cases.hard_rows import around
from labkit.numerics.bounds.bounded import Arithmetic, Bounded

_MOST_THRESHOLDS = 32


@dataclass
class _Watching(Arithmetic):
    thresholds: set[float] = field(default_factory=set)
    has_stairs: bool = False

    def at_thresholds(self, x: Bounded, thresholds: Bounded) -> None:
        if x.ndim and x.is_exact and x.is_float == (self.operands in dtypes.FLOATS):
            self.thresholds.update(np.abs(thresholds.value * 1.0).ravel().tolist())

    def at_stairs(self, x: Bounded) -> None:
        self.has_stairs |= x.is_float and bool((x.bound == 0).any())


def at_jumps(b: Builder) -> Iterator[Case]:
    sizes = (
        b.unequal(odd=True)
        if b.is_flat
        else dict.fromkeys(b.names[:1], 5) | dict.fromkeys(b.names[-1:], 1031)
    )
    for family in _families(b):
        yield from in_each_alone(b, family, sizes)


def _families(b: Builder) -> Iterator[str]:
    """From one small run of the reference."""
    watched = _watched(b, b.whole(b.sized({}, "signed")))
    # Other rows have zeros.
    thresholds = sorted(x for x in watched.thresholds if 0 < x < np.inf)[:_MOST_THRESHOLDS]
    if thresholds:
        yield around(thresholds)
    if watched.has_stairs:
        yield "rounding ties"


@np.errstate(all="ignore")
def _watched(b: Builder, case: Case) -> _Watching:
    call = b.whole_call(case)
    arithmetic = _Watching(call.promoted if call else dtypes.FLOAT32)
    if call and (reference := call.reference or call.by_steps):
        with suppress(Exception):  # only "auto" asks that a reference can be followed
            arrays = draw_arrays(np.random.default_rng(0), case, call.arrays)
            given = [
                arithmetic.exact(x != 0 if operand.role in ("mask", "truth") else x)
                for x, operand in zip(arrays, call.arrays, strict=True)
            ]
            signature = b.op.contract(case.params).signature
            reference(*signature.complete(with_data(case, given), case.params))
    return arithmetic
