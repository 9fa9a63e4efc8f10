"""Teams for the walks whose vectors lie along a row: "rows" and "short". Pure."""

from dataclasses import replace

from labkit.engine.reduction import thresholds
from labkit.engine.reduction.mapping import MOST_STEPS, MOST_THREADS, THREADS, ThreadMapping
from labkit.engine.reduction.plan import WARP, RowPlan
from labkit.layout import ceil_div, power_down, power_up

_RESERVED_BYTES = 1024  # of shared memory, that CUDA takes for each block


def whole_team(threads: int) -> int:
    """Shuffles take a power of two within a warp, and whole warps beyond."""
    return power_up(threads) if threads <= WARP else min(ceil_div(threads, WARP) * WARP, MOST_THREADS)


def _held_bytes(plan: RowPlan) -> int:
    """Of a row in shared memory."""
    space = plan.space
    return space.length * (sum(space.operands[i].itemsize for i in plan.held) + space.summed_bytes)


class AlongRows(ThreadMapping):
    def in_registers(self, plan: RowPlan) -> RowPlan:
        space, plan = plan.space, replace(plan, cluster=self.tuning.cluster or 1)
        # With few rows the time is one thread's, so each gets less.
        filling = max(1, 4 * plan.vectors * space.rows // self.busy_threads)
        steps = self.tuning.unroll or min(self.register_steps(plan), self._held_vectors(plan), filling)
        team, fewer = (
            whole_team(max(ceil_div(plan.vectors_a_thread, n), min(plan.vectors // 2, 4)))
            for n in (steps, steps * 5 // 4)
        )
        # A row that just misses a smaller team would leave many threads idle.
        is_near_miss = 3 * fewer <= 2 * team and not self.tuning.unroll
        return self.all_at_once(self._with_team(plan, fewer if is_near_miss else team))

    def _held_vectors(self, plan: RowPlan) -> int:
        """Enough for each thread to keep memory busy."""
        if sum(x.is_per_element for x in plan.space.operands) >= thresholds.MANY_OPERANDS:
            return 1 if plan.vectors <= WARP else 2
        if plan.shifted_operands and 4 * WARP < plan.vectors <= 3 * thresholds.REGISTER_TEAM:
            return 3  # such a load takes more registers
        return max(4, thresholds.BYTES_IN_FLIGHT // (plan.lanes * plan.space.widest))

    def in_shared(self, plan: RowPlan) -> RowPlan:
        space, most = plan.space, self.capacity.cluster
        # More blocks fit if half of the inputs are read again from L2, unless results push them out of it.
        is_large = _held_bytes(plan) > self.held_bytes * (2 if space.writes_rows else 1)
        if is_large and most > 1 and len(plan.held) > 1 and not space.summed_bytes:
            plan = replace(plan, most_held=ceil_div(len(plan.held), 2))
        row_bytes = _held_bytes(plan)
        needed = ceil_div(row_bytes, self.held_bytes)
        spare = power_down(2 * self.capacity.multiprocessors // space.rows)
        # A large cluster waits for its slowest block, so it takes small ones, of which several are resident.
        cluster = self.tuning.cluster or min(max(needed if needed <= 2 else most, spare), most)
        small_bytes = self.held_bytes * (3 if space.widest < 4 else 2) // 4
        is_small = cluster > 2 and row_bytes // cluster <= small_bytes
        filling = power_down(self.busy_threads // 2 // (space.rows * cluster))
        team = min(
            THREADS if is_small else 2 * THREADS,
            power_up(plan.vectors // cluster // thresholds.SHARED_VECTORS),
        )
        team = min(max(team, filling, THREADS // 2), MOST_THREADS)
        if row_bytes // cluster > self.held_bytes and not space.summed_bytes:
            team = MOST_THREADS  # no other block fits beside it, to hide its latency
        plan = replace(plan, cluster=cluster)
        steps = self.tuning.unroll or self._shared_steps(plan, row_bytes // cluster)
        return self._with_team(replace(plan, steps=steps), team)

    def _shared_steps(self, plan: RowPlan, block_bytes: int) -> int:
        if plan.shifted_operands > 1 and block_bytes <= thresholds.SHIFTED_HELD_BYTES:
            return 1
        if plan.most_held and plan.cluster == 1 and not (plan.shifted_operands or plan.space.writes_rows):
            return thresholds.UNHELD_STEPS
        # A weight is not held, so each step waits for L2.
        inputs = [x for x in plan.space.operands if x.is_per_element and x.use != "written"]
        has_one_weight = sorted(x.is_streamed for x in inputs) == [False, True]
        return thresholds.WEIGHT_STEPS if has_one_weight and plan.space.widest == 4 else 2

    def streamed(self, plan: RowPlan) -> RowPlan:
        plan = replace(plan, steps=self.streamed_steps(plan))
        batches = ceil_div(plan.vectors, plan.steps)
        if plan.space.is_reread and plan.splits == 1 and batches > MOST_THREADS:
            # Few rows at a time, so that the next pass finds them in L2.
            plan = replace(plan, cluster=self.tuning.cluster or self.capacity.cluster)
            return self._with_team(plan, 2 * THREADS)
        team = self._streaming_team(plan, batches)
        if plan.splits == 1:  # few rows take more threads each
            filling = power_down(self.busy_threads // plan.space.rows)
            team = max(team, min(filling, power_up(plan.vectors), MOST_THREADS))
        return self.no_idle_steps(self.filling_cluster(self._with_team(plan, team, THREADS)))

    def _streaming_team(self, plan: RowPlan, batches: int) -> int:
        if batches >= THREADS // 4 * thresholds.LONG_ROW_BATCHES:
            return min(max(power_down(batches // thresholds.LONG_ROW_BATCHES), THREADS // 2), 2 * THREADS)
        # Where instructions run short, a thread must have more to add before it pays for merging.
        if plan.total_bytes > min(4, 2 * plan.space.widest):
            return min(max(power_down(batches // 2), min(batches, 2)), WARP)
        return min(power_up(batches), WARP)

    def _with_team(self, plan: RowPlan, team: int, threads: int = THREADS // 2) -> RowPlan:
        """A block is several small teams, or one large one."""
        team = self.tuning.team or (self.tuning.block if team > WARP else None) or team
        slots = max(1, (self.tuning.block or threads) // team) if team <= WARP else 1
        return replace(plan, team=team, slots=slots)


class SummedRows(AlongRows):
    """With sums across rows. Each block leaves a partial row, so there are only as many as run at once."""

    def in_registers(self, plan: RowPlan) -> RowPlan:
        plan = super().in_registers(plan)
        is_light = plan.steps * plan.lanes * plan.space.summed_bytes <= thresholds.LIGHT_SUMS_BYTES
        return self._persistent(plan, 3 * THREADS if is_light else 2 * THREADS)

    def _held_vectors(self, plan: RowPlan) -> int:
        # Several sums of narrow elements are bound by instructions, of which a small team spends fewer.
        is_heavy = plan.space.summed_bytes > 2 * plan.space.widest
        return min(super()._held_vectors(plan), MOST_STEPS if is_heavy or plan.vectors > 2 * THREADS else 2)

    def in_shared(self, plan: RowPlan) -> RowPlan:
        return self._persistent(super().in_shared(plan), MOST_THREADS)

    def streamed(self, plan: RowPlan) -> RowPlan:
        needed = power_up(ceil_div(plan.space.length * plan.space.summed_bytes, self.held_bytes))
        cluster = self.tuning.cluster or min(needed, self.capacity.cluster)
        plan = replace(plan, steps=self.streamed_steps(plan), cluster=cluster)
        team = min(whole_team(ceil_div(plan.vectors_a_thread, plan.steps)), 2 * THREADS)
        return self._persistent(self.no_idle_steps(self._with_team(plan, team)), MOST_THREADS)

    def _persistent(self, plan: RowPlan, resident_threads: int) -> RowPlan:
        by_memory = (self.capacity.shared_bytes + _RESERVED_BYTES) // (plan.shared_bytes + _RESERVED_BYTES)
        by_registers = resident_threads // plan.most_threads * plan.most_threads // plan.threads
        resident = max(1, min(by_memory, by_registers))
        # Large clusters leave some multiprocessors unfilled.
        blocks = self.capacity.multiprocessors * resident * (8 if plan.cluster <= 2 else 7) // 8
        tiles = max(1, blocks // (plan.cluster * plan.hop)) * plan.hop
        threads = ceil_div(resident * plan.threads, plan.most_threads) * plan.most_threads
        if self.tuning.turns:
            return replace(plan, tile_rows=self.tuning.turns * plan.slots, resident_threads=threads)
        plan = replace(plan, most_tiles=tiles, resident_threads=threads)
        return replace(plan, tile_rows=plan.summed_rows(plan.space.rows))


def _least_team(plan: RowPlan) -> int:
    if not plan.staged or plan.space.runs_along_rows:
        return 1
    return min(plan.space.least_team_without_conflicts(), power_down(plan.vectors))


class ShortRows(AlongRows):
    def in_registers(self, plan: RowPlan) -> RowPlan:
        team = power_up(ceil_div(plan.vectors, self.register_steps(plan)))
        return self._tiled(self.all_at_once(self._with_team(plan, min(max(team, _least_team(plan)), WARP))))

    def in_shared(self, plan: RowPlan) -> RowPlan:
        raise self.tuning.refuse("a short row is in shared memory already")

    def streamed(self, plan: RowPlan) -> RowPlan:
        team = min(power_up(ceil_div(plan.vectors, MOST_STEPS)), WARP)
        if plan.staged and not plan.space.runs_along_rows:
            team = min(max(team, _least_team(plan)), plan.space.team_without_conflicts(plan.lanes))
        return self._tiled(self.no_idle_steps(self._with_team(replace(plan, steps=2), team)))

    def _tiled(self, plan: RowPlan) -> RowPlan:
        space, per_slab = plan.space, plan.rows_a_slab
        slab_bytes = sum(slab * space.operands[i].itemsize for i, slab in plan.staged.items())
        fitting = thresholds.TILE_BYTES * per_slab / slab_bytes
        wanted = min(fitting, space.rows / self.capacity.multiprocessors)  # few rows are spread out
        turns = self.tuning.turns or max(1, round(wanted / plan.slots))
        slabs = turns * plan.slots // per_slab
        if not self.tuning.turns:  # where slabs are large, some teams stay idle
            slabs = min(slabs, min(thresholds.SLAB_BYTES, self.capacity.shared_bytes // 2) // slab_bytes)
        rows = max(1, min(slabs, space.rows // per_slab)) * per_slab
        idle = -rows % plan.slots
        if rows <= plan.slots or 8 * idle <= rows or self.tuning.block:
            return replace(plan, tile_rows=rows)
        # A few more teams spare the tile an iteration that is mostly idle.
        teams = ceil_div(rows, rows // plan.slots)
        return replace(plan, tile_rows=rows, slots=ceil_div(teams * plan.team, WARP) * WARP // plan.team)
