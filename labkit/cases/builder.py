"""Cases from the sizes of a contract's dimensions. The entries of kinds.py are written with these."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from labkit.api.op import Op
from labkit.cases.calls import infer, with_cotangents
from labkit.cases.case import Case
from labkit.cases.maker import CaseMaker
from labkit.dtypes import DType
from labkit.layout import Shape, ceil_div
from labkit.spec.call import Call, Params
from labkit.spec.contract import REFUSALS
from labkit.spec.dimensions import LEADING, Dim, names_of, shape_of
from labkit.spec.signature import PROMOTED, Operand, dims_in_cases

Sizes = Mapping[str, int | Shape]
Holder = tuple[Operand, DType]
_FEW = 3


@dataclass
class Builder:
    """For one choice of the user's `params` and of `dtypes`. A gradient's cases are those of its op."""

    op: Op
    params: Params
    dtypes: Sequence[DType]  # one for all arrays, or one for each
    mixes: Sequence[DType]  # all that are checked, which may be mixed
    seed: int
    multiples: Mapping[str, int]  # that the impl takes

    def __post_init__(self) -> None:
        whole = self.op.contract(self.params)
        self.contract, self.cotangents = whole.primal or whole, whole.cotangents
        self.parameters, self.arrays = self.contract.parameters, self.contract.arrays
        self._maker = CaseMaker(self.contract, self.params)
        has_dims = self.contract.by_rows or self.arrays[0].dims is not None
        self.dims = dims_in_cases(self.arrays) if has_dims else [(Dim(LEADING),)] * len(self.arrays)
        self.names = names_of(self.dims)
        # The dimensions along which elements may be combined, and those where rows run or indices count.
        self.row_dims = self.names if self.contract.by_rows else []
        self.inner = names_of([max(self.dims, key=len)[-1:]])
        self.inner += [x.domain for x in self.arrays if x.domain in self.names]
        # Positions among a case's operands.
        self.slots = [i for i, x in enumerate(self.contract.operands) if x.role != "fill"]
        self.numbers = [i for i, x in enumerate(self.contract.operands) if x.role in PROMOTED]
        self.free_axis = "" if self.parameters.axis in self.params else self.parameters.axis

    @property
    def is_flat(self) -> bool:
        """Whether nothing is known of the arrays but that they broadcast."""
        return self.names == [LEADING] and not self.row_dims

    def shaped(self, *shapes: Shape, values: object = None) -> Case:
        """From one shape for all arrays, or one for each. One NaN would blank a row, so rows are finite."""
        values = values or ("signed" if self.contract.by_rows else "wide")
        return self._maker.make(shapes, self.dtypes, values=str(values), seed=self.seed)

    def sized(self, sizes: Sizes, values: object = None) -> Case:
        fitted = self.fitted(sizes)
        return self.shaped(*(shape_of(dims, fitted) for dims in self.dims), values=values)

    def fitted(self, sizes: Sizes) -> dict[str, Shape]:
        """Those that are not given are small. Each is raised to what the op and the impl take."""
        fitted = {}
        for name in self.names:
            size, multiple = sizes.get(name, _FEW), self.multiples.get(name, 1)
            fitted[name] = size if isinstance(size, tuple) else (ceil_div(size, multiple) * multiple,)
        for dim in (dim for dims in self.dims for dim in dims if dim.name and dim.offset < 0):
            fitted[dim.name] = (max(fitted[dim.name][0], ceil_div(-dim.offset, dim.scale)),)
        if self.row_dims and len(leading := fitted.get(LEADING, ())) == 1:
            before = leading[0] % self._leading_rank  # so that each axis has the size in some cases
            fitted[LEADING] = (*[2] * before, *leading, *[2] * (self._leading_rank - 1 - before))
        return fitted

    @property
    def _leading_rank(self) -> int:
        return max(self.contract.rank - 1, 1)

    def ending_in(self, *shape: int, values: object = None) -> Case:
        """The arrays with the most dimensions end in this shape, if they have leading ones."""
        shape = (*[2] * (self.contract.rank - len(shape)), *shape)
        others = [name for name in self.inner[:1] if name != LEADING]
        sizes = {LEADING: shape[: len(shape) - len(others)]} | dict.fromkeys(others, shape[-1])
        return self.sized(sizes, values)

    def unequal(self, odd: bool) -> dict[str, Any]:
        """Small sizes that all differ. Unless they are odd, rows take whole vectors."""
        if self.is_flat:
            return {LEADING: (37, 70) if odd else 1031}
        first = 37 if len(self.names) <= 2 and odd else 5
        sizes = {name: first + 2 * i for i, name in enumerate(self.names)}
        for i, name in enumerate(names_of(dims[-1:] for dims in self.dims if len(dims) > 1) or self.inner):
            sizes[name] = max(sizes[name], 33 + 2 * i) if odd else 64 + 16 * i
        return sizes

    def rows(self, along: str, length: int, values: object = None) -> Case:
        """Five rows of that length."""
        return self.sized(dict.fromkeys(self.names[:2], 5) | {along: length}, values)

    def holders(self, name: str) -> tuple[list[Holder], list[Holder]]:
        """The arrays of numbers that have that dimension: those of the highest rank, and the others."""
        each = zip(self.arrays, self.sized({}).arrays, self.dims, strict=True)
        found = [(x, spec) for x, spec, dims in each if x.role in PROMOTED and name in names_of([dims])]
        rank = max((len(spec.shape) for _, spec in found), default=0)
        highest = [(x, spec.dtype) for x, spec in found if len(spec.shape) == rank]
        return highest, [(x, spec.dtype) for x, spec in found if len(spec.shape) < rank]

    def call(self, case: Case) -> Call | None:
        """None if the op does not take the case."""
        with suppress(*REFUSALS):
            return self.contract.infer(case.layouts, case.params)
        return None

    @cached_property
    def growth(self) -> int:
        """The elements that a pointwise op writes for each that it reads."""
        call = self.call(self.shaped((1,))) if self.contract.pointwise else None
        return call.elements if call else 1

    def along_each_axis(self, cases: Iterable[Case]) -> Iterator[Case]:
        name = self.free_axis
        others = [axis for axis in self.parameters.axes if axis != self.contract.signature.defaults.get(name)]
        for case in cases:
            yield case
            if name and name not in case.params:
                yield from (with_params(case, {name: axis}) for axis in others)

    def whole(self, case: Case) -> Case:
        """With a gradient's cotangents, if it lacks them."""
        is_whole = len(case.operands) == len(self.cotangents) + len(self.contract.operands)
        return case if is_whole else with_cotangents(self.op.contract(case.params), case)

    def whole_call(self, case: Case) -> Call | None:
        with suppress(*REFUSALS):
            return infer(self.op, case)
        return None


def with_operand(case: Case, slot: int, operand: Any = None, **changes: Any) -> Case:
    """With that operand changed, or replaced."""
    operands = list(case.operands)
    operands[slot] = operands[slot]._replace(**changes) if changes else operand
    return replace(case, operands=operands)


def with_params(case: Case, params: Params) -> Case:
    return replace(case, params={**case.params, **params})
