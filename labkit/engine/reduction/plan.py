"""A plan of a reduction: how its rows map to threads, and the launch arguments that say so. Pure."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from math import gcd, prod

from labkit.engine.headers import divisor_words, pack_words
from labkit.engine.maps import Dims, map_words
from labkit.engine.reduction import thresholds
from labkit.engine.reduction.space import RowSpace
from labkit.layout import VECTOR_BYTES, ceil_div

WARP = 32


@dataclass(frozen=True)
class RowPlan:
    space: RowSpace
    walk: str  # "rows", "short", "columns" or "interleaved"
    lanes: int
    total_bytes: int  # of the largest of one row's totals
    pass_bytes: int  # of the most that one pass adds to
    team: int = 1
    slots: int = 1  # teams in a block
    steps: int = 1  # vectors that a thread loads together
    hold: str = "none"
    most_held: int | None = None  # in shared memory. Each pass reads any other operands again, from L2
    tile_rows: int = 0  # if a block loops over its rows; else it takes one for each slot
    most_tiles: int = 0  # if `tile_rows` is chosen so that all blocks run at once
    cluster: int = 1
    splits: int = 1
    index_bits: int = 32
    resident_threads: int = 0  # that the registers of a multiprocessor must hold, if all blocks run at once

    @property
    def threads(self) -> int:
        return self.team * self.slots

    @property
    def most_threads(self) -> int:
        """Of any block that runs the same text."""
        return next((n for n in (256, 512) if self.threads <= n), 1024)

    @property
    def interleaves(self) -> bool:
        """Whether neighbouring threads belong to different teams."""
        return self.walk in ("columns", "interleaved")

    @property
    def is_block(self) -> bool:
        return self.walk == "rows" and self.team > WARP

    @property
    def fixed_team(self) -> int:
        """The team, where that is worth a kernel for each size: else 0."""
        return self.team if self.team == 1 or (self.space.summed_bytes and self.hold == "registers") else 0

    @property
    def rows_a_thread(self) -> int:
        return self.lanes if self.walk == "columns" else 1

    @property
    def _is_uneven(self) -> bool:
        return self.walk == "columns" and self.space.side % self.lanes != 0

    @cached_property
    def is_ragged(self) -> bool:
        """Whether vectors of neighbouring rows do not fit, and the last of each side overlaps another."""
        return self._is_uneven and self.space.suits_words(self.lanes)

    @property
    def is_spread(self) -> bool:
        """Whether they do not fit, and a thread takes rows that lie apart."""
        return self._is_uneven and not self.is_ragged

    @property
    def padded_side(self) -> int:
        return ceil_div(self.space.side, self.lanes) * self.lanes if self.is_ragged else self.space.side

    @property
    def padded_rows(self) -> int:
        return self.space.rows // self.space.side * self.padded_side

    @property
    def rows_a_block(self) -> int:
        return self.tile_rows or self.slots * self.rows_a_thread

    @property
    def parts(self) -> int:
        return self.cluster * self.splits

    @cached_property
    def hop(self) -> int:
        """Between a block's rows. Sums across rows need them all to be aligned alike."""
        if not self.space.summed_bytes:
            return 1
        return self.lanes // gcd(self.lanes, *(stride for _, stride in self.head[1]))

    @property
    def tiles(self) -> int:
        return self._tiles(self.padded_rows, self.rows_a_block)

    def _tiles(self, rows: int, in_a_block: int) -> int:
        rounds, rest = divmod(rows, self.hop * in_a_block)
        return rounds * self.hop + min(rest, self.hop)

    @property
    def blocks(self) -> int:
        return self.tiles * self.parts

    @property
    def vectors(self) -> int:
        """The most in a row."""
        return self.space.length * self.rows_a_thread // self.lanes

    @property
    def vectors_a_thread(self) -> int:
        return ceil_div(self.vectors, self.team * self.parts)

    @cached_property
    def leader(self) -> int | None:
        """The operand whose alignment each row's vectors follow, if they cannot start with the row."""
        space, lanes = self.space, self.lanes
        if self.walk != "rows" or not space.large or len(space.reduced) > 1 or space.length < 2 * lanes:
            return None
        first = space.large[0]
        if space.summed_bytes and len(space.maps(first)[0]) > 1:  # no hop would do
            return None
        helps = space.access(first, lanes, False) != "vector" == space.access(first, lanes, False, first)
        return first if helps else None

    @cached_property
    def head(self) -> tuple[int, Dims]:
        """A Map's base and dimensions: modulo the lanes, the elements before a row's first vector."""
        if self.leader is None:
            return 0, ((1, 0),)
        own, dims = self.space.operands[self.leader], self.space.maps(self.leader)[0]
        return -(own.layout.phase // own.itemsize), tuple((extent, -stride) for extent, stride in dims)

    @property
    def edges(self) -> int:
        """The single elements that a thread takes, of those that no whole vector holds."""
        base, dims = self.head
        every = gcd(self.lanes, *(stride for _, stride in dims))
        heads = range(base % every, self.lanes, every) if self.walk != "columns" else ()
        most = max((head + (self.space.length - head) % self.lanes for head in heads), default=0)
        return ceil_div(most, self.team * self.parts)

    @cached_property
    def staged(self) -> dict[int, int]:
        """The operands that pass through a tile in shared memory, with their slabs."""
        slabs = {i: self.space.slab(i) for i in self.space.large} if self.walk == "short" else {}
        return {i: slab for i, slab in slabs.items() if slab}

    @property
    def rows_a_slab(self) -> int:
        return prod(dim[0] for dim in self.space.kept[:-1])

    @cached_property
    def transposed(self) -> list[int]:
        """The inputs that neighbouring threads load along a row, for interleaved teams to read."""
        if (self.walk, self.hold) != ("interleaved", "shared"):
            return []
        return [i for i in self.space.large_inputs if self.space.reduced[0][1 + i] == 1]

    @cached_property
    def held(self) -> list[int]:
        """The operands that are loaded once, for all the passes."""
        reread = [i for i, x in enumerate(self.space.operands) if x.use == "reread"]
        if self.hold == "shared":
            return [i for i in self.space.large if i in reread or i in self.transposed][: self.most_held]
        return reread if self.hold == "registers" else []

    def access(self, operand: int) -> str:
        if self.is_spread:
            return "spread"
        mode = self.space.access(operand, self.lanes, self.walk == "columns", self.leader)
        if mode == "vector" and self.is_ragged and self.space.operands[operand].use != "written":
            return self.space.unaligned(operand, self.lanes)
        return "run" if mode == "shifted" and operand in self.staged else mode

    @property
    def shifted_operands(self) -> int:
        return sum(self.access(i) == "shifted" for i in range(len(self.space.operands)))

    @property
    def merged_bytes(self) -> int:
        """Of a row's totals in one exchange."""
        return self.pass_bytes if self.walk == "rows" else self.total_bytes

    @cached_property
    def prefetched(self) -> list[int]:
        """The operands of which each team asks L2 for a later row."""
        space = self.space
        if self.walk == "columns":
            is_useful = self.hold == "registers" and not self._is_uneven
        else:
            has_one_input = sum(x.is_per_element and x.use != "written" for x in space.operands) == 1
            is_short = space.length * space.widest < thresholds.PREFETCHED_ROW_BYTES
            is_too_short = is_short and (has_one_input or space.summed_bytes > 0)
            is_in_runs = (
                len(space.reduced) == 1
                or space.reduced[0][0] * space.widest >= thresholds.PREFETCHED_ROW_BYTES
            )
            # Where inputs are read again from L2, a later row would push them out.
            is_useful = self.walk == "rows" and is_in_runs and not is_too_short and not self.most_held
        return [i for i in self.held if space.operands[i].is_streamed] if is_useful else []

    @property
    def rows_ahead(self) -> int:
        row_bytes = self.space.length * sum(self.space.operands[i].itemsize for i in self.prefetched)
        at_once = self.slots * self.rows_a_thread
        if self.space.summed_bytes:
            return at_once * self.hop
        return ceil_div(thresholds.PREFETCH_BYTES, max(1, row_bytes * at_once)) * at_once

    @cached_property
    def shared_offsets(self) -> list[int]:
        """Of the cluster's mailboxes, of each operand's part, and of the end. Teams merge at the start."""
        totals = self.rows_a_thread * self.merged_bytes
        in_block = (self.threads if self.interleaves else 2 * WARP) * totals if self.team > 1 else 0
        sizes = [in_block, 16 + 2 * self.cluster * self.slots * totals if self.cluster > 1 else 0]
        for i, operand in enumerate(self.space.operands):
            if i in self.staged:
                slabs = self.tile_rows // self.rows_a_slab
                sizes.append(slabs * self.staged[i] * operand.itemsize + VECTOR_BYTES)
            elif operand.use == "summed":
                places = self.edges + self.vectors_a_thread
                sizes.append(places * self.threads * self.lanes * operand.itemsize)
            elif self.hold == "shared" and i in self.held:
                sizes.append(self.vectors_a_thread * self.threads * self.lanes * operand.itemsize)
            else:
                sizes.append(0)
        return list(accumulate(ceil_div(size, VECTOR_BYTES) * VECTOR_BYTES for size in sizes))

    @property
    def shared_bytes(self) -> int:
        return self.shared_offsets[-1]

    @property
    def takes_any_rows(self) -> bool:
        """Whether the same kernel is right for another size of the outermost dimension that is kept."""
        return self.walk in ("rows", "short") and self.splits == 1

    @property
    def takes_any_length(self) -> bool:
        """The same for the rows' length."""
        return (self.walk, self.hold, self.splits, len(self.space.reduced)) == ("columns", "none", 1, 1)

    def summed_rows(self, rows: int) -> int:
        """Those of a block, if they are shared among `most_tiles`."""
        return (
            ceil_div(max(ceil_div(rows, self.most_tiles), thresholds.LEAST_SUMMED_ROWS), self.slots)
            * self.slots
        )

    def launch_for(self, rows: int, length: int) -> tuple[int, bytes]:
        """The blocks, and the kernel's last argument: every size and stride."""
        in_a_block = self.summed_rows(rows) if self.most_tiles else self.rows_a_block
        tiles = self._tiles(rows, in_a_block)
        words = [rows, length, in_a_block, *divisor_words(tiles, self.index_bits)]
        return tiles * self.parts, pack_words(words, self.index_bits) + self._strides

    @cached_property
    def _strides(self) -> bytes:
        space, bits = self.space, self.index_bits
        words = [self.rows_ahead, self.shared_offsets[0]]
        for divisor in (self.team, self.slots, self.parts):
            words += divisor_words(divisor, bits)
        side, padded_side = (space.side, self.padded_side) if self.is_ragged else (1, 1)
        words += [side, *divisor_words(padded_side, bits)]
        words += map_words(self.head[0], 0, self.head[1], bits)
        for i, operand in enumerate(space.operands):
            kept, reduced = space.maps(i)
            words += [*map_words(0, operand.split_stride, kept, bits), *map_words(0, 0, reduced, bits)]
            words.append(self.shared_offsets[1 + i])
        return pack_words(words, bits)
