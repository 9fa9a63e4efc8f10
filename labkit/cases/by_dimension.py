"""The cases that `check` runs for a declared op, made from its dimensions alone."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations, product
from math import prod
from typing import Any

from labkit import dtypes
from labkit.cases.calls import CaseMaker, infer
from labkit.cases.case import Case
from labkit.cases.drawing import dims_in_cases, takes_family
from labkit.cases.edge_cases import AWKWARD_SIZES, LARGE, misaligned, several_views, with_operand
from labkit.cases.hard_rows import AT_THE_LIMITS, DECIDING, FAMILIES, HardRows
from labkit.dtypes import DType
from labkit.layout import ceil_div
from labkit.spec.contract import REFUSALS
from labkit.spec.dimensions import LEADING, names_of, shape_of
from labkit.spec.signature import PROMOTED

_FEW = 3
_PAST_A_TILE = 131
# Past a grid's y dimension and 16-bit counts; past the largest block that Triton takes at once.
_LONG = {65_539: "near one", 131_075: "spike last"}
_VOCABULARIES = {32_000: "spike first", 50_257: "near one", 128_256: "spike last"}
_ROW_LENGTHS = (2, 67, 1032)  # a thread's, a warp's and a block's work; the last takes whole vectors
# Where kernels change their method, as rows outgrow registers and then shared memory.
_INNER_LENGTHS = (5120, 8191, 8192, 12_288, 16_383, 16_384, 16_385)
_LONG_ROW = 8200
_OVERFLOWING_ROW = 262_147  # its sum passes 2^32 in 16-bit integers, and what float32 counts in 8-bit ones
# Rows for more than one turn of 256 blocks, at a width that takes a whole block.
_MANY_ROWS, _WIDE_ROW = 269, 4104
_FOR_SOME_OPS = ("assorted", "extremes", "infinite", *DECIDING, *AT_THE_LIMITS)
_MOST_WORK = 1 << 26  # the product of all the sizes, past which a reference may take minutes


class DimensionCases:
    def __init__(self, maker: CaseMaker, seed: int, multiples: Mapping[str, int]) -> None:
        self._maker, self._seed, self._multiples = maker, seed, multiples
        self._dims = dims_in_cases(maker.arrays)
        self._names = names_of(self._dims)
        self._slots = [i for i, x in enumerate(maker.operands) if x.role != "fill"]
        # Where rows run in memory, and what indices count.
        self._inner = names_of([max(self._dims, key=len)[-1:]])
        self._inner += [x.domain for x in maker.arrays if x.domain in self._names]

    def cases(self, chosen: Sequence[DType]) -> Iterator[Case]:
        yield from self._for_any_axis(chosen)
        yield from self._decided_at_the_end(chosen)

    def _for_any_axis(self, chosen: Sequence[DType]) -> Iterator[Case]:
        yield from self._sizes(chosen)
        yield from self._long(chosen)
        yield from self._hard_rows(chosen)
        yield from self._layouts(chosen)
        yield from self._axes(chosen)

    def mixed(self, chosen: Sequence[DType]) -> Iterator[Case]:
        """The declaration says which operands have a dtype of their own."""
        yield from ()

    def huge(self, chosen: Sequence[DType]) -> Iterator[Case]:
        """Each array in turn has more elements than 32 bits can count, with a sign and without."""
        results = [x.dims for x in self._maker.contract.outputs if x.dims is not None]
        for dims, count in product(dict.fromkeys([*self._dims, *results]), (2**31, 2**32)):
            if (names := names_of([dims])) and set(names) <= set(self._names):
                sizes = dict.fromkeys(names, 5)
                if len(names) > 1:
                    sizes[names[-1]] = 32_771
                others = prod(shape_of(dims, self._fitted(sizes | {names[0]: 1})))
                yield self._case(
                    "huge", sizes | {names[0]: count // max(others, 1) + 2}, chosen, "whole range"
                )

    def in_place(self, chosen: Sequence[DType]) -> Iterator[Case]:
        """Those that are also run with `out` as an input. In the first, no two dimensions are alike."""
        yield self._case("", self._unequal(odd=True), chosen)
        yield self._case("", self._unequal(odd=False), chosen)
        for name in self._names:
            yield self._case("", {name: 4097}, chosen)

    def _fitted(self, sizes: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
        """Those that are not given are small. Each is rounded up to what the impl takes."""
        fitted = {}
        for name in self._names:
            size, multiple = sizes.get(name, _FEW), self._multiples.get(name, 1)
            fitted[name] = size if isinstance(size, tuple) else (ceil_div(size, multiple) * multiple,)
        return fitted

    def _case(
        self, name: str, sizes: Mapping[str, Any], chosen: Sequence[DType], values: Any = "signed"
    ) -> Case:
        fitted = self._fitted(sizes)
        for dim in (dim for dims in self._dims for dim in dims if dim.name and dim.offset < 0):
            fitted[dim.name] = (max(fitted[dim.name][0], ceil_div(-dim.offset, dim.scale)),)
        shapes = [shape_of(dims, fitted) for dims in self._dims]
        return self._maker.make(shapes, chosen, values=str(values), seed=self._seed, name=name)

    def _unequal(self, odd: bool) -> dict[str, int]:
        """Small sizes that all differ. Unless they are odd, rows take whole vectors."""
        first = 37 if len(self._names) <= 2 and odd else 5
        sizes = {name: first + 2 * i for i, name in enumerate(self._names)}
        for i, name in enumerate(names_of(dims[-1:] for dims in self._dims if len(dims) > 1) or self._inner):
            sizes[name] = max(sizes[name], 33 + 2 * i) if odd else 64 + 16 * i
        return sizes

    def _sizes(self, chosen: Sequence[DType]) -> Iterator[Case]:
        names = self._names
        for name, size in product(names, (0, *(size for size in AWKWARD_SIZES if size <= 4097))):
            yield self._case("dense", {name: size}, chosen)
        yield self._case("dense", dict.fromkeys(names, 1), chosen)
        for together in combinations(names, len(names) if len(names) <= 3 else 2):
            yield self._case("tiles", {name: _PAST_A_TILE + 2 * i for i, name in enumerate(together)}, chosen)
        side = int(LARGE ** (1 / max(1, *map(len, self._dims)))) + 1
        if side ** len(names) > _MOST_WORK:
            side = int((_MOST_WORK / 4) ** (1 / len(names))) + 3
        yield self._case("large", dict.fromkeys(names, side), chosen)
        for leading in ((), (1, 1), (5, 7), (2, 3, 4)) if LEADING in names else ():
            yield self._case("dense", self._unequal(odd=True) | {LEADING: leading}, chosen)

    def _long(self, chosen: Sequence[DType]) -> Iterator[Case]:
        for name in self._names:
            is_inner = name in self._inner
            for size, family in (_LONG | _VOCABULARIES if is_inner else _LONG).items():
                yield self._case("long", {name: size}, chosen, HardRows(family, name))
            if is_inner:
                for other in list(self._five_rows(name))[:1]:
                    yield self._case("long", {other: _MANY_ROWS, name: _WIDE_ROW}, chosen)
                rows = self._five_rows(name) | {name: 65_544}
                for family in ("assorted", "masked"):  # one masked row alone may be one that a loss ignores
                    yield self._case("long", rows, chosen, HardRows(family, name))
                for size in _INNER_LENGTHS:
                    yield self._case("hard rows", {name: size}, chosen, HardRows("spike last", name))

    def _decided_at_the_end(self, chosen: Sequence[DType]) -> Iterator[Case]:
        """For an op that reduces to one number: the last of two million elements decides it."""
        names = names_of([max(self._dims, key=len)])
        if not names:
            return
        if len(names) == 1:
            sizes = {names[0]: _MANY_ROWS * _LONG_ROW}
        else:
            sizes = {names[0]: _MANY_ROWS, names[-1]: _LONG_ROW}
        case = self._case("long", sizes, chosen)
        with suppress(*REFUSALS):
            if any(x.shape == () for x in infer(self._maker.contract, case).outputs):
                yield from (replace(case, values=family) for family in ("lone last", "hole last"))

    def _five_rows(self, along: str) -> dict[str, int]:
        return {other: 5 for other in self._names[:2] if other != along}

    def _hard_rows(self, chosen: Sequence[DType]) -> Iterator[Case]:
        arrays = self._case("", {}, chosen).arrays
        operands = list(zip(self._maker.arrays, arrays, self._dims, strict=True))
        for name in self._names:
            holders = [
                (x, spec) for x, spec, dims in operands if x.role in PROMOTED and name in names_of([dims])
            ]
            rank = max((len(spec.shape) for _, spec in holders), default=0)
            rows = self._five_rows(name)
            for x, spec in holders:
                if len(spec.shape) < rank and takes_family(x, spec.dtype, "tied"):  # a weight with zeros
                    yield self._case("hard rows", rows | {name: 67}, chosen, HardRows("tied", name, x.name))
            holders = [(x, spec) for x, spec in holders if len(spec.shape) == rank]
            lengths = (*_ROW_LENGTHS, _LONG_ROW) if name in self._inner else _ROW_LENGTHS
            for family in DECIDING if holders and self._gives_whole_numbers(chosen) else ():
                for length in (*lengths, max(_LONG)):
                    yield self._case("hard rows", rows | {name: length}, chosen, HardRows(family, name))
            for family in (each for each in FAMILIES if each not in _FOR_SOME_OPS):
                takers = [x.name for x, spec in holders if takes_family(x, spec.dtype, family)]
                for length in lengths if takers else ():
                    yield self._case("hard rows", rows | {name: length}, chosen, HardRows(family, name))
                for operand in takers if len(holders) > 1 and name in self._inner else ():
                    yield self._case("hard rows", rows | {name: 67}, chosen, HardRows(family, name, operand))
            if any(dtypes.kind(spec.dtype) in "iu" for _, spec in holders):
                for length in lengths:
                    yield self._case("hard rows", rows | {name: length}, chosen, "whole range")
                for family, length in product(AT_THE_LIMITS, (67, _OVERFLOWING_ROW)):
                    yield self._case("hard rows", rows | {name: length}, chosen, HardRows(family, name))

    def _gives_whole_numbers(self, chosen: Sequence[DType]) -> bool:
        try:
            call = infer(self._maker.contract, self._case("", {}, chosen))
        except REFUSALS:
            return False
        return any(dtypes.kind(output.dtype) in "biu" for output in call.outputs)

    def _layouts(self, chosen: Sequence[DType]) -> Iterator[Case]:
        odd, whole = (self._case("not dense", self._unequal(odd), chosen) for odd in (True, False))
        for slot in self._slots:
            yield with_operand(replace(odd, name="misaligned"), slot, layout="offset")
            for layout in ("strided", "reversed", "transposed", "cropped"):
                yield with_operand(odd, slot, layout=layout)
            # A row takes whole vectors, and its pitch does not.
            yield with_operand(whole, slot, layout="cropped")
        yield from misaligned(whole, self._slots)
        yield from several_views(odd, self._slots)
        yield replace(odd, name="misaligned", out="offset")
        yield from (replace(odd, out=layout) for layout in ("strided", "transposed", "cropped"))

    def _axes(self, chosen: Sequence[DType]) -> Iterator[Case]:
        parameter = self._maker.contract.samples.along
        if not parameter or parameter in self._maker.params:
            return
        leading = {LEADING: (5, 7)} if LEADING in self._names else {}
        cases = [self._case("axis", self._unequal(odd=True) | leading, chosen)]
        cases += [self._case("axis", {name: 1031}, chosen) for name in self._names]
        for case in cases:
            rank = max(len(x.shape) for x in case.arrays)
            for axis in range(-rank, rank):
                yield replace(case, params={**case.params, parameter: axis})
