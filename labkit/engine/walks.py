"""The three ways to deal the output out to threads, and when each pays. Pure; the counterpart of walks.cuh."""

from dataclasses import dataclass
from math import gcd, lcm, prod
from typing import NamedTuple

from labkit.engine.access import Dims, Operand, Space, divisor_words, map_words, merged
from labkit.engine.layout import VECTOR_BYTES

_LINE_BYTES = 128
_CACHED_BYTES = 16 << 20  # traffic after which a value that was read has probably left L2


def ceil_div(n: int, d: int) -> int:
    return -(-n // d)


@dataclass(frozen=True)
class Flat:
    lanes: int
    steps: int
    threads: int

    def c_type(self) -> str:
        return "Flat"

    def segment(self, size: int) -> int:
        """The length of the segments that no vector crosses."""
        return size

    def blocks(self, size: int) -> int:
        return ceil_div(size // self.lanes, self.steps * self.threads)

    def words(self, bits: int) -> list[int]:
        """The fields that follow `segments`."""
        return []

    def __str__(self) -> str:
        return "flat"


@dataclass(frozen=True)
class Strips(Flat):
    length: int
    pitch: int

    def c_type(self) -> str:
        return "Strips"

    def segment(self, size: int) -> int:
        return self.length

    def _threads_per_segment(self) -> int:
        return ceil_div(self.length // self.lanes, self.steps * self.pitch) * self.pitch

    def blocks(self, size: int) -> int:
        return ceil_div(size // self.length * self._threads_per_segment(), self.threads)

    def words(self, bits: int) -> list[int]:
        return divisor_words(self._threads_per_segment(), bits) + divisor_words(self.pitch, bits)

    def __str__(self) -> str:
        return f"strips, {self.pitch * self.lanes} elements from step to step"


@dataclass(frozen=True)
class Tiles(Flat):
    columns: int
    rows: Dims  # with the output's flat strides
    across: int
    warp_across: int

    @property
    def tile_rows(self) -> int:
        return self.threads // self.across * self.steps

    def c_type(self) -> str:
        return f"Tiles<{len(self.rows)}, {self.across}, {self.warp_across}>"

    def _tiles_across(self) -> int:
        return ceil_div(self.columns, self.across * self.lanes)

    def blocks(self, size: int) -> int:
        return self._tiles_across() * ceil_div(size // self.columns, self.tile_rows)

    def words(self, bits: int) -> list[int]:
        count = prod(extent for extent, _ in self.rows)
        return [*divisor_words(self._tiles_across(), bits), count, self.columns, *map_words(0, self.rows, bits)]

    def __str__(self) -> str:
        return f"tiles of {self.tile_rows} rows by {self.across * self.lanes} columns"


class Repeat(NamedTuple):
    """Inputs that come round `count` times in a row, every `period` elements."""

    count: int
    period: int
    inputs: frozenset[int]


def repeats(space: Space) -> list[Repeat]:
    """Every run of dimensions along which an input stands still after it has moved; the longest first."""
    found = set()
    for operand in space.inputs:
        strides = operand.strides
        for first in range(1, len(strides)):
            if strides[first - 1] and not strides[first]:
                last = next((dim for dim in range(first, len(strides)) if strides[dim]), len(strides))
                still = frozenset(i for i, other in enumerate(space.inputs) if not any(other.strides[first:last]))
                found.add(Repeat(prod(space.extents[first:last]), space.inside(first), still))
    return sorted(found, key=lambda repeat: (-repeat.count, repeat.period))


def strips(repeat: Repeat, lanes: int, steps: int, threads: int, start: int, forced: bool) -> Strips | None:
    """Strips over `repeat`, unless they would leave threads idle or cut the output too fine."""
    length = repeat.count * repeat.period
    periods = lanes // gcd(lanes, repeat.period)  # after which vectors line up again
    least = periods * repeat.period // lanes
    whole_blocks = lcm(least, threads)
    best = whole_blocks // least if whole_blocks <= 8 * threads else ceil_div(threads, least)
    ragged = length % lanes or start
    if not ragged or length >= 256 * lanes:
        for multiple in range(min(best, repeat.count // (periods * steps) + 1), 0, -1):
            group = multiple * periods * steps
            if ceil_div(repeat.count, group) * group <= 1.15 * repeat.count and multiple * least >= 16:
                return Strips(lanes, steps, threads, length, multiple * least)
    return Strips(lanes, steps, threads, length, least) if forced and length >= 2 * lanes else None


class Cut(NamedTuple):
    """The output as a matrix, for the sake of one input."""

    columns: int
    dims: tuple[int, ...]  # the dimensions that number the rows, from the fastest
    depth: int  # rows over which that input stays in the same cache lines

    def rows(self, space: Space) -> Dims:
        return merged([(space.extents[dim], space.inside(dim)) for dim in self.dims])


def cut(space: Space, operand: Operand, least_columns: int) -> Cut | None:
    """Where to cut if a flat walk would fetch the operand's cache lines more than once."""
    strides = [abs(stride) for stride in operand.strides]
    dims = range(len(strides))
    far, filled = [], operand.itemsize
    for dim in sorted((dim for dim in dims if strides[dim]), key=strides.__getitem__):
        if filled < _LINE_BYTES and space.inside(dim) >= least_columns and max(strides[:dim]) > strides[dim]:
            far.append(dim)
        filled *= space.extents[dim]
    if far:
        order = sorted(dims[min(far) :], key=lambda dim: (not strides[dim], strides[dim]))
        return Cut(space.inside(min(far)), tuple(order), prod(space.extents[dim] for dim in far))
    # A large operand that comes round again only after it has left L2.
    for dim in dims:
        passed = operand.itemsize * prod(space.extents[inner] for inner in dims[:dim] if strides[inner])
        written = space.inside(dim) * space.out.itemsize
        if not strides[dim] and 32 * passed >= written and passed + 2 * written > _CACHED_BYTES:
            return Cut(space.inside(dim), tuple(dims[dim:]), space.extents[dim])
    return None


def can_stage(space: Space, operand: Operand, where: Cut) -> bool:
    """Whether 16 aligned bytes of the operand always lie down one column of the matrix."""
    chunk, down = VECTOR_BYTES // operand.itemsize, where.dims[0]
    others = [stride for dim, stride in enumerate(operand.strides) if dim != down]
    return (
        operand.strides[down] == 1
        and operand.aligned(0, VECTOR_BYTES)
        and not any(n % chunk for n in (space.extents[down], *others))
    )
