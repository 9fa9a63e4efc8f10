"""The cases that `check` runs, made from an op's operands alone. A case's `name` says what it probes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from labkit import dtypes
from labkit.cases import values
from labkit.cases.calls import make_case
from labkit.cases.case import ArraySpec, Case
from labkit.dtypes import INT32, INT64, UINT8, DType
from labkit.graph.op import Op
from labkit.graph.signature import PROMOTED, Input
from labkit.layout import Shape

_WIDTHS = (2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384)  # of vectors, warps and blocks
_SIZES = sorted({width + step for width in _WIDTHS for step in (-1, 0, 1)})
_LARGE = 2**20 + 37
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
    def __init__(self, op: Op, inputs: Sequence[Input], params: Mapping[str, Any], seed: int) -> None:
        self._op, self._inputs, self._params, self._seed = op, inputs, params, seed
        self._arrays = [x for x in inputs if x.role != "fill"]
        self._slots = [i for i, x in enumerate(inputs) if x.role != "fill"]
        # An op with a `depth` writes that many elements for each one that it reads.
        self._growth = int(params.get("depth", 10)) if "depth" in op.signature.params else 1

    def cases(self, chosen: Sequence[DType]) -> Iterator[Case]:
        """The cases for one dtype, or for one dtype an operand."""
        if self._op.body is None:
            yield from self._declared(chosen)
            return
        for shape in (*_SHAPES, *((size,) for size in _SIZES if size * self._growth <= _LARGE)):
            yield self._case("dense", [shape], chosen)
        yield self._case("large", [(_LARGE // self._growth + 1,)], chosen)
        if self._op.reference is None:  # a chain may need rows and columns, and as many of each
            yield from (self._case(name, [(n, n)], chosen) for name, n in (("dense", 67), ("large", 1025)))
        yield replace(self._case("dense", [(max(64, 8192 // self._growth),)], chosen), values="special")
        yield from self._views(self._case("", [(1031,)], chosen), self._case("", [(37, 70)], chosen))
        tiles, images = (self._case("not dense", [shape], chosen) for shape in ((128, 144), (2, 3, 9, 11)))
        yield self._varied(tiles, self._slots[-1], layout="transposed")
        yield self._varied(images, self._slots[0], layout="permuted:0,2,3,1")
        yield from self._broadcasts(chosen)
        yield from self._scalars(chosen)
        yield from self._arguments(chosen)

    def mixed(self, chosen: Sequence[DType]) -> Iterator[Case]:
        """Each dtype with the next, and with a far one."""
        slots = [i for i, x in enumerate(self._inputs) if x.role in PROMOTED]
        pairs = {
            (first, chosen[(i + step) % len(chosen)]): None
            for i, first in enumerate(chosen)
            for step in (1, len(chosen) // 3, -4)
        }
        for first, second in pairs if len(slots) > 1 and self._op.body else ():
            if first != second:
                case = replace(self._case("mixed dtypes", [(8192,)], [first]), values="special")
                yield self._varied(case, slots[-1], dtype=second)

    def huge(self, chosen: Sequence[DType]) -> Iterator[Case]:
        """Past what 32 bits can count."""
        if "depth" in self._op.signature.params:
            for rows in (65_537, 131_073):
                yield replace(
                    case := self._case("huge", [(rows,)], chosen), params={**case.params, "depth": 32_768}
                )
            return
        for size in (2**31 - 2, 2**31 + 5, 2**32 + 5):
            yield self._case("huge", [(size,)], chosen)
        few = self._case("huge", [(3,)], chosen)
        yield self._varied(few, self._slots[0], layout=f"strided:{2**30 // few.arrays[0].dtype.itemsize}")
        matrix = self._case("huge", [(65_537, 32_771)], chosen)
        yield self._varied(matrix, self._slots[-1], layout="transposed")
        if len(self._slots) > 1:
            yield self._varied(matrix, self._slots[-1], shape=(32_771,))

    def _case(self, name: str, shapes: Sequence[Shape], chosen: Sequence[DType]) -> Case:
        return make_case(
            self._op,
            self._inputs,
            shapes,
            chosen,
            "dense",
            self._params,
            values="wide",
            seed=self._seed,
            name=name,
        )

    def _varied(self, case: Case, slot: int, operand: Any = None, **changes: Any) -> Case:
        operands = list(case.operands)
        operands[slot] = operands[slot]._replace(**changes) if changes else operand
        return replace(case, operands=operands)

    def _views(self, line: Case, matrix: Case) -> Iterator[Case]:
        for slot in self._slots:
            yield self._varied(replace(line, name="misaligned"), slot, layout="offset")
            for layout in ("strided", "reversed"):
                yield self._varied(replace(line, name="not dense"), slot, layout=layout)
            for layout in ("transposed", "cropped"):
                yield self._varied(replace(matrix, name="not dense"), slot, layout=layout)
        yield replace(line, name="misaligned", out="offset")
        yield replace(line, name="not dense", out="strided")

    def _broadcasts(self, chosen: Sequence[DType]) -> Iterator[Case]:
        count = len(self._arrays)
        for small in range(count) if count > 1 else ():
            for full, part in _BROADCASTS:
                yield self._case("broadcast", [part if i == small else full for i in range(count)], chosen)
            yield self._case(
                "broadcast", [(5, 1, 33, 1) if i == small else (4, 1, 48) for i in range(count)], chosen
            )
            if "axis" in self._op.signature.params:
                axis = self._params.get("axis", 0)
                lead = (2,) * min(axis, 8) if isinstance(axis, int | np.integer) else ()
                shapes = [(5, 6) if i == small else (*lead, 5, 6, 7, 7) for i in range(count)]
                case = self._case("broadcast", shapes, chosen)
                yield replace(case, params={**case.params, "axis": axis})

    def _scalars(self, chosen: Sequence[DType]) -> Iterator[Case]:
        base = replace(self._case("scalar", [(67,)], chosen), values="special")
        promoted = [i for i, x in enumerate(self._inputs) if x.role in PROMOTED]
        dtype = dtypes.promote(*(base.operands[i].dtype for i in promoted)) if promoted else chosen[0]
        for slot, operand in enumerate(self._inputs):
            if operand.role == "fill":
                yield from (
                    self._varied(replace(base, name="fill value"), slot, n) for n in values.scalars(dtype)
                )
                yield self._varied(base, slot, ArraySpec(dtype, ()))
            elif slot in promoted and len(promoted) > 1:
                yield from (self._varied(base, slot, number) for number in values.scalars(dtype))
                if operand.role == "comparand" and dtype.kind in "iu":
                    yield self._varied(base, slot, 1 << 8 * dtype.itemsize)
            elif operand.role in ("mask", "index") and len(chosen) == 1:
                for other in (INT32, INT64, UINT8):
                    yield self._varied(replace(base, name="mixed dtypes", values="wide"), slot, dtype=other)

    def _arguments(self, chosen: Sequence[DType]) -> Iterator[Case]:
        """The op's other arguments, where they have the names that the built-ins use."""
        signature = self._op.signature
        variants: list[dict[str, Any]] = []
        if "depth" in signature.params:
            variants += [{"depth": depth} for depth in (1, 2, 3, 17, 32, 1000)]
            variants += [{"axis": 0}, {"axis": 1}, {"out_of_range": "wrap"}, {"on_value": 7, "off_value": 2}]
        if "dtype" in signature.params:
            variants += [{"dtype": dtype.name} for dtype in dtypes.ALL]
        base = replace(self._case("arguments", [(9, 31)], chosen), values="special")
        known = {*signature.params, *signature.input_names} - set(self._params)
        for variant in variants:
            if known >= variant.keys():
                fills = ["dtype" in variant and x.role == "fill" for x in self._inputs]  # 3 fits every dtype
                operands = [
                    3 if fill else operand for fill, operand in zip(fills, base.operands, strict=True)
                ]
                yield replace(base, operands=operands, params={**base.params, **variant})

    def _declared(self, chosen: Sequence[DType]) -> Iterator[Case]:
        """For an op that is not elementwise: each named dimension takes the awkward sizes in turn."""
        dims = [x.dims or self._arrays[0].dims or ("rows", "columns") for x in self._arrays]
        names = list(dict.fromkeys(dim for own in dims for dim in own if not dim.isdecimal()))

        def case(name: str, sizes: Mapping[str, int]) -> Case:
            shapes = [tuple(int(dim) if dim.isdecimal() else sizes[dim] for dim in own) for own in dims]
            return replace(self._case(name, shapes, chosen), values="signed")

        for name in names:
            for size in (0, *(size for size in _SIZES if size <= 4097)):
                yield case("dense", dict.fromkeys(names, 3) | {name: size})
        rank = max(1, *map(len, dims))
        side = int(_LARGE ** (1 / rank)) + 1
        if prod([side] * len(names)) <= 64 * _LARGE:  # else the reference may take minutes
            yield case("large", dict.fromkeys(names, side))
        small = case("", {name: 37 + 2 * i for i, name in enumerate(names)})
        yield from self._views(small, small)
