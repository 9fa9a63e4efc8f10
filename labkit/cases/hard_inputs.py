"""Hard values where the rows of the largest inputs do not reach: in the other inputs, and along numbers."""

from collections.abc import Iterator, Sequence

from labkit.cases.builder import Builder
from labkit.cases.case import Case
from labkit.cases.drawing import takes_family
from labkit.cases.hard_rows import HardRows
from labkit.dtypes import DType
from labkit.spec.dimensions import Dims, literals_of, names_of

_LENGTH = 67


def in_every_input(b: Builder, family: str) -> Iterator[Case]:
    """Alone, and together with the inputs of the same dimensions."""
    found = list(takers(b, family)) if b.contract.by_rows else []
    for dims in dict.fromkeys(dims for _, _, dims in found):
        alike = [name for name, _, own in found if own == dims]
        for along in _directions(dims, family):
            for chosen in _choices(b, alike, along):
                yield b.rows(along, _LENGTH, HardRows(family, along, chosen[0], len(chosen) > 1))


def takers(b: Builder, family: str) -> Iterator[tuple[str, DType, Dims]]:
    """The inputs that take the family."""
    for x, spec, dims in zip(b.arrays, b.sized({}).arrays, b.dims, strict=True):
        if takes_family(x, spec.dtype, family):
            yield x.name, spec.dtype, dims


def with_rare_nan(b: Builder) -> Iterator[Case]:
    """Where integers or a mask say what is read, as in a paged cache. The rest must not reach a result."""
    if b.contract.by_rows and any(x.dtype.kind in "biu" for x in b.sized({}).arrays):
        for operand, _, dims in takers(b, "rare NaN"):
            rows = HardRows("rare NaN", _last(dims), operand)
            names = (name for name in names_of([dims[:-1]]) if name not in b.rules.listed)
            yield from (b.rows(name, _LENGTH, rows) for name in names)


def _last(dims: Dims) -> str | None:
    return dims[-1].names[-1] if dims and dims[-1].names else None


def _directions(dims: Dims, family: str) -> list[str | None]:
    """None is the last axis. No masked row is all -inf, so only a mask across them empties one."""
    others = names_of([dims]) if family == "masked" else []
    return list(dict.fromkeys([_last(dims), *others, *literals_of([dims[:-1]])]))


def _choices(b: Builder, alike: Sequence[str], along: str | None) -> list[Sequence[str]]:
    """But for those that the inputs of the highest rank already get along a name."""
    alone: list[Sequence[str]] = [[name] for name in alike]
    together = [alike] if len(alike) > 1 else []
    highest = [x.name for x, _ in b.holders(along)[0]] if along else []
    if alike[0] not in highest:
        return [*alone, *together]
    return [x for x in (*(() if along in b.inner else alone), *together) if x != highest]
