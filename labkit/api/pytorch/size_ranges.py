"""One set of kernels for all batch sizes, so that a new one needs no trace, no plan and no compiler.

The op is planned once at a very large size. That plan serves the smaller ones if the function decides nothing
by them, if its graph at the smallest is the same, and if a second plan confirms how the launches grow.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import count
from math import isqrt, prod
from typing import Any, NamedTuple

import torch

from labkit.api.pytorch.kernels import Kernels
from labkit.api.pytorch.variant import Forward, Variant
from labkit.compiler.lowering import Place
from labkit.compiler.program import Program
from labkit.compiler.resizing import Resizing, rescaled, sizes_of
from labkit.layout import Layout, Shape, dense_strides
from labkit.trace.fingerprint import fingerprint
from labkit.trace.nodes import stand_ins
from labkit.trace.sizes import SizeUsed, SizeWatch, size_watch

# Of the largest tensor at the top of a range. The second is for a plan that changes once L2 is too small.
_TOP_ELEMENTS = (1 << 30, 1 << 22)
_LEAST_PRIME = 11

Pattern = tuple[int | None, ...]  # for each size of each tensor in turn, the variable that it is, or None


def first_axes(shapes: Sequence[Shape]) -> Pattern:
    """A guess from one call: the first size varies, in the tensors that have most axes."""
    first = max(shapes, key=len)
    places = ((shape, axis) for shape in shapes for axis in range(len(shape)))
    return tuple(0 if (axis, len(x), x[0]) == (0, len(first), first[0]) else None for x, axis in places)


def differences(calls: Sequence[Sequence[int]]) -> Pattern:
    """Sizes that differ between the calls vary, and those that always agree are one variable."""
    variables: dict[tuple[int, ...], int] = {}
    histories = zip(*calls, strict=True)
    return tuple(variables.setdefault(x, len(variables)) if len(set(x)) > 1 else None for x in histories)


class CallFamily(NamedTuple):
    """The calls that differ from one only in the variables of a pattern."""

    variant: Variant
    layouts: Sequence[Layout]
    numbers: Sequence[Any]
    device: torch.device
    pattern: Pattern

    @property
    def sizes(self) -> list[int]:
        return [size for layout in self.layouts for size in layout.shape]

    def layouts_at(self, variables: Sequence[int]) -> list[Layout]:
        """A dense tensor stays dense, and any other keeps its strides."""
        pattern, layouts = iter(self.pattern), []
        for x in self.layouts:
            shape = tuple(n if v is None else variables[v] for n, v in zip(x.shape, pattern, strict=False))
            layouts.append(x._replace(shape=shape, strides=dense_strides(shape) if x.is_dense else x.strides))
        return layouts

    def kernels_at(self, variables: Sequence[int]) -> Kernels:
        return Kernels(self.variant, self.layouts_at(variables), self.numbers, self.device)

    def graph_at(self, variables: Sequence[int], watch: SizeWatch | None = None) -> object:
        token = size_watch.set(watch)
        try:
            traced = stand_ins(self.variant.inputs(self.layouts_at(variables), self.numbers))
            roots = self.variant.op.definition.trace(traced, self.variant.params)
        finally:
            size_watch.reset(token)
        if watch and watch.is_used:
            raise SizeUsed
        return fingerprint(traced, roots)


@dataclass(frozen=True)
class SizeRange:
    family: CallFamily
    kernels: Kernels
    primes: list[int]  # the variables that those were planned for
    least: int  # of each variable
    most: list[int]

    @cached_property
    def resizing(self) -> Resizing:
        return Resizing(self.kernels.program, self.primes)

    @cached_property
    def _known(self) -> list[tuple[int | None, int]]:
        return list(zip(self.family.pattern, self.family.sizes, strict=True))

    def variables_in(self, sizes: Sequence[int]) -> list[int] | None:
        """None unless the range holds a call of those sizes."""
        found: dict[int, int] = {}
        for (variable, known), size in zip(self._known, sizes, strict=True):
            if variable is None:
                if size != known:
                    return None
            elif not self.least <= size <= self.most[variable] or found.setdefault(variable, size) != size:
                return None
        variables = list(found.values())
        return variables if prod(variables) in self.resizing.counts else None

    def graph_at(self, variables: Sequence[int]) -> object:
        """That the kernels compute there."""
        return fingerprint(*self.kernels.program.graph, partial(rescaled, self.primes, variables))

    def forward_at(self, variables: Sequence[int]) -> Forward:
        own, shapes = self.kernels.forward, (x.shape for x in self.family.layouts_at(variables))
        specs = tuple(
            (dtype, shape, device) for (dtype, _, device), shape in zip(own.specs, shapes, strict=True)
        )
        return own._replace(specs=specs, graph=self.graph_at(variables))

    def is_traced_at(self, variables: Sequence[int], watch: SizeWatch | None = None) -> bool:
        with suppress(Exception, SizeUsed):
            return self.family.graph_at(variables, watch) == self.graph_at(variables)
        return False


def find_range(family: CallFamily) -> SizeRange | None:
    given = family.sizes
    own = list({v: size for v, size in zip(family.pattern, given, strict=True) if v is not None}.values())
    if not own or not all(given):
        return None
    found = None
    for elements in _TOP_ELEMENTS:
        growth = (elements / max(layout.size for layout in family.layouts)) ** (1 / len(own))
        if growth >= 1 and not found:
            with suppress(Exception, SizeUsed):  # a user's function may raise anything at sizes that it lacks
                found = _up_to(family, _primes([size * growth for size in own], given))
    traced = family.graph_at(own)  # last of all, so that a function which notes its sizes is left with these
    return found if found and (not found.variables_in(given) or traced == found.graph_at(own)) else None


def _up_to(family: CallFamily, primes: list[int]) -> SizeRange | None:
    watched = family.graph_at(primes, SizeWatch(primes))
    found = SizeRange(family, family.kernels_at(primes), primes, 1, primes)
    program, others = found.kernels.program, _primes(primes, [*family.sizes, *primes])
    if program.pinned or not found.resizing.is_possible or watched != found.graph_at(primes):
        return None
    second = family.kernels_at(others).program
    if _code(second) != _code(program) or found.resizing.at(others) != sizes_of(second):
        return None
    if len(primes) > 1:  # the launches follow their product alone, so any one of them may be that large
        larger = _primes([prod(primes)] * len(primes), family.sizes)
        found = replace(found, most=larger) if found.is_traced_at(larger, SizeWatch(larger)) else found
    least = next((n for n in (1, 2) if found.is_traced_at([n] * len(primes))), None)
    return replace(found, least=least) if least else None


def _primes(wanted: Sequence[float], taken: Sequence[int]) -> list[int]:
    """One at or above each. They differ, and divide none of the sizes that are `taken`."""
    found: list[int] = []
    for least in wanted:
        candidates = count(max(int(least), _LEAST_PRIME))
        primes = (n for n in candidates if all(n % d for d in range(2, isqrt(n) + 1)))
        found.append(next(n for n in primes if prod((*taken, *found)) % n))
    return found


def _code(program: Program) -> list[object]:
    """All of its launches that no size may change."""
    return [
        (
            stage.launch and (stage.launch.source, stage.launch.threads, stage.launch.shared_bytes),
            [get.start for get in (*stage.targets, *stage.getters) if isinstance(get, Place)],
        )
        for stage in program.stages
    ]
