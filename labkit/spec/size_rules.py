"""The sizes that an op and an impl take, and the nearest of them to those that a case asks for."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import gcd, lcm, prod
from numbers import Integral
from typing import Any, TypeAlias

from labkit import limits
from labkit.layout import ceil_div
from labkit.spec.constraints import largest_value
from labkit.spec.dimensions import ANY_SIZE, Dim, Dims, Listed, evaluate, names_of
from labkit.spec.signature import Operand

SizesLike: TypeAlias = Mapping[str, int | Iterable[int]]


def read_sizes(given: Any) -> dict[str, tuple[int, ...]]:
    """The `sizes` of a declaration or an impl."""
    misfit = TypeError(
        f"sizes maps dimensions to whole numbers from 1, as in {{'d': [64, 128]}}, not {given!r}."
    )
    if not isinstance(given, Mapping | None):
        raise misfit
    listed = {}
    for name, each in (given or {}).items():
        sizes = limits.listed(each, f"sizes of {name}") if isinstance(each, Iterable) else [each]
        if not sizes or not all(isinstance(n, Integral) and n is not True and int(n) > 0 for n in sizes):
            raise misfit
        listed[name] = tuple(sorted(set(map(int, sizes))))
    return listed


@dataclass(frozen=True)
class SizeRules:
    arrays: Sequence[Operand]
    dims: Sequence[Dims]  # of those
    results: Sequence[Dims | None]  # the outputs' dimensions
    listed: Listed
    multiples: Mapping[str, int] = field(default_factory=dict)
    counts: Mapping[str, int] = field(default_factory=dict)  # the parameters, which may bound an index
    limits: Mapping[str, range] = field(default_factory=dict)

    @cached_property
    def names(self) -> list[str]:
        return names_of(self.dims)

    def fit(self, wanted: Mapping[str, int], kept: Collection[str] = ()) -> dict[str, int]:
        """`wanted` has a size for each name. Where two conflict, one that is not `kept` gives way."""
        sizes = {**self.counts, **wanted}
        for name, listed in self.listed.items():
            sizes[name] = next((n for n in listed if n >= sizes.get(name, 0)), listed[-1])
        steps = self.steps(sizes)
        for name, step in steps.items():
            if sizes[name] and (limits := self.limits.get(name)):
                sizes[name] = min(max(sizes[name], limits.start), limits[-1] // step * step)
            sizes[name] = ceil_div(sizes[name], step) * step
        fitting = _Fitting(sizes, self.listed, steps)
        for dim in (dim for dims in self.dims for dim in dims if "-" in dim.text):
            fitting.grow((dim,), 0)
        for x, dims in zip(self.arrays, self.dims, strict=True):
            if x.is_offsets:
                fitting.grow(dims, 2)
                fitting.shrink((Dim(x.domain or ""),), largest_value(x.dtype))
            elif x.is_unique:
                domain = Dim(x.domain or "")
                fitting.shrink(dims, largest_value(x.dtype) + 1)
                if set(domain.names) <= set(kept):
                    fitting.shrink(dims, domain.size(sizes), but=kept)
                if (count := fitting.count(dims)) > domain.size(sizes):
                    fitting.grow((domain,), count + count // 2 + 1, kept)  # so that some stay unused
                fitting.shrink(dims, domain.size(sizes))
        return {name: sizes[name] for name in (*self.names, *self.listed)}

    def steps(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """Of what each name that is not listed must be a multiple, given the sizes of those that are."""
        steps = {
            name: lcm(self.multiples.get(name, 1), self.limits.get(name, ANY_SIZE).step)
            for name in self.names
            if name not in self.listed
        }
        for dim in (dim for dims in (*self.dims, *self.results) for dim in dims or ()):
            for factors, divisor in dim.divisions():
                if free := [x for x in factors if isinstance(x, str) and x in steps]:
                    rest = prod(evaluate(x, sizes) for x in factors if x not in free and _is_known(x, sizes))
                    steps[free[-1]] = lcm(steps[free[-1]], divisor // gcd(divisor, rest))
        return steps


def _is_known(factor: object, sizes: Mapping[str, int]) -> bool:
    return not isinstance(factor, str) or factor in sizes


@dataclass
class _Fitting:
    """Changes `sizes`, a name at a time, until some dimensions have enough elements or few enough."""

    sizes: dict[str, int]
    listed: Listed
    steps: Mapping[str, int]

    def count(self, dims: Dims, **changed: int) -> int:
        return prod(dim.size(self.sizes | changed) for dim in dims)

    def grow(self, dims: Dims, least: int, kept: Collection[str] = ()) -> None:
        for name in self._in_turn(dims, kept):
            if self.count(dims) < least:
                choices, first = self._search(dims, name, lambda count: count >= least)
                if first < len(choices) or name in self.listed:
                    self.sizes[name] = choices[min(first, len(choices) - 1)]

    def shrink(self, dims: Dims, most: int, but: Collection[str] = ()) -> None:
        for name in self._in_turn(dims):
            if self.count(dims) > most and name not in but:
                choices, first = self._search(dims, name, lambda count: count > most)
                self.sizes[name] = choices[max(first - 1, bool(most) and not choices[0])]

    def _in_turn(self, dims: Dims, last: Collection[str] = ()) -> list[str]:
        names = [name for name in names_of([dims]) if name in self.listed or name in self.steps]
        return sorted(names, key=lambda name: (name in self.listed, name in last))

    def _search(self, dims: Dims, name: str, test: Callable[[int], bool]) -> tuple[Sequence[int], int]:
        """The sizes that a name may have, and the place of the first that passes."""
        choices = self.listed.get(name) or ANY_SIZE[:: self.steps[name]]
        return choices, bisect_left(choices, True, key=lambda n: test(self.count(dims, **{name: n})))
