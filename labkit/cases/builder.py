"""Cases from the sizes of a contract's dimensions. The entries of kinds.py are written with these."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle
from numbers import Integral
from typing import Any, NamedTuple
from zlib import crc32

from labkit.api.op import Op
from labkit.cases.calls import infer, with_cotangents
from labkit.cases.case import Case
from labkit.cases.maker import CaseMaker
from labkit.dtypes import DType
from labkit.layout import Shape
from labkit.spec.call import Call, Params
from labkit.spec.contract import REFUSALS
from labkit.spec.dimensions import LEADING, Dim, Listed, names_of, shape_of
from labkit.spec.signature import PROMOTED, Operand, dims_in_cases
from labkit.spec.size_rules import SizeRules

Sizes = Mapping[str, int | Shape]
Holder = tuple[Operand, DType]
_FEW = 3
_MANY_NAMES = 4  # past which even small sizes multiply up to a large case
_LEAST_UNEQUAL = (5, 3, 2, 7, 4, 6)
_MOST_PICKED = 64
_SHORT, _PAST_A_WARP, _LONG = 16, 33, 128
_USUAL_COST = 1.5e6  # of a case, in elements of the reference's steps


class Needs(NamedTuple):
    """What an impl asks of a case."""

    multiples: Mapping[str, int]
    sizes: Listed
    aligned: int


@dataclass
class Builder:
    """For one choice of the user's `params` and of `dtypes`. A gradient's cases are those of its op."""

    op: Op
    params: Params
    dtypes: Sequence[DType]  # one for all arrays, or one for each
    mixes: Sequence[DType]  # all that are checked, which may be mixed
    seed: int
    needs: Needs

    def __post_init__(self) -> None:
        whole = self.op.contract(self.params)
        self.contract, self.cotangents = whole.primal or whole, whole.cotangents
        self.parameters, self.arrays = self.contract.parameters, self.contract.arrays
        self.maker = CaseMaker(self.contract, self.params)
        has_dims = self.contract.by_rows or self.arrays[0].dims is not None
        self.dims = dims_in_cases(self.arrays) if has_dims else [(Dim(LEADING),)] * len(self.arrays)
        self.names = names_of(self.dims)
        # The dimensions along which elements may be combined, and those where rows run or indices count.
        self.row_dims = self.names if self.contract.by_rows else []
        self.inner = names_of([max(self.dims, key=len)[-1:]])[-1:]
        self.inner += [x.domain for x in self.arrays if x.domain in self.names]
        values = {**self.contract.signature.param_defaults, **self.parameters.usual, **self.params}
        counts = {name: int(n) for name, n in values.items() if isinstance(n, Integral)}
        results = [x.dims for x in self.contract.outputs]
        self.rules = SizeRules(
            self.arrays,
            self.dims,
            results,
            self._listed(),
            self.needs.multiples,
            counts,
            self.contract.limits,
        )
        # Positions among a case's operands.
        self.slots = [i for i, x in enumerate(self.contract.operands) if x.role != "fill"]
        self.numbers = [i for i, x in enumerate(self.contract.operands) if x.role in PROMOTED]
        self.free_axis = "" if self.parameters.axis in self.params else self.parameters.axis

    def _listed(self) -> Listed:
        """The sizes that both the op and the impl take. The user's `params` come before either."""
        own, taken, given = self.contract.sizes, self.needs.sizes, self.contract.given_sizes(self.params)
        listed: dict[str, Sequence[int]] = {name: [size] for name, size in given.items()}
        for name in (name for name in {**own, **taken} if name not in self.params):
            common = [n for n in own.get(name, taken.get(name, ())) if n in taken.get(name, [n])]
            listed[name] = [n for n in common if n % self.needs.multiples.get(name, 1) == 0]
            if not listed[name]:
                raise ValueError(
                    f"The impl takes none of the sizes of {name} for which {self.op.name} is defined."
                )
        return listed

    def with_fixed(self, params: Params) -> "Builder":
        """As if the user had given these too."""
        return replace(self, params={**self.params, **params})

    @property
    def is_flat(self) -> bool:
        """Whether nothing is known of the arrays but that they broadcast."""
        return self.names == [LEADING] and not self.row_dims

    def shaped(self, *shapes: Shape, values: object = None) -> Case:
        """From one shape for all arrays, or one for each. One NaN would blank a row, so rows are finite."""
        values = values or ("signed" if self.contract.by_rows else "wide")
        return self.maker.make(shapes, self.dtypes, values=str(values), seed=self.seed)

    def sized(self, sizes: Sizes, values: object = None) -> Case:
        fitted = self.fitted(sizes)
        case = self.shaped(*(shape_of(dims, fitted) for dims in self.dims), values=values)
        params = self.contract.signature.params
        sizing = [*self.parameters.sizes, *(name for name in self.rules.listed if name not in self.names)]
        return with_params(case, {name: fitted[name][0] for name in sizing if name in params})

    def fitted(self, sizes: Sizes) -> dict[str, Shape]:
        """Those that are not given are small. Each is changed to what the op and the impl take."""
        wanted = {name: size for name, size in sizes.items() if isinstance(size, int)}
        for name, listed in self.rules.listed.items():
            if wanted.get(name) not in listed:  # each gets its share of the cases
                wanted[name] = listed[crc32(f"{name}{sizes}".encode()) // 7 % len(listed)]
        found = self._affordable(self._few | wanted, sizes)
        fitted: dict[str, Shape] = {name: (size,) for name, size in found.items()}
        fitted |= {name: size for name, size in sizes.items() if isinstance(size, tuple)}
        if self.row_dims and len(leading := fitted.get(LEADING, ())) == 1:
            before = leading[0] % self._leading_rank  # so that each axis has the size in some cases
            fitted[LEADING] = (*[2] * before, *leading, *[2] * (self._leading_rank - 1 - before))
        return fitted

    @cached_property
    def _few(self) -> dict[str, int]:
        return {name: self._small(name, _FEW) for name in self.names}

    def _affordable(self, wanted: Mapping[str, int], kept: Sizes) -> dict[str, int]:
        """In a layer with many channels, the short dimensions beside the longest become shorter still."""
        found, cost = self.rules.fit(wanted, kept), self.contract.cost
        longest = max(wanted, key=wanted.__getitem__, default="")
        if not (cost and self.contract.origin) or (len(self.names) <= 2 and wanted.get(longest, 0) > _LONG):
            return found
        for most, allowed in ((3, _USUAL_COST), (2, _USUAL_COST), (1, 4 * _USUAL_COST)):
            if cost.at(found) > allowed:
                short = [
                    name
                    for name, n in wanted.items()
                    if n <= _SHORT and name not in (longest, *self.rules.listed)
                ]
                found = self.rules.fit({**wanted, **{name: min(wanted[name], most) for name in short}}, kept)
        return found

    def _small(self, name: str, size: int) -> int:
        """Rows stay longer than a parameter that sizes an output, as k does in a top-k."""
        counts = {**self.rules.counts, **{name: sizes[-1] for name, sizes in self.rules.listed.items()}}
        picked = [counts.get(each, 0) for each in names_of(self.rules.results) if each not in self.names]
        return max([size, *(n + 1 for n in picked if n <= _MOST_PICKED and name in self.inner[:1])])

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
        rows = [dims for dims in self.dims if len(dims) > 1]
        if len(self.names) > _MANY_NAMES:
            sizes = dict(zip(self.names, cycle(_LEAST_UNEQUAL)))
            rows = [
                dims
                for x, dims in zip(self.arrays, self.dims, strict=True)
                if dims in rows and x.role != "index"
            ]
        last = dict.fromkeys(name for dims in rows for name in dims[-1].names[-1:])
        for i, name in enumerate(last or self.inner):
            sizes[name] = max(sizes[name], 33 + 2 * i) if odd else 64 + 16 * i
        return sizes

    def rows(self, along: str | None, length: int, values: object = None) -> Case:
        """Five rows of that length, if it is a name's."""
        cost = self.contract.cost if self.contract.origin else None
        if (
            cost
            and along
            and length <= _LONG
            and cost.at(self._affordable({**self._few, along: length}, {})) > 4 * _USUAL_COST
        ):
            length = min(length, _PAST_A_WARP)
        sizes = {name: self._small(name, 5) for name in self.names[:2]}
        sizes |= {name: self._small(name, length) for name in self.names if name == along}
        return self.sized(sizes, values)

    def lengths(self, name: str, usual: Iterable[int]) -> Iterable[int]:
        return self.rules.listed.get(name, usual)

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
