"""Teams for the "columns" walk, whose vectors lie across neighbouring rows. Pure."""

from dataclasses import replace

from labkit.engine.reduction import thresholds
from labkit.engine.reduction.mapping import THREADS, ThreadMapping
from labkit.engine.reduction.plan import WARP, RowPlan
from labkit.layout import ceil_div, power_down, power_up

_SECTOR_BYTES = 32


class AcrossRows(ThreadMapping):
    def in_registers(self, plan: RowPlan) -> RowPlan:
        plan = replace(plan, cluster=self.tuning.cluster or 1)
        team = ceil_div(plan.vectors_a_thread, self.register_steps(plan))
        return self.all_at_once(self._with_slots(plan, thresholds.NARROW_COLUMNS_BYTES, team, 2 * THREADS))

    def in_shared(self, plan: RowPlan) -> RowPlan:
        """A cluster merges a total for each of a block's rows, so a narrow block beats a large cluster."""
        plan = replace(plan, steps=self.tuning.unroll or 4)
        for sectors, cluster in ((4, 1), (2, 1), (4, 2), (2, 2), (2, 4), (1, 2), (1, 4), (1, 8)):
            chosen = replace(plan, cluster=self.tuning.cluster or min(cluster, self.capacity.cluster))
            team = ceil_div(chosen.vectors_a_thread, chosen.steps)
            chosen = self._with_slots(chosen, sectors * _SECTOR_BYTES, team, THREADS)
            if chosen.shared_bytes <= self.held_bytes:
                break
        return chosen

    def streamed(self, plan: RowPlan) -> RowPlan:
        space, plan = plan.space, replace(plan, steps=self.streamed_steps(plan))
        groups = ceil_div(space.rows, plan.lanes)
        is_narrow = space.side * space.widest < thresholds.NARROW_COLUMNS_BYTES
        filling = THREADS if is_narrow else power_up(ceil_div(4 * self.busy_threads, groups))
        if is_narrow and len(space.reduced) > 1:  # a block then reads a few whole runs of memory
            filling = max(4 * space.reduced[0][0], THREADS // groups)
        team = min(filling, ceil_div(plan.vectors, plan.steps * plan.splits))
        is_large = plan.splits > 1 or groups * 8 >= self.busy_threads
        side_bytes = thresholds.WIDE_COLUMNS_BYTES if is_large else thresholds.NARROW_COLUMNS_BYTES
        side_bytes = min(side_bytes, WARP * plan.lanes * space.widest)
        return self.no_idle_steps(self.filling_cluster(self._with_slots(plan, side_bytes, team, THREADS)))

    def _with_slots(self, plan: RowPlan, side_bytes: int, team: int, threads: int) -> RowPlan:
        """A block is at least `side_bytes` wide, or as wide as the rows that lie side by side."""
        space, tuning = plan.space, self.tuning
        threads = tuning.block or threads
        side_by_side = ceil_div(space.side, plan.lanes)
        least = max(1, side_bytes // (plan.lanes * space.widest))
        if plan.is_spread:  # it is one load of a warp that must cover neighbours
            least = min(side_bytes // space.widest, WARP)
        least = min(side_by_side if side_by_side < 2 * least and not tuning.block else least, threads)
        team = tuning.team or max(1, min(team, threads // least))
        if tuning.block:
            team = tuning.team or power_down(team)
            return replace(plan, team=team, slots=max(1, threads // team))
        return replace(plan, team=team, slots=least * max(1, min(threads, THREADS) // (team * least)))
