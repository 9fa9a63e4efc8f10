"""A kernel's loop, and indices that are linear in its coordinates. Pure."""

from dataclasses import dataclass
from math import gcd
from typing import NamedTuple, TypeAlias

from labkit.engine.maps import merged
from labkit.layout import Shape, dense_strides
from labkit.trace.nodes import Traced


class LoopDim(NamedTuple):
    """One dimension of a loop."""

    extent: int
    is_unrolled: bool = False  # the graph is repeated for each coordinate, and no kernel counts along it
    # While one piece of a concatenation is visited, only this range of the coordinates matters.
    window: range | None = None

    @property
    def size(self) -> int:
        """In the shapes of the graph."""
        return 1 if self.is_unrolled else self.extent

    @property
    def count(self) -> int:  # type: ignore[override]
        """Of the coordinates over which an index ranges."""
        return len(self.window) if self.window else self.size


Loop: TypeAlias = tuple[LoopDim, ...]


@dataclass
class Refinement(Exception):
    """The graph cannot be indexed in this loop, but may be once a dimension is changed."""

    dim: int


@dataclass
class Split(Refinement):
    inner: int  # the extent of the second of two dimensions


class Unroll(Refinement):
    pass


@dataclass
class Partition(Refinement):
    """Into parts that each get a kernel."""

    places: tuple[int, ...]


@dataclass
class NotLinear(Exception):
    """No loop will do. Once `node` is an array in C order, any index can read it."""

    node: Traced | None = None


class Index(NamedTuple):
    """`offset`, plus each coordinate times its stride. A coordinate counts from the start of its window."""

    offset: int
    strides: Shape

    @staticmethod
    def in_order(extents: Shape) -> "Index":
        return Index(0, dense_strides(extents))

    def plus(self, other: "Index", times: int = 1) -> "Index":
        strides = (mine + times * theirs for mine, theirs in zip(self.strides, other.strides, strict=True))
        return Index(self.offset + times * other.offset, tuple(strides))

    def shifted(self, by: int) -> "Index":
        return Index(self.offset + by, self.strides)

    def fixed(self, dim: int, coordinate: int) -> "Index":
        strides = (*self.strides[:dim], 0, *self.strides[dim + 1 :])
        return Index(self.offset + coordinate * self.strides[dim], strides)

    def split(self, dim: int, inner: int) -> "Index":
        return Index(self.offset, (*self.strides[:dim], self.strides[dim] * inner, *self.strides[dim:]))

    def within(self, counts: Shape) -> "Index":
        """With no stride where there is only one coordinate, so that equal indices compare equal."""
        return Index(self.offset, tuple(s if n > 1 else 0 for s, n in zip(self.strides, counts, strict=True)))

    def bounds(self, counts: Shape) -> tuple[int, int]:
        """Its least value and its greatest."""
        spans = [stride * (n - 1) for stride, n in zip(self.strides, counts, strict=True)]
        return self.offset + sum(x for x in spans if x < 0), self.offset + sum(x for x in spans if x > 0)

    def divided(self, by: int, counts: Shape) -> tuple["Index", "Index"]:
        """The quotient and the remainder, if both are linear."""
        rest = Index(self.offset % by, tuple(s % by if s > 0 else -(-s % by) for s in self.strides))
        low, high = rest.bounds(counts)
        if low >= 0 and high < by:
            whole = self.plus(rest, -1)
            return Index(whole.offset // by, tuple(s // by for s in whole.strides)), rest
        for dim, (stride, count) in enumerate(zip(rest.strides, counts, strict=True)):
            period = by // gcd(stride, by)
            if 1 < period < count and count % period == 0:
                raise Split(dim, period)
        raise NotLinear

    def through(self, shape: Shape, strides: Shape, counts: Shape) -> "Index":
        """From an element's number in C order of `shape`, to its offset under `strides`."""
        dims = [pair for pair in zip(shape, strides, strict=True) if pair[0] > 1]
        *inner, (_, outermost) = merged(dims[::-1] or [(1, 0)])
        total, left = Index(0, (0,) * len(counts)), self
        for extent, stride in inner:
            left, coordinate = left.divided(extent, counts)
            total = total.plus(coordinate, stride)
        return total.plus(left, outermost)


def counts_of(loop: Loop) -> Shape:
    return tuple(dim.count for dim in loop)


def shape_at(index: Index, loop: Loop) -> Shape:
    """Of a value that has this index: 1 wherever it does not vary."""
    return tuple(dim.size if stride else 1 for dim, stride in zip(loop, index.strides, strict=True))


def refined(loop: Loop, change: Split | Unroll) -> Loop:
    dim = loop[change.dim]
    if isinstance(change, Split):
        new = [dim._replace(extent=dim.extent // change.inner), dim._replace(extent=change.inner)]
    else:
        new = [dim._replace(is_unrolled=True)]
    return (*loop[: change.dim], *new, *loop[change.dim + 1 :])


def copies(index: Index, loop: Loop) -> list[Index]:
    """At each coordinate of the unrolled dimensions along which it varies."""
    found = [index]
    for number, dim in enumerate(loop):
        if dim.is_unrolled and index.strides[number]:
            found = [each.fixed(number, coordinate) for each in found for coordinate in range(dim.extent)]
    return found
