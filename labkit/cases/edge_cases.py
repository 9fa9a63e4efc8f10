"""The cases that `check` runs for an op that broadcasts. A case's `name` says what it probes."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from labkit import dtypes
from labkit.cases import values
from labkit.cases.calls import CaseMaker, infer
from labkit.cases.case import ArraySpec, Case
from labkit.dtypes import INT32, INT64, UINT8, DType
from labkit.layout import VECTOR_BYTES, Shape
from labkit.spec.contract import RANKS, REFUSALS, Call
from labkit.spec.signature import PROMOTED

_WIDTHS = (2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384)  # of vectors, warps and blocks
AWKWARD_SIZES = sorted({width + step for width in _WIDTHS for step in (-1, 0, 1)})
LARGE = 2**20 + 37
_SHAPES = ((0,), (2, 0, 3), (), (1, 1), (7, 33), (3, 5, 7), (2, 3, 4, 5), (2, 3, 2, 3, 5), (3, 2, 3, 2, 2, 5))
# The shape of the result, and of the operand that is broadcast to it.
_BROADCASTS = (
    ((40, 64), (64,)),
    ((129, 37), (37,)),
    ((19, 21), (19, 1)),
    ((70, 3), (3,)),
    ((65_539, 2), (2,)),  # more rows than a grid has blocks along y
    ((9, 5), ()),
    ((2, 3, 2, 3, 2, 5), (3, 1, 3, 1, 5)),
)


class EdgeCases:
    def __init__(self, maker: CaseMaker, seed: int) -> None:
        self._maker, self._seed = maker, seed
        self._contract, self._inputs, self._arrays = maker.contract, maker.operands, maker.arrays
        self._samples = maker.contract.samples_for(maker.params)
        self._slots = [i for i, x in enumerate(self._inputs) if x.role != "fill"]

    def cases(self, chosen: Sequence[DType]) -> Iterator[Case]:
        """The cases for one dtype, or for one dtype an operand."""
        call = next(self._small_calls(chosen, size=1), None) if self._contract.pointwise else None
        growth = call.elements if call else 1  # the elements that are written for each one that is read
        for shape in (*_SHAPES, *((size,) for size in AWKWARD_SIZES if size * growth <= LARGE)):
            yield self._case("dense", [shape], chosen)
        yield self._case("large", [(LARGE // growth + 1,)], chosen)
        if not self._contract.pointwise:  # a chain may need rows and columns, and as many of each
            yield from (self._case(name, [(n, n)], chosen) for name, n in (("dense", 67), ("large", 1025)))
        yield replace(self._case("dense", [(max(64, 8192 // growth),)], chosen), values="special")
        yield from self._views(self._case("", [(1031,)], chosen), self._case("", [(37, 70)], chosen))
        tiles, images = (self._case("not dense", [shape], chosen) for shape in ((128, 144), (2, 3, 9, 11)))
        yield with_operand(tiles, self._slots[-1], layout="transposed")
        yield with_operand(images, self._slots[0], layout="permuted:0,2,3,1")
        yield from self.broadcasts(chosen)
        yield from self._scalars(chosen)
        yield from self._arguments(chosen)

    def mixed(self, chosen: Sequence[DType]) -> Iterator[Case]:
        """Each dtype with the next, and with a far one."""
        slots = [i for i, x in enumerate(self._inputs) if x.role in PROMOTED]
        if len(slots) < 2:
            return
        steps = (1, len(chosen) // 3, -4)
        pairs = (
            (first, chosen[(i + step) % len(chosen)]) for i, first in enumerate(chosen) for step in steps
        )
        for first, second in dict.fromkeys(pairs):
            if first != second:
                case = replace(self._case("mixed dtypes", [(8192,)], [first]), values="special")
                yield with_operand(case, slots[-1], dtype=second)

    def huge(self, chosen: Sequence[DType]) -> Iterator[Case]:
        """Past what 32 bits can count."""
        if params := self._samples.huge:
            for rows in (65_537, 131_073):
                case = self._case("huge", [(rows,)], chosen)
                yield replace(case, params={**case.params, **params})
            return
        for size in (2**31 - 2, 2**31 + 5, 2**32 + 5):
            yield self._case("huge", [(size,)], chosen)
        few = self._case("huge", [(3,)], chosen)
        yield with_operand(few, self._slots[0], layout=f"strided:{2**30 // few.arrays[0].dtype.itemsize}")
        matrix = self._case("huge", [(65_537, 32_771)], chosen)
        yield with_operand(matrix, self._slots[-1], layout="transposed")
        if len(self._slots) > 1:
            yield with_operand(matrix, self._slots[-1], shape=(32_771,))

    def in_place(self, chosen: Sequence[DType]) -> Iterator[Case]:
        """Those that are also run with `out` as an input."""
        yield from (self._case("", [shape], chosen) for shape in ((7, 33), (1031,), (16_385,)))

    def _case(self, name: str, shapes: Sequence[Shape], chosen: Sequence[DType]) -> Case:
        return self._maker.make(shapes, chosen, values="wide", seed=self._seed, name=name)

    def _small_calls(self, chosen: Sequence[DType], size: int) -> Iterator[Call]:
        """One for each rank that the op takes."""
        for rank in RANKS:
            with suppress(*REFUSALS):
                yield infer(self._contract, self._case("", [(size,) * rank], chosen))

    def _views(self, line: Case, matrix: Case) -> Iterator[Case]:
        for slot in self._slots:
            for layout in ("strided", "reversed"):
                yield with_operand(replace(line, name="not dense"), slot, layout=layout)
            for layout in ("transposed", "cropped"):
                yield with_operand(replace(matrix, name="not dense"), slot, layout=layout)
        yield from misaligned(line, self._slots)
        yield from several_views(replace(matrix, name="not dense"), self._slots)
        yield replace(line, name="not dense", out="strided")
        yield replace(matrix, name="not dense", out="transposed")

    def broadcasts(self, chosen: Sequence[DType]) -> Iterator[Case]:
        count = len(self._arrays)
        for small in range(count) if count > 1 else ():
            for full, part in _BROADCASTS:
                yield self._case("broadcast", [part if i == small else full for i in range(count)], chosen)
            yield self._case(
                "broadcast", [(5, 1, 33, 1) if i == small else (4, 1, 48) for i in range(count)], chosen
            )
            if name := self._samples.axis:
                axis = self._maker.params.get(name, 0)
                lead = (2,) * min(axis, 8) if isinstance(axis, int | np.integer) else ()
                shapes = [(5, 6) if i == small else (*lead, 5, 6, 7, 7) for i in range(count)]
                case = self._case("broadcast", shapes, chosen)
                yield replace(case, params={**case.params, name: axis})
        yield from self._new_axes(chosen)

    def _new_axes(self, chosen: Sequence[DType]) -> Iterator[Case]:
        """A chain that gives an operand new axes, as in x + y[:, None], wants that one of a lower rank."""
        if self._contract.pointwise or len(self._arrays) < 2:
            return
        for call in islice(self._small_calls(chosen, size=3), 2):
            rank = len(call.outputs[0].shape or ())
            placed = [x.axes or () for x in call.arrays if not call.reduces]
            moved = [axes != tuple(range(rank - len(axes), rank)) for axes in placed]
            for inner in ((7, 33), (67, 128), (130, 3)) if any(moved) else ():
                full = (*range(2, rank), *inner)
                parts = [tuple(full[axis] for axis in axes) for axes in placed]
                shapes = [part if is_moved else full for part, is_moved in zip(parts, moved, strict=True)]
                yield self._case("broadcast", shapes, chosen)

    def _scalars(self, chosen: Sequence[DType]) -> Iterator[Case]:
        base = replace(self._case("scalar", [(67,)], chosen), values="special")
        promoted = [i for i, x in enumerate(self._inputs) if x.role in PROMOTED]
        dtype = dtypes.promote(*(base.operands[i].dtype for i in promoted)) if promoted else chosen[0]
        for slot, operand in enumerate(self._inputs):
            if operand.role == "fill":
                yield from (
                    with_operand(replace(base, name="fill value"), slot, n) for n in values.scalars(dtype)
                )
                yield with_operand(base, slot, ArraySpec(dtype, ()))
            elif slot in promoted and len(promoted) > 1:
                yield from (with_operand(base, slot, number) for number in values.scalars(dtype))
                if operand.role == "comparand" and dtype.kind in "iu":
                    yield with_operand(base, slot, 1 << 8 * dtype.itemsize)
            elif operand.role in ("mask", "index") and len(chosen) == 1:
                for other in (INT32, INT64, UINT8):
                    yield with_operand(replace(base, name="mixed dtypes", values="wide"), slot, dtype=other)

    def _arguments(self, chosen: Sequence[DType]) -> Iterator[Case]:
        """The op's other arguments, at the values that its contract suggests."""
        samples = self._samples
        base = replace(self._case("arguments", [(9, 31)], chosen), values="special")
        for varied in samples.varied:
            if varied.keys().isdisjoint(self._maker.params):
                yield replace(base, params={**base.params, **varied})
        if samples.dtype and samples.dtype not in self._maker.params:
            pairs = zip(self._inputs, base.operands, strict=True)
            operands = [3 if spec.role == "fill" else x for spec, x in pairs]  # 3 fits every dtype
            for dtype in dtypes.ALL:
                yield replace(base, operands=operands, params={**base.params, samples.dtype: dtype.name})


def with_operand(case: Case, slot: int, operand: Any = None, **changes: Any) -> Case:
    """With that operand changed, or replaced."""
    operands = list(case.operands)
    operands[slot] = operands[slot]._replace(**changes) if changes else operand
    return replace(case, operands=operands)


def misaligned(case: Case, slots: Sequence[int]) -> Iterator[Case]:
    """Each array, `out`, and all of them together, at every address between two vectors."""
    case = replace(case, name="misaligned")
    narrowest = min(x.dtype.itemsize for x in case.arrays)
    for skip in range(1, max(2, VECTOR_BYTES // narrowest)):
        layout, together = "offset" if skip == 1 else f"offset:{skip}", case
        for slot in slots:
            if skip == 1 or skip * case.operands[slot].dtype.itemsize < VECTOR_BYTES:
                yield with_operand(case, slot, layout=layout)
            together = with_operand(together, slot, layout=layout)
        yield replace(case, out=layout)
        yield replace(together, out=layout)


def several_views(case: Case, slots: Sequence[int]) -> Iterator[Case]:
    """All the arrays in one layout, which a kernel may take for dense, and then each in another."""
    layouts = ("transposed", "cropped", "strided")
    for first, step in ((0, 0), (1, 0), (0, 1)) if len(slots) > 1 else ():
        viewed = case
        for i, slot in enumerate(slots):
            viewed = with_operand(viewed, slot, layout=layouts[(first + step * i) % len(layouts)])
        yield viewed
