"""Teams for the "interleaved" walk, in which neighbouring threads take vectors of different rows. Pure."""

from dataclasses import replace

from labkit.engine.reduction import thresholds
from labkit.engine.reduction.mapping import MOST_THREADS, THREADS, ThreadMapping
from labkit.engine.reduction.plan import WARP, RowPlan
from labkit.layout import ceil_div, power_down, power_up


class InterleavedRows(ThreadMapping):
    """Blocks are wide, as short and unaligned runs of loads and stores crowd L2."""

    def in_registers(self, plan: RowPlan) -> RowPlan:
        steps = self.register_steps(plan)
        needed = power_up(ceil_div(plan.vectors, thresholds.INTERLEAVED_TEAM * steps))
        plan = replace(plan, cluster=self.tuning.cluster or min(needed, self.capacity.cluster))
        if plan.space.widest == 2 and not (self.tuning.unroll or self.tuning.vector):
            steps = next((n for most, n in thresholds.INTERLEAVED_STEPS if plan.space.length <= most), steps)
        team = min(ceil_div(plan.vectors_a_thread, steps), WARP)
        threads = 2 * THREADS if plan.space.widest < 4 else MOST_THREADS
        return self.all_at_once(self._with_team(plan, team, threads))

    def in_shared(self, plan: RowPlan) -> RowPlan:
        row_bytes = plan.space.length * sum(plan.space.operands[i].itemsize for i in plan.held)
        needed = power_up(ceil_div(thresholds.SHARED_TILE_ROWS * row_bytes, thresholds.SHARED_TILE_BYTES))
        cluster = self.tuning.cluster or min(needed, self.capacity.cluster)
        plan = replace(plan, cluster=cluster, steps=self.tuning.unroll or 2)
        plan = self._with_team(plan, 2 * THREADS // thresholds.SHARED_TILE_ROWS, 2 * THREADS)
        while plan.shared_bytes > self.capacity.shared_bytes and plan.slots > 1 and not self.tuning.block:
            plan = replace(plan, slots=plan.slots // 2)
        return plan

    def streamed(self, plan: RowPlan) -> RowPlan:
        plan = replace(plan, steps=self.streamed_steps(plan))
        team = min(ceil_div(plan.vectors_a_thread, plan.steps), THREADS // WARP)
        return self.no_idle_steps(self.filling_cluster(self._with_team(plan, team, THREADS)))

    def _with_team(self, plan: RowPlan, team: int, threads: int) -> RowPlan:
        if block := self.tuning.block:
            team = self.tuning.team or min(power_up(team), block)
            return replace(plan, team=team, slots=max(1, block // team))
        team = self.tuning.team or max(1, team)
        slots = max(WARP, power_down(min(threads // team, THREADS)))
        return replace(plan, team=team, slots=min(slots, MOST_THREADS // team))
