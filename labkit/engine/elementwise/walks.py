"""The three ways to assign the output to threads. Pure; the counterpart of walks.cuh."""

from dataclasses import dataclass
from math import gcd, lcm, prod
from typing import NamedTuple

from labkit.engine.elementwise import thresholds
from labkit.engine.elementwise.access import Space, StridedOperand, origin
from labkit.engine.headers import divisor_words
from labkit.engine.maps import Dims, map_words, merged
from labkit.layout import VECTOR_BYTES, ceil_div

_LINE_BYTES = 128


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

    @property
    def steps_a_thread(self) -> int:
        return self.steps

    def advance(self, operand: StridedOperand) -> int:
        """The operand's offset from one step of a strip to the next."""
        return 0

    def words(self, bits: int) -> list[int]:
        """The fields that follow `segments`."""
        return []

    def __str__(self) -> str:
        return "flat"


@dataclass(frozen=True)
class Strips(Flat):
    length: int
    pitch: int
    dim: int
    hop: int  # indices of `dim` from one step to the next
    turns: int  # loop iterations, of `steps` steps each

    def c_type(self) -> str:
        return "Strips"

    def segment(self, size: int) -> int:
        return self.length

    @property
    def steps_a_thread(self) -> int:
        return self.steps * self.turns

    def advance(self, operand: StridedOperand) -> int:
        return self.hop * operand.strides[self.dim]

    def _threads_per_segment(self) -> int:
        return ceil_div(self.length // self.lanes, self.steps_a_thread * self.pitch) * self.pitch

    def blocks(self, size: int) -> int:
        return ceil_div(size // self.length * self._threads_per_segment(), self.threads)

    def words(self, bits: int) -> list[int]:
        return [
            *divisor_words(self._threads_per_segment(), bits),
            *divisor_words(self.pitch, bits),
            self.steps_a_thread,
        ]

    def __str__(self) -> str:
        return f"strips of {self.steps_a_thread} steps, {self.pitch * self.lanes} elements apart"


@dataclass(frozen=True)
class Tiles(Flat):
    columns: int
    rows: Dims  # with the output's flat strides
    across: int
    warp_across: int
    halo: int = 0

    @property
    def tile_rows(self) -> int:
        return self.threads // self.across * self.steps

    def c_type(self) -> str:
        return f"Tiles<{len(self.rows)}, {self.across}, {self.warp_across}, {self.halo}>"

    def _tiles_across(self) -> int:
        return ceil_div(self.columns, (self.across - self.halo) * self.lanes)

    def blocks(self, size: int) -> int:
        return self._tiles_across() * ceil_div(size // self.columns, self.tile_rows)

    def words(self, bits: int) -> list[int]:
        count = prod(extent for extent, _ in self.rows)
        return [
            *divisor_words(self._tiles_across(), bits),
            count,
            self.columns,
            *map_words(0, 0, self.rows, bits),
        ]

    def __str__(self) -> str:
        return f"tiles of {self.tile_rows} rows by {(self.across - self.halo) * self.lanes} columns"


def strips(space: Space, dim: int, shape: Flat, turns: int, most_work: float, forced: bool) -> Strips | None:
    """Strips along `dim` of at most `turns` iterations, unless they leave threads idle or cut too fine."""
    lanes, steps, threads = shape.lanes, shape.steps, shape.threads
    count, period = space.extents[dim], space.inside(dim)
    length = count * period
    hop = lanes // gcd(lanes, period)  # after which vectors line up again
    least = hop * period // lanes

    def with_pitch(multiple: int) -> tuple[Strips, float]:
        """The walk, and how many steps it takes for each that does work."""
        in_all = ceil_div(count, multiple * hop * steps)
        groups = ceil_div(in_all, turns)
        own = ceil_div(in_all, groups)
        walk = Strips(lanes, steps, threads, length, multiple * least, dim, multiple * hop, own)
        return walk, groups * own * steps * multiple * hop / count

    # A block's threads should lie side by side in memory, but a long strip matters more.
    whole_blocks = lcm(least, threads)
    widest = whole_blocks // least if whole_blocks <= 8 * threads else ceil_div(threads, least)
    widest = min(widest, max(count // (hop * steps * turns), ceil_div(thresholds.LEAST_PITCH, least)))
    if not (length % lanes or origin(space.out, lanes)) or length >= 256 * lanes:
        for multiple in range(widest, ceil_div(thresholds.LEAST_PITCH, least) - 1, -1):
            walk, work = with_pitch(multiple)
            if work <= most_work:
                return walk
    return with_pitch(1)[0] if forced and length >= 2 * lanes else None


class Cut(NamedTuple):
    """The output as a matrix, for the sake of one input."""

    columns: int
    dims: tuple[int, ...]  # the dimensions that number the rows, from the fastest
    depth: int  # rows over which that input stays in the same cache lines

    def rows(self, space: Space) -> Dims:
        return merged([(space.extents[dim], space.inside(dim)) for dim in self.dims])


def cut(space: Space, operand: StridedOperand, least_columns: int) -> Cut | None:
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
    for dim in (dim for dim in dims[1:] if strides[dim - 1] and not strides[dim]):
        passed = operand.itemsize * prod(space.extents[inner] for inner in dims[:dim] if strides[inner])
        written = space.inside(dim) * space.out.itemsize
        if 32 * passed >= written and passed + 2 * written > thresholds.CACHED_BYTES:
            return Cut(space.inside(dim), tuple(dims[dim:]), space.extents[dim])
    return None


def can_stage(space: Space, operand: StridedOperand, where: Cut) -> bool:
    """Whether 16 aligned bytes of the operand always lie down one column of the matrix."""
    chunk, down = VECTOR_BYTES // operand.itemsize, where.dims[0]
    others = [stride for dim, stride in enumerate(operand.strides) if dim != down]
    return (
        operand.strides[down] == 1
        and operand.aligned(0, VECTOR_BYTES)
        and not any(n % chunk for n in (space.extents[down], *others))
    )
