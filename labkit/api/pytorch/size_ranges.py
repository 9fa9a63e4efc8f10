"""One set of kernels for all batch sizes, so that a new one needs no trace, no plan and no compiler.

The op is planned once at a very large size. That plan serves the smaller ones if the function decides nothing
by them, if its graph at the smallest is the same, and if a second plan confirms how the launches grow.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from math import isqrt, prod
from typing import Any, NamedTuple

import torch

from labkit.api.pytorch.kernels import Kernels
from labkit.api.pytorch.variant import Variant
from labkit.compiler.lowering import Place
from labkit.compiler.program import Program
from labkit.compiler.resizing import Resizing, Sizes, rescaled, sizes_of
from labkit.layout import Layout, Shape, dense_strides
from labkit.trace.fingerprint import fingerprint
from labkit.trace.nodes import stand_ins
from labkit.trace.sizes import SizeWatch, size_watch

# Of the largest tensor at the top of a range. Calls past the second may be planned for L2, unlike any others.
_TOP_ELEMENTS = (1 << 30, 1 << 22)
_LEAST_PRIME = 11

Pattern = list[int | None]  # for each size of each tensor in turn, the variable that it is, or None


class SizeRange(NamedTuple):
    kernels: Kernels
    resizing: Resizing
    pattern: Pattern
    top: list[int]  # all the sizes, with each variable at its most
    least: int

    def sizes_for(self, given: Sequence[int]) -> Sizes | None:
        variables: dict[int, int] = {}
        for variable, top, size in zip(self.pattern, self.top, given, strict=True):
            if variable is None:
                if size != top:
                    return None
            elif not self.least <= size <= top or variables.setdefault(variable, size) != size:
                return None
        return self.resizing.at(list(variables.values()))


def pattern_of(shapes: Sequence[Shape], earlier: Sequence[int] | None) -> Pattern:
    """The sizes that differ from an `earlier` call's. With none, the first of the tensors with most axes."""
    sizes = [size for shape in shapes for size in shape]
    if earlier is None:
        first = max(shapes, key=len)
        has_rows = [len(shape) == len(first) and shape[:1] == first[:1] for shape in shapes]
        return [
            0 if has and not axis else None
            for has, shape in zip(has_rows, shapes, strict=True)
            for axis in range(len(shape))
        ]
    variables: dict[tuple[int, int], int] = {}
    pairs = zip(earlier, sizes, strict=True)
    return [variables.setdefault(pair, len(variables)) if pair[0] != pair[1] else None for pair in pairs]


class Search(NamedTuple):
    """For a range that holds one call."""

    variant: Variant
    layouts: Sequence[Layout]
    numbers: Sequence[Any]
    device: torch.device
    pattern: Pattern

    def find(self) -> SizeRange | None:
        given = [size for layout in self.layouts for size in layout.shape]
        sizes = list({v: size for v, size in zip(self.pattern, given, strict=True) if v is not None}.values())
        largest = max(layout.size for layout in self.layouts)
        for elements in _TOP_ELEMENTS if sizes and all(given) else ():
            growth = (elements / largest) ** (1 / len(sizes))
            if growth >= 1:
                with suppress(
                    Exception
                ):  # a user's function may raise anything at sizes that it was not given
                    primes = _primes([size * growth for size in sizes], given)
                    if found := self._up_to(primes, _primes(primes, [*given, *primes])):
                        return found
        return None

    def _up_to(self, primes: list[int], others: list[int]) -> SizeRange | None:
        watch = SizeWatch(primes)
        token = size_watch.set(watch)
        try:
            self._graph(primes)
        finally:
            size_watch.reset(token)
        if watch.is_used:
            return None
        kernels = self._kernels(primes)
        program, resizing = kernels.program, Resizing(kernels.program, primes)
        if program.pinned or not resizing.is_possible:
            return None
        second = self._kernels(others).program
        if _code(second) != _code(program) or resizing.at(others) != sizes_of(second):
            return None
        for least in (1, 2):
            low = [least] * len(primes)
            with suppress(Exception):
                if self._graph(low) == fingerprint(*program.graph, partial(rescaled, primes, low)):
                    top = [size for layout in self._layouts(primes) for size in layout.shape]
                    return SizeRange(kernels, resizing, self.pattern, top, least)
        return None

    def _layouts(self, sizes: Sequence[int]) -> list[Layout]:
        """A dense tensor stays dense, and any other keeps its strides."""
        variables, layouts = iter(self.pattern), []
        for layout in self.layouts:
            shape = tuple(n if v is None else sizes[v] for n, v in zip(layout.shape, variables, strict=False))
            layouts.append(
                layout._replace(
                    shape=shape, strides=dense_strides(shape) if layout.is_dense else layout.strides
                )
            )
        return layouts

    def _kernels(self, sizes: Sequence[int]) -> Kernels:
        return Kernels(self.variant, self._layouts(sizes), self.numbers, self.device)

    def _graph(self, sizes: Sequence[int]) -> object:
        traced = stand_ins(self.variant.inputs(self._layouts(sizes), self.numbers))
        return fingerprint(traced, self.variant.op.definition.trace(traced, self.variant.params))


def _primes(wanted: Sequence[float], taken: Sequence[int]) -> list[int]:
    """One at or above each. They differ, and divide none of the sizes that are `taken`."""
    found: list[int] = []
    for least in wanted:
        primes = (
            n for n in count(max(int(least), _LEAST_PRIME)) if all(n % d for d in range(2, isqrt(n) + 1))
        )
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
