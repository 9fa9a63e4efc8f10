"""The cases that `check` runs for a gradient: its op's with a cotangent, and some that vary the cotangent."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from labkit.cases.calls import CaseMaker, with_cotangents
from labkit.cases.case import Case
from labkit.cases.edge_cases import with_operand
from labkit.cases.hard_rows import DECIDING, hard_rows
from labkit.cases.reductions import ReductionCases
from labkit.dtypes import DType

_LAYOUTS = ("offset", "strided", "reversed", "transposed", "cropped")
# No cotangent is infinite, and right kernels differ on what that gives.
_INFINITE = ("masked", "infinite", "assorted", "extremes")
_ROW_LENGTH = 1032  # at which a cotangent gets each kind of hard row


class GradientCases:
    def __init__(self, maker: CaseMaker, seed: int, multiples: Mapping[str, int]) -> None:
        assert maker.forward
        self._contract, self._own = maker.contract, ReductionCases(maker.forward, seed, multiples)
        self._names = maker.contract.signature.input_names[: maker.contract.cotangent_count]

    def cases(self, chosen: Sequence[DType]) -> Iterator[Case]:
        for case in self._from(self._own.cases(chosen)):
            yield case
            yield from self._hard_cotangents(case)
        for case in self.in_place(chosen):
            for slot in range(len(self._names)):
                for layout in _LAYOUTS:
                    name = "misaligned" if layout == "offset" else "not dense"
                    yield with_operand(replace(case, name=name), slot, layout=layout)

    def mixed(self, chosen: Sequence[DType]) -> Iterator[Case]:
        return self._from(self._own.mixed(chosen))

    def huge(self, chosen: Sequence[DType]) -> Iterator[Case]:
        return self._from(self._own.huge(chosen))

    def in_place(self, chosen: Sequence[DType]) -> Iterator[Case]:
        return self._from(self._own.in_place(chosen))

    def _from(self, cases: Iterable[Case]) -> Iterator[Case]:
        return (with_cotangents(self._contract, case) for case in cases)

    def _hard_cotangents(self, case: Case) -> Iterator[Case]:
        """Terms near one show an accumulator that is too narrow, so they come at every length."""
        rows = hard_rows(case.values)
        if not rows or rows.operand or rows.family in (*DECIDING, *_INFINITE):
            return
        for name, cotangent in zip(self._names, case.operands, strict=False):
            if rows.family == "near one" or _ROW_LENGTH in cotangent.shape:
                yield replace(case, values=str(rows._replace(operand=name)))
