"""The reduction planner: a space and a Tuning in, a plan out. Pure, and led by ranges of length."""

from dataclasses import replace
from math import gcd
from typing import NamedTuple

from labkit.backends.base import Capacity
from labkit.engine.reduction import thresholds
from labkit.engine.reduction.plan import WARP, RowPlan
from labkit.engine.reduction.space import RowSpace
from labkit.engine.tuning import Tuning
from labkit.layout import VECTOR_BYTES, Shape, ceil_div

_THREADS, _MOST_THREADS, _MOST_STEPS = 256, 1024, 16
_MOST_BLOCKS = 2**31 - 1
_SECTOR_BYTES = 32


class Division(NamedTuple):
    """A first launch reduces only these axes, each row in so many parts. A second merges what it leaves."""

    axes: Shape
    splits: int


def _power_up(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def _power_down(n: int) -> int:
    return 1 << max(n, 1).bit_length() - 1


def _whole_team(threads: int) -> int:
    """Shuffles take a power of two within a warp, and whole warps beyond."""
    return _power_up(threads) if threads <= WARP else min(ceil_div(threads, WARP) * WARP, _MOST_THREADS)


class RowPlanner:
    def __init__(self, space: RowSpace, total_bytes: int, capacity: Capacity, tuning: Tuning) -> None:
        self._space, self._total_bytes, self._capacity, self._tuning = space, total_bytes, capacity, tuning
        self._busy = capacity.multiprocessors * thresholds.BUSY_THREADS
        self._rereads = any(x.use == "reread" for x in space.operands)

    def division(self) -> Division | None:
        """None if one launch serves."""
        space, tuning = self._space, self._tuning
        whole = self._chosen()
        if tuning.splits == 1 or not space.length:
            return None
        if tuning.splits:
            return Division(space.axes, tuning.splits)
        if whole.hold != "none" or whole.walk == "short" or tuning.hold:
            return None
        axes = self._first_axes(whole)
        first = RowPlanner(replace(space, axes=axes), self._total_bytes, self._capacity, tuning)
        splits = first._splits()
        return Division(axes, splits) if splits > 1 or axes != space.axes else None

    def plan(self, splits: int = 1) -> RowPlan:
        chosen, tuning = self._chosen(splits), self._tuning
        chosen = replace(chosen, index_bits=self._index_bits(chosen))
        faults = {
            f"a row is {chosen.vectors_a_thread} vectors a thread, too many for registers": (
                chosen.hold == "registers" and not chosen.vectors_a_thread <= chosen.steps <= 2 * _MOST_STEPS
            ),
            "only a row that several passes read is held": chosen.hold != "none" and not self._rereads,
            "a short row is in shared memory already": chosen.hold == "shared" and chosen.walk == "short",
            "only short rows are taken in turns": tuning.turns and chosen.walk != "short",
            "a short row is not shared among blocks": chosen.walk == "short" and chosen.parts > 1,
            f"this device's clusters have at most {self._capacity.cluster} blocks": (
                chosen.cluster > self._capacity.cluster
            ),
            f"a block of {chosen.slots} teams of {chosen.team} is not possible": not self._can_merge(chosen),
            f"it needs {chosen.shared_bytes} bytes of shared memory": not self._fits(chosen),
            f"it needs {chosen.blocks} blocks, more than a grid holds": chosen.blocks > _MOST_BLOCKS,
        }
        for reason, holds in faults.items():
            if holds:
                raise tuning.refuse(reason)
        return chosen

    def _can_merge(self, plan: RowPlan) -> bool:
        if plan.threads > _MOST_THREADS or self._tuning.block not in (None, plan.threads):
            return False
        if plan.walk == "columns":
            return True
        is_block = plan.walk == "rows" and plan.slots == 1
        return plan.team == _whole_team(plan.team) and (plan.team <= WARP or is_block)

    def _fits(self, plan: RowPlan) -> bool:
        return plan.shared_bytes <= self._capacity.shared_bytes

    def _first_axes(self, whole: RowPlan) -> Shape:
        """Vectors cannot follow a row of several dimensions if the innermost is odd or short."""
        space = self._space
        extent, inner = space.reduced[0][0], space.innermost_axes
        is_small = space.rows * space.length < self._busy
        if whole.walk != "rows" or len(space.reduced) == 1 or self._rereads or is_small:
            return space.axes
        is_aligned = all(whole.access(i) == "vector" for i in space.large)
        if is_aligned and whole.lanes * space.widest == VECTOR_BYTES and extent >= 8 * whole.lanes:
            return space.axes
        if extent >= thresholds.PEELED_LENGTH:
            return inner
        is_worth_it = space.length // extent >= thresholds.PEELED_LENGTH // 4
        return tuple(axis for axis in space.axes if axis not in inner) if is_worth_it else space.axes

    def _splits(self) -> int:
        """Enough parts to fill the device, if a cluster's threads would each have long to go."""
        whole = self._chosen()
        is_long = whole.vectors_a_thread > thresholds.SPLIT_BATCHES * whole.steps
        # A second launch reads the rows again, where a row that is merely long would mostly stay in L2.
        enough = self._busy // 4 if self._rereads else self._busy
        if not is_long or whole.blocks * whole.threads >= enough:
            return 1
        part = self._chosen(splits=2)
        wanted = ceil_div(2 * self._busy, part.blocks // 2 * part.threads)
        return max(1, min(wanted, part.vectors_a_thread // part.steps))

    def _chosen(self, splits: int = 1) -> RowPlan:
        walk = self._tuning.walk or self._walk(splits)
        plan = RowPlan(self._space, walk, self._lanes(walk), self._total_bytes, splits=splits)
        if walk == "short":
            return self._short(plan)
        if walk == "columns":
            ways = {"registers": self._columns_in_registers, "shared": self._columns_in_shared}
            streamed = self._columns_streamed
        else:
            ways = {"registers": self._rows_in_registers, "shared": self._rows_in_shared}
            streamed = self._rows_streamed
        if self._tuning.hold:
            return ways.get(self._tuning.hold, streamed)(replace(plan, hold=self._tuning.hold))
        for hold, way in ways.items() if self._rereads and self._space.length else ():
            if self._can_hold(held := way(replace(plan, hold=hold))):
                return held
        return streamed(plan)

    def _can_hold(self, plan: RowPlan) -> bool:
        if plan.hold == "shared":
            return bool(plan.held) and self._fits(plan)
        is_small_team = plan.team <= thresholds.REGISTER_TEAM or plan.steps <= 2 or self._tuning.team
        most_steps = self._tuning.unroll or self._register_steps(plan)
        return bool(is_small_team) and plan.vectors_a_thread <= most_steps and self._fits(plan)

    def _walk(self, splits: int) -> str:
        space, tuning = self._space, self._tuning
        is_shared_out = splits > 1 or tuning.cluster not in (None, 1) or (tuning.team or 1) > WARP
        if not is_shared_out and tuning.hold != "shared" and self._is_short():
            return "short"
        return "rows" if space.runs_along_rows else "columns"

    def _is_short(self) -> bool:
        space = self._space
        slab = space.slab(space.large[0]) if space.large and space.length else None
        if not slab or slab * space.widest > thresholds.SLAB_BYTES:
            return False
        if not space.runs_along_rows:
            return space.kept[0][0] * space.widest < thresholds.NARROW_COLUMNS_BYTES
        is_aligned = self._aligned_lanes(across=False) * space.widest == VECTOR_BYTES
        return space.reduced[0][0] * space.widest < thresholds.SHORT_ROW_BYTES // (4 if is_aligned else 1)

    def _aligned_lanes(self, across: bool) -> int:
        """The most with which no vector spans two dimensions, and the first large operand is aligned."""
        space = self._space
        lanes = gcd(VECTOR_BYTES // space.widest, (space.kept if across else space.reduced)[0][0])
        while lanes > 1 and space.large and space.access(space.large[0], lanes, across) != "vector":
            lanes //= 2
        return lanes

    def _lanes(self, walk: str) -> int:
        space, across = self._space, walk == "columns"
        inner = (space.kept if across else space.reduced)[0]
        # The most lanes that fit: only a row of one dimension may have edges.
        fitting = gcd(inner[0], 16) if across or len(space.reduced) > 1 else min(_power_down(inner[0]), 16)
        fitting = min(fitting, VECTOR_BYTES // space.widest)
        if across and (self._tuning.vector or self._spreads(fitting)):
            spread = self._tuning.vector or min(VECTOR_BYTES // space.widest, 4)
            if inner[0] % spread and spread * space.widest <= VECTOR_BYTES:
                return spread
        if asked := self._tuning.vector:
            if asked > fitting:
                raise self._tuning.refuse(f"these rows take vectors of at most {fitting}")
            return asked
        aligned = self._aligned_lanes(across)
        if walk == "short":
            return aligned if aligned >= 4 else min(fitting, 4)
        if across:  # each lane has totals of its own
            fitting = min(fitting, 4 if self._rereads else 8)
        if space.large and inner[1 + space.large[0]] != 1:  # a load a lane, which long vectors spread over L1
            return min(fitting, max(1, 8 // space.widest))
        is_written = any(space.operands[i].use == "written" for i in space.large)
        return min(fitting, aligned) if is_written and (across or len(space.reduced) > 1) else fitting

    def _spreads(self, fitting: int) -> bool:
        """Whether many rows lie side by side, and yet only short vectors of them fit."""
        return fitting * self._space.widest < thresholds.SPREAD_BYTES and self._space.kept[0][0] >= 4 * WARP

    def _streamed_steps(self, plan: RowPlan) -> int:
        loaded = sum(x.itemsize for x in self._space.operands if x.is_streamed and x.use != "written")
        steps = _power_down(thresholds.BYTES_IN_FLIGHT // (plan.lanes * max(loaded, 1)))
        return self._tuning.unroll or max(2, min(steps, _MOST_STEPS))

    def _register_steps(self, plan: RowPlan) -> int:
        elements = thresholds.REGISTER_ELEMENTS * 4 // max(4, self._space.widest)
        return max(1, min(elements // plan.lanes, _MOST_STEPS))

    def _with_team(self, plan: RowPlan, team: int, threads: int = _THREADS // 2) -> RowPlan:
        """Along rows, a block is several small teams or one large one."""
        team = self._tuning.team or (self._tuning.block if team > WARP else None) or team
        slots = max(1, (self._tuning.block or threads) // team) if team <= WARP else 1
        return replace(plan, team=team, slots=slots)

    def _just_enough_steps(self, plan: RowPlan) -> RowPlan:
        return replace(plan, steps=self._tuning.unroll or max(1, plan.vectors_a_thread))

    def _cluster_to_fill(self, plan: RowPlan) -> int:
        """Blocks for each row, where there are fewer rows than multiprocessors."""
        if plan.splits > 1 or plan.vectors_a_thread <= plan.steps:
            return 1
        spare = _power_down(2 * self._capacity.multiprocessors // plan.blocks)
        return min(spare, self._capacity.cluster, _power_up(plan.vectors_a_thread))

    # Along rows.

    def _short(self, plan: RowPlan) -> RowPlan:
        space, tuning = self._space, self._tuning
        if not (plan.staged and space.length):
            raise tuning.refuse("the short walk needs rows that lie one after another")
        slab_bytes = sum(slab * space.operands[i].itemsize for i, slab in plan.staged.items())
        hold = tuning.hold or ("registers" if self._rereads else "none")
        steps = tuning.unroll or (self._register_steps(plan) if hold == "registers" else _MOST_STEPS)
        team = _power_up(ceil_div(plan.vectors, steps))
        if team > WARP and not tuning.hold:
            hold = "none"
        plan = self._with_team(replace(plan, hold=hold), min(team, WARP))
        plan = (
            self._just_enough_steps(plan) if hold == "registers" else replace(plan, steps=tuning.unroll or 2)
        )
        # Few rows are spread over the device.
        rows = thresholds.TILE_BYTES // slab_bytes * plan.rows_a_slab
        rows = min(rows, space.rows // self._capacity.multiprocessors)
        turns = tuning.turns or max(1, round(rows / plan.slots))
        return replace(plan, tile_rows=max(1, turns * plan.slots // plan.rows_a_slab) * plan.rows_a_slab)

    def _rows_in_registers(self, plan: RowPlan) -> RowPlan:
        plan = replace(plan, cluster=self._tuning.cluster or 1)
        steps = min(
            self._register_steps(plan), max(4, thresholds.BYTES_IN_FLIGHT // (plan.lanes * plan.space.widest))
        )
        # With few rows the time is one thread's, so each gets less.
        steps = self._tuning.unroll or max(1, min(steps, 4 * plan.vectors * plan.space.rows // self._busy))
        team = _whole_team(max(ceil_div(plan.vectors_a_thread, steps), min(plan.vectors // 2, 4)))
        return self._just_enough_steps(self._with_team(plan, team))

    def _rows_in_shared(self, plan: RowPlan) -> RowPlan:
        capacity, space = self._capacity, self._space
        row_bytes = space.length * sum(space.operands[i].itemsize for i in plan.held)
        cluster = _power_up(ceil_div(row_bytes, thresholds.CLUSTER_BLOCK_BYTES))
        cluster = cluster if row_bytes > thresholds.LONE_BLOCK_BYTES else 1
        spare = _power_down(2 * capacity.multiprocessors // space.rows)
        cluster = self._tuning.cluster or min(max(cluster, spare), capacity.cluster)
        plan = replace(plan, cluster=cluster, steps=self._tuning.unroll or 2)
        team = _power_down(row_bytes // cluster // thresholds.SHARED_BYTES_A_THREAD)
        team = max(team, _power_down(self._busy // 2 // (space.rows * cluster)), _THREADS // 2)
        return self._with_team(plan, min(team, _MOST_THREADS))

    def _rows_streamed(self, plan: RowPlan) -> RowPlan:
        plan = replace(plan, steps=self._streamed_steps(plan))
        batches = ceil_div(plan.vectors, plan.steps)
        team = max(
            min(_power_up(batches), WARP), min(_power_down(batches // thresholds.LONG_ROW_BATCHES), _THREADS)
        )
        if plan.splits == 1:  # few rows take more threads each
            filling = _power_down(self._busy // plan.space.rows)
            team = max(team, min(filling, _power_up(plan.vectors), _MOST_THREADS))
        if self._rereads and plan.splits == 1 and batches > _MOST_THREADS:
            # Few rows at a time, so that the next pass finds them in L2.
            plan = replace(plan, cluster=self._tuning.cluster or self._capacity.cluster)
            return self._with_team(plan, _MOST_THREADS)
        plan = self._with_team(plan, team, _THREADS)
        plan = replace(plan, cluster=self._tuning.cluster or self._cluster_to_fill(plan))
        return replace(plan, steps=self._tuning.unroll or min(plan.steps, _power_up(plan.vectors_a_thread)))

    # Across rows.

    def _with_slots(self, plan: RowPlan, side_bytes: int, team: int, threads: int) -> RowPlan:
        """A block is at least `side_bytes` wide, or as wide as the rows that lie side by side."""
        space, threads = self._space, self._tuning.block or threads
        side_by_side = ceil_div(space.kept[0][0], plan.lanes)
        wanted = max(1, min(side_bytes // (plan.lanes * space.widest), threads))
        if plan.is_spread:  # it is a warp's single load that must cover neighbours
            wanted = min(side_bytes // space.widest, WARP)
        # Tiles of equal width.
        least = (
            ceil_div(side_by_side, max(1, side_by_side // wanted)) if side_by_side < 2 * wanted else wanted
        )
        least = min(wanted if self._tuning.block else least, threads)
        team = self._tuning.team or max(1, min(team, threads // least))
        if self._tuning.block:
            team = self._tuning.team or _power_down(team)
            return replace(plan, team=team, slots=max(1, threads // team))
        return replace(plan, team=team, slots=least * max(1, min(threads, _THREADS) // (team * least)))

    def _columns_in_registers(self, plan: RowPlan) -> RowPlan:
        plan = replace(plan, cluster=self._tuning.cluster or 1)
        team = ceil_div(plan.vectors_a_thread, self._tuning.unroll or self._register_steps(plan))
        return self._just_enough_steps(
            self._with_slots(plan, thresholds.NARROW_COLUMNS_BYTES, team, 2 * _THREADS)
        )

    def _columns_in_shared(self, plan: RowPlan) -> RowPlan:
        """The widest block whose rows fit, in the smallest cluster."""
        capacity, steps = self._capacity, self._tuning.unroll or 4
        clusters = (
            [self._tuning.cluster]
            if self._tuning.cluster
            else [n for n in (1, 2, 4, 8) if n <= capacity.cluster]
        )
        for side_bytes in (thresholds.NARROW_COLUMNS_BYTES, 2 * _SECTOR_BYTES, _SECTOR_BYTES):
            for cluster in clusters:
                team = ceil_div(plan.vectors, cluster * steps)
                chosen = self._with_slots(
                    replace(plan, cluster=cluster, steps=steps), side_bytes, team, _THREADS
                )
                if chosen.shared_bytes <= min(thresholds.LONE_BLOCK_BYTES, capacity.shared_bytes):
                    return chosen
        return chosen

    def _columns_streamed(self, plan: RowPlan) -> RowPlan:
        plan = replace(plan, steps=self._streamed_steps(plan))
        groups = ceil_div(plan.space.rows, plan.lanes)
        filling = _power_up(ceil_div(4 * self._busy, groups))
        is_narrow = plan.space.kept[0][0] * plan.space.widest < thresholds.NARROW_COLUMNS_BYTES
        team = min(_THREADS if is_narrow else filling, ceil_div(plan.vectors, plan.steps * plan.splits))
        is_large = plan.splits > 1 or groups * 8 >= self._busy
        side_bytes = thresholds.WIDE_COLUMNS_BYTES if is_large else thresholds.NARROW_COLUMNS_BYTES
        plan = self._with_slots(plan, min(side_bytes, WARP * plan.lanes * plan.space.widest), team, _THREADS)
        plan = replace(plan, cluster=self._tuning.cluster or self._cluster_to_fill(plan))
        return replace(plan, steps=self._tuning.unroll or min(plan.steps, _power_up(plan.vectors_a_thread)))

    def _index_bits(self, plan: RowPlan) -> int:
        space = self._space
        # The last threads compute positions past the end before they find that they are idle.
        past_the_end = space.length + (plan.steps + plan.edges + 1) * plan.team * plan.parts * plan.lanes
        reaches = (
            abs(end) + x.split_stride * plan.splits for x in space.operands for end in x.layout.reach()
        )
        fits = max(past_the_end, space.rows + plan.rows_a_block, *reaches) < 2**31
        if self._tuning.index_bits == 32 and not fits:
            raise self._tuning.refuse("these arrays reach past 2^31 elements")
        return self._tuning.index_bits or (32 if fits else 64)
