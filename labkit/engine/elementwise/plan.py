"""The planner: layouts and a Tuning in, a Plan out. Pure, and led by rules about layouts, never by shapes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import gcd

from labkit.engine.elementwise import thresholds, walks
from labkit.engine.elementwise.access import Access, Space, access, iteration_space, origin
from labkit.engine.elementwise.walks import Flat, Tiles
from labkit.engine.headers import pack_words
from labkit.engine.maps import map_words
from labkit.engine.tuning import Tuning
from labkit.layout import VECTOR_BYTES, Layout, ceil_div

_THREADS = 256
_SHARED_BYTES = 48 << 10
_MOST_BLOCKS = 2**31 - 1


@dataclass(frozen=True)
class Plan:
    space: Space
    walk: Flat
    held: frozenset[int] = frozenset()  # inputs read once a thread
    staged: frozenset[int] = frozenset()  # inputs that pass through shared memory
    chunked: bool = False  # whether those are read in 16-byte chunks
    index_bits: int = 32

    @cached_property
    def origin(self) -> int:
        return origin(self.space.out, self.walk.lanes)

    def accesses(self) -> list[Access]:
        """In the order of the space's operands."""
        start = self.origin
        anywhere = self.staged if isinstance(self.walk, Tiles) and self.walk.halo else ()
        operands = enumerate(self.space.operands, start=-1)
        return [access(operand, self.walk.lanes, None if i in anywhere else start) for i, operand in operands]

    def _grid(self, size: int) -> tuple[int, int]:
        """The blocks for the edges, and all the blocks."""
        walk, length = self.walk, self.walk.segment(size)
        is_ragged = self.origin or length % walk.lanes
        edge_blocks = ceil_div(size // length * 2 * walk.lanes, walk.threads) if is_ragged else 0
        has_a_vector = self.origin + walk.lanes <= size
        return edge_blocks, edge_blocks + (walk.blocks(size) if has_a_vector else 0)

    @property
    def blocks(self) -> int:
        return self._grid(self.space.size)[1]

    def launch_for(self, size: int) -> tuple[int, bytes]:
        """The blocks, and the kernel's last argument. Only the outermost dimension may have another size."""
        (edge_blocks, blocks), length = self._grid(size), self.walk.segment(size)
        words = [length, size // length, self.origin, edge_blocks]
        return blocks, pack_words(words, self.index_bits) + self._strides

    @cached_property
    def _strides(self) -> bytes:
        words = self.walk.words(self.index_bits)
        for operand in self.space.operands:
            words += map_words(operand.base, self.walk.advance(operand), operand.dims, self.index_bits)
        return pack_words(words, self.index_bits)


def plan(
    outs: Sequence[Layout],
    inputs: Sequence[Layout],
    coordinates: Sequence[bool],
    tuning: Tuning,
    gathers: bool,
) -> Plan:
    """Plan `outs` that are not empty. All have one shape; `coordinates` marks those that have no memory.

    `gathers`: the function also loads elements by itself.
    """
    space = iteration_space(outs, inputs, coordinates, tuning.merge is not False)
    lanes = _lanes(space, tuning)
    chosen = (
        _tiled(space, lanes, tuning)
        or (gathers and _gathering(space, tuning))
        or _in_strips(space, lanes, tuning)
        or _flat(space, lanes, tuning)
    )
    uniform = {i for i, operand in enumerate(space.inputs) if not any(operand.strides)}
    chosen = replace(
        chosen, held=chosen.held | uniform, index_bits=_index_bits(chosen, [*outs, *inputs], tuning)
    )
    if chosen.blocks > _MOST_BLOCKS:
        raise tuning.refuse(f"it needs {chosen.blocks} blocks, more than a grid holds")
    return chosen


def _lanes(space: Space, tuning: Tuning, held: Collection[int] = ()) -> int:
    """One 16-byte access of the widest operand that is read at every step."""
    if tuning.vector:
        return tuning.vector
    lanes = VECTOR_BYTES // max(out.itemsize for out in space.outs)
    if lanes == 16 and _gathered(space, 16, held) > _gathered(space, 8, held):
        lanes = 8
    while lanes > 1:
        fits = all(lanes <= _most_lanes(itemsize, read) for itemsize, read in _streamed(space, lanes, held))
        if fits and _stores_vectors(space, lanes):
            break
        lanes //= 2
    return lanes


def _stores_vectors(space: Space, lanes: int) -> bool:
    return all(access(out, lanes, origin(space.out, lanes)).mode == "vector" for out in space.outs)


def _gathered(space: Space, lanes: int, held: Collection[int]) -> int:
    return sum(bool(read.short) for _, read in _streamed(space, lanes, held))


def _most_lanes(itemsize: int, read: Access) -> int:
    if read.mode == "splat":  # gathered: at most half of its lanes differ
        return 2 * VECTOR_BYTES // itemsize
    if read.mode == "run" and itemsize == 2 and not read.short:
        return 4
    # A load a lane touches a cache line for each 4 bytes of the vector, so long vectors choke L1.
    by_lane_somewhere = read.by_lane or read.spans
    return min(VECTOR_BYTES // itemsize, 8 if by_lane_somewhere else 16)


def _streamed(space: Space, lanes: int, held: Collection[int] = ()) -> list[tuple[int, Access]]:
    """The item size and access of each input that brings a new value for every lane of every step."""
    start = origin(space.out, lanes)
    reads = [(x.itemsize, access(x, lanes, start)) for i, x in enumerate(space.inputs) if i not in held]
    return [(itemsize, read) for itemsize, read in reads if not read.is_splat]


def _flat(space: Space, lanes: int, tuning: Tuning) -> Plan:
    """Memory is busiest with about 32 bytes in flight a thread, in blocks that are small and soon done."""
    # Bytes that are not aligned are bound by instructions, of which a long vector spends fewer on addresses.
    is_bytes = all(x.itemsize == 1 for x in space.operands)
    # But a long one spans two rows more often, and is then read a lane at a time.
    spanning = sum(read.mode == "shifted" and read.spans for _, read in _streamed(space, lanes))
    if is_bytes and lanes == 8 and spanning < 2 and not tuning.vector and _stores_vectors(space, 16):
        return Plan(space, Flat(16, tuning.unroll or 2, tuning.block or _THREADS // 2))
    loaded = lanes * sum(x.itemsize for x in space.inputs if all(x.strides))  # a broadcast input is cached
    steps = tuning.unroll or (2 if loaded >= thresholds.TWO_STEP_BYTES else 8 if 0 < loaded <= 2 else 4)
    # But a GPU starts fewer than two blocks a nanosecond, so each must move 8 KB.
    stored = lanes * sum(out.itemsize for out in space.outs)
    small = steps <= 2 and steps * (loaded + stored) >= thresholds.SMALL_BLOCK_BYTES
    return Plan(space, Flat(lanes, steps, tuning.block or (_THREADS // 2 if small else _THREADS)))


def _gathering(space: Space, tuning: Tuning) -> Plan | None:
    """Such loads wait for the stores of the step before, so narrow elements go as one long vector."""
    if (
        tuning.walk
        or tuning.turns
        or max(out.itemsize for out in space.outs) > 2
        or not _stores_vectors(space, 8)
    ):
        return None
    return Plan(space, Flat(tuning.vector or 8, tuning.unroll or 1, tuning.block or _THREADS))


def _in_strips(space: Space, plain_lanes: int, tuning: Tuning) -> Plan | None:
    """Strips pay where instructions run short: few bytes move for each element, and an input can be held."""
    if tuning.walk not in (None, "strips"):
        return None
    forced = bool(tuning.walk or tuning.turns)
    plain = _streamed(space, plain_lanes)
    threads = tuning.block or _THREADS // 2
    moved = sum(x.itemsize for x in space.operands if all(x.strides))  # bytes an element

    def still(dim: int) -> frozenset[int]:
        return frozenset(i for i, operand in enumerate(space.inputs) if not operand.strides[dim])

    def saved(dim: int) -> int:
        """Inputs that would no longer be read at every step; twice if they are read lane by lane."""
        rest = _streamed(space, plain_lanes, still(dim))
        return sum(1 + read.by_lane for _, read in plain) - sum(1 + read.by_lane for _, read in rest)

    tried = []
    for dim in sorted(range(1, len(space.extents)), key=lambda d: (saved(d), space.extents[d]), reverse=True):
        held = still(dim)
        lanes = _lanes(space, tuning, held)
        is_all_cached = moved == space.out.itemsize and saved(dim) > 0
        if plain and (is_all_cached or not _streamed(space, lanes, held)) and space.out.itemsize <= 2:
            lanes, turns = _long_strips(space, dim, lanes, held, tuning)
            shape = Flat(lanes, tuning.unroll or 1, threads)
        elif forced or lanes > plain_lanes or 2 * saved(dim) > moved:
            shape, turns = Flat(lanes, tuning.unroll or 2, threads), tuning.turns or 2
        else:
            continue
        if walk := walks.strips(space, dim, shape, turns, thresholds.STRIP_WORK, forced):
            return Plan(space, walk, held=held)
        tried.append((dim, replace(shape, steps=tuning.unroll or 1)))
    is_bound_by_loads = moved == space.out.itemsize <= 2 and any(read.by_lane for _, read in plain)
    for most_work in (thresholds.STRIP_WORK, thresholds.LAST_RESORT_STRIP_WORK) if is_bound_by_loads else ():
        for dim, shape in tried:  # a short, odd dimension is best taken whole
            if (walk := walks.strips(space, dim, shape, 8, most_work, forced)) and walk.turns > 1:
                return Plan(space, walk, held=still(dim))
    if forced:
        raise tuning.refuse("strips need two dimensions that do not merge, and at least two vectors")
    return None


def _long_strips(
    space: Space, dim: int, lanes: int, held: Collection[int], tuning: Tuning
) -> tuple[int, int]:
    """Lanes and `turns`: steps enough to pay for loading the held inputs. More would scatter the writes."""
    start = origin(space.out, lanes)
    scattered = sum(
        x.itemsize for i, x in enumerate(space.inputs) if i in held and access(x, lanes, start).by_lane
    )
    steps = space.extents[dim] * gcd(lanes, space.inside(dim)) // lanes
    # L1 spends a cycle on each 128 bytes that a load's threads span, and that once a lane.
    if lanes > 8 and not tuning.vector and scattered * lanes > min(64, 2 * steps):
        lanes //= 2
    widest = max(x.itemsize for x in space.inputs)
    wanted = 32 if widest >= 8 else 8 if lanes == 16 and scattered < 4 else 16
    return lanes, tuning.turns or max(2, min(wanted, space.size // (lanes * thresholds.BUSY_THREADS)))


def _tiled(space: Space, lanes: int, tuning: Tuning) -> Plan | None:
    asked = tuning.walk == "tiles" or tuning.tile or tuning.warp or tuning.shared
    if tuning.walk in (None, "tiles"):
        for operand in sorted(space.inputs, key=lambda x: (not all(x.strides), -x.itemsize)):
            if operand.phase is not None and (cut := walks.cut(space, operand, 2 if asked else 8 * lanes)):
                return (
                    _staged_in_chunks(space, cut, tuning)
                    or _staged_by_lane(space, cut, tuning)
                    or _through_l1(space, cut, lanes, tuning)
                )
    if asked:
        raise tuning.refuse(
            "tiles need an input whose memory order differs from the output's, and no other walk"
        )
    return None


def _staged_in_chunks(space: Space, cut: walks.Cut, tuning: Tuning) -> Plan | None:
    """Tiles in which the transposed inputs pass through shared memory, with vectors on both sides."""
    staged = frozenset(
        i for i, x in enumerate(space.inputs) if x.strides[0] and walks.can_stage(space, x, cut)
    )
    if staged and tuning.shared is not False:
        sizes = [space.inputs[i].itemsize for i in staged]
        lanes = tuning.vector or min(_lanes(space, tuning, staged), VECTOR_BYTES // max(sizes))
        is_wide = lanes == 16 and len(staged) == 1 and cut.columns >= 2 * thresholds.WIDE_TILE_COLUMNS
        across = tuning.tile or (8 if lanes >= 8 and not is_wide else 16)
        threads = tuning.block or (2 * _THREADS if is_wide and not tuning.tile else _THREADS)
        steps = tuning.unroll or max(4, VECTOR_BYTES // (lanes * min(sizes)))
        walk = _tiles(space, cut, Flat(lanes, steps, threads), across, min(across, 32), tuning)
        rows = walk.tile_rows
        possible = (
            cut.columns % lanes == origin(space.out, lanes) == 0
            and steps * lanes * min(sizes) % VECTOR_BYTES == rows * min(sizes) % VECTOR_BYTES == 0
            and steps & (steps - 1) == 0
            and rows * across * lanes * sum(sizes) <= _SHARED_BYTES
        )
        if possible and (tuning.shared or 4 * cut.depth >= 3 * rows):
            return Plan(space, walk, staged=staged, chunked=True)
    return None


def _staged_by_lane(space: Space, cut: walks.Cut, tuning: Tuning) -> Plan | None:
    """The same for any alignment, a lane at a time."""
    staged = frozenset(
        i
        for i, x in enumerate(space.inputs)
        if x.phase is not None and 0 < abs(x.strides[cut.dims[0]]) < abs(x.strides[0])
    )
    if staged and tuning.shared is not False:
        widest = max(space.inputs[i].itemsize for i in staged)
        lanes = min(VECTOR_BYTES // widest, _lanes(space, tuning, staged))
        is_bytes = widest == space.out.itemsize == 1
        lanes = tuning.vector or lanes
        if lanes == 16 and not tuning.vector:
            is_aligned = not (cut.columns % 8 or origin(space.out, 8))
            is_gathered = any(access(space.inputs[i], 16, None).short for i in staged)
            is_middling = thresholds.ONE_TILE_COLUMNS < cut.columns < thresholds.WIDE_TILE_COLUMNS
            lanes = 8 if is_aligned or is_gathered or is_middling else 16
        halo = int(bool(cut.columns % lanes or origin(space.out, lanes)))
        # Bytes need tall tiles, or a warp's load asks L2 for too little.
        threads = 2 * _THREADS if is_bytes and lanes == 8 else _THREADS
        shape = Flat(lanes, tuning.unroll or (2 if lanes == 16 else 4), tuning.block or threads)
        # Short runs of unaligned stores cost more than idle threads. A forced warp may fill no wider tile.
        wide = (32, 16, 8) if tuning.warp else (32, 16)
        widths = wide if halo and not is_bytes else (16, 8)
        across = tuning.tile or _tile_width(ceil_div(cut.columns, lanes), widths, halo)
        walk = replace(_tiles(space, cut, shape, across, min(across, 32), tuning), halo=halo)
        tile_bytes = sum(walk.tile_rows * (across * lanes + 4) * space.inputs[i].itemsize for i in staged)
        is_deep = cut.depth >= (thresholds.SHARED_DEPTH_OF_BYTES if is_bytes else thresholds.SHARED_DEPTH)
        if across > halo and tile_bytes <= _SHARED_BYTES and (tuning.shared or is_deep):
            return Plan(space, walk, staged=staged)
    if tuning.shared:
        raise tuning.refuse("shared memory needs a transposed input, and a tile within 48 KB")
    return None


def _through_l1(space: Space, cut: walks.Cut, lanes: int, tuning: Tuning) -> Plan:
    """Tiles for any alignment: a warp covers a few columns of several rows, and L1 does the transpose."""
    across = _tile_width(ceil_div(cut.columns, lanes), (16, 8) if cut.depth > 16 else (64, 32, 16, 8), 0)
    across = tuning.tile or min(max(across, tuning.warp or 1), tuning.block or _THREADS)
    warp = min(across, 16 if cut.depth <= 4 else 8)
    shape = Flat(lanes, tuning.unroll or 2, tuning.block or _THREADS)
    return Plan(space, _tiles(space, cut, shape, across, warp, tuning))


def _tile_width(vectors: int, widths: Sequence[int], halo: int) -> int:
    """The first width that leaves about as few threads idle, at the ends of rows, as any."""
    threads = [ceil_div(vectors, width - halo) * width for width in widths]
    most = thresholds.TILE_THREADS * min(threads)
    return next(width for width, count in zip(widths, threads, strict=True) if count <= most)


def _tiles(space: Space, cut: walks.Cut, shape: Flat, across: int, warp: int, tuning: Tuning) -> Tiles:
    threads, warp = shape.threads, tuning.warp or warp
    warp = warp if tuning.warp else max(warp, 32 * across // threads)
    if not warp <= across <= threads // 32 * warp:
        raise tuning.refuse(
            f"warps {warp} vectors across do not fill a tile of {across} in a block of {threads}"
        )
    return Tiles(shape.lanes, shape.steps, threads, cut.columns, cut.rows(space), across, warp)


def _index_bits(chosen: Plan, layouts: Sequence[Layout], tuning: Tuning) -> int:
    walk = chosen.walk
    # The last threads compute positions past the end before they find that they are idle.
    positions = max(chosen.blocks * walk.threads * walk.steps_a_thread * walk.lanes, chosen.space.size)
    fits = positions < 2**31 and all(max(-low, high) < 2**31 for low, high in (x.reach() for x in layouts))
    if tuning.index_bits == 32 and not fits:
        raise tuning.refuse("these arrays reach past 2^31 elements")
    return tuning.index_bits or (32 if fits else 64)
