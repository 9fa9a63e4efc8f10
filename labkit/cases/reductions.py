"""The cases that `check` runs for an op with a kernel that reduces: a declared op's, along each axis."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from labkit.cases.by_dimension import DimensionCases
from labkit.cases.calls import CaseMaker, infer
from labkit.cases.case import Case
from labkit.cases.edge_cases import EdgeCases, with_operand
from labkit.cases.hard_rows import EXTREME_PAIRS, HardRows
from labkit.dtypes import FLOAT32, FLOATS, DType
from labkit.spec.contract import RANKS, REFUSALS
from labkit.spec.dimensions import LEADING
from labkit.spec.signature import PROMOTED

# Along any of their axes: side by side in vectors and not, narrow and wide, few and many.
_SOLIDS = ((3, 21, 520), (3, 197, 64), (2, 1031, 3), (150, 5, 7), (300, 9, 49), (2, 3, 4099))


class ReductionCases(DimensionCases):
    def __init__(self, maker: CaseMaker, seed: int, multiples: Mapping[str, int]) -> None:
        super().__init__(maker, seed, multiples)
        self._leading_rank = 1

    def cases(self, chosen: Sequence[DType]) -> Iterator[Case]:
        self._leading_rank = self._least_rank(chosen) - 1
        yield from self._along_each(self._for_any_axis, chosen)
        yield from (
            replace(each, values="signed") for each in EdgeCases(self._maker, self._seed).broadcasts(chosen)
        )
        for side in (33, 67):  # a chain may need as many rows as columns
            yield self._case("dense", {LEADING: (*[2] * (self._leading_rank - 1), side), "d": side}, chosen)
        for *leading, d in _SOLIDS if LEADING in self._names else ():
            case = self._case(
                "axis" if self._free_axis() else "tiles",
                {LEADING: (*[2] * (self._leading_rank - 2), *leading), "d": d},
                chosen,
            )
            for params in self._arguments():
                name = "parameter" if params and self._free_axis() not in params else case.name
                yield replace(case, name=name, params={**case.params, **params})
            yield with_operand(case, self._slots[0], layout="cropped")
        yield from self._decided_at_the_end(chosen)
        samples = self._maker.contract.samples
        if samples.adds and chosen[0] in FLOATS:
            yield from self._along_each(partial(self._special_rows, "infinite"), chosen)
        if samples.picks and chosen[0] in FLOATS:
            yield from self._along_each(partial(self._special_rows, "extremes"), chosen)
            for length in range(67, 67 + EXTREME_PAIRS):  # each pair alone, for a reduction of everything
                yield self._case("hard rows", {LEADING: 1, "d": length}, chosen, "extremes")

    def mixed(self, chosen: Sequence[DType]) -> Iterator[Case]:
        """The first operand in each dtype, and the others in the next or in float32, as a weight often is."""
        self._leading_rank = self._least_rank(chosen[:1] or [FLOAT32]) - 1
        slots = [i for i, x in enumerate(self._maker.operands) if x.role in PROMOTED and x.dtype is None]
        for first, following in zip(chosen, [*chosen[1:], *chosen[:1]], strict=True):
            for second in (each for each in chosen if each != first and each in (following, FLOAT32)):
                case = self._case("mixed dtypes", self._unequal(odd=False), [first])
                for slot in slots[1:]:
                    case = with_operand(case, slot, dtype=second)
                if len(slots) > 1:
                    yield case

    def _special_rows(self, family: str, chosen: Sequence[DType]) -> Iterator[Case]:
        for name in self._names:
            for length in (67, 1032):
                sizes = dict.fromkeys(self._names, EXTREME_PAIRS) | {name: length}
                yield self._case("hard rows", sizes, chosen, HardRows(family, name))

    def huge(self, chosen: Sequence[DType]) -> Iterator[Case]:
        self._leading_rank = self._least_rank(chosen) - 1
        return self._along_each(super().huge, chosen)

    def _along_each(
        self, make: Callable[[Sequence[DType]], Iterator[Case]], chosen: Sequence[DType]
    ) -> Iterator[Case]:
        """At the op's default, and along the first and the last axis, which take different paths."""
        name = self._free_axis()
        others = [
            axis for axis in (-1, 0) if name and axis != self._maker.contract.signature.defaults.get(name)
        ]
        for case in make(chosen):
            yield case
            if name not in case.params:
                yield from (replace(case, params={**case.params, name: axis}) for axis in others)

    def _free_axis(self) -> str:
        name = self._maker.contract.samples.along
        return "" if name in self._maker.params else name

    def _arguments(self) -> Iterator[Mapping[str, Any]]:
        yield {}
        if name := self._free_axis():
            yield from ({name: axis} for axis in range(3))
        samples = self._maker.contract.samples_for(self._maker.params)
        yield from (each for each in samples.varied if each.keys().isdisjoint(self._maker.params))

    def _least_rank(self, chosen: Sequence[DType]) -> int:
        for rank in (rank for rank in RANKS if rank >= 2):
            with suppress(*REFUSALS):
                infer(self._maker.contract, self._maker.make([(3,) * rank], chosen))
                return rank
        return 2

    def _fitted(self, sizes: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
        """Where the op needs more leading axes than one, each has the chosen size in some cases."""
        fitted = super()._fitted(sizes)
        if len(leading := fitted.get(LEADING, ())) == 1:
            before = leading[0] % self._leading_rank
            fitted[LEADING] = (*[2] * before, *leading, *[2] * (self._leading_rank - 1 - before))
        return fitted
