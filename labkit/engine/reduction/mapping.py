"""What the walks share in assigning rows to threads. Pure."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

from labkit.backends.base import Capacity
from labkit.engine.reduction import thresholds
from labkit.engine.reduction.plan import RowPlan
from labkit.engine.tuning import Tuning
from labkit.layout import power_down, power_up

THREADS, MOST_THREADS, MOST_STEPS = 256, 1024, 16


@dataclass(frozen=True)
class OnDevice:
    """What every choice of a plan is made under."""

    capacity: Capacity
    tuning: Tuning

    @property
    def busy_threads(self) -> int:
        return self.capacity.multiprocessors * thresholds.BUSY_THREADS

    @property
    def held_bytes(self) -> int:
        return self.capacity.shared_bytes // 2 - thresholds.UNHELD_BYTES


class ThreadMapping(OnDevice, ABC):
    """Has a method for each `hold`, which takes a plan with its walk, lanes and splits and sets the rest."""

    @abstractmethod
    def in_registers(self, plan: RowPlan) -> RowPlan: ...

    @abstractmethod
    def in_shared(self, plan: RowPlan) -> RowPlan: ...

    @abstractmethod
    def streamed(self, plan: RowPlan) -> RowPlan: ...

    def register_steps(self, plan: RowPlan) -> int:
        """The most vectors that a thread holds."""
        elements = thresholds.REGISTER_ELEMENTS * 4 // max(4, plan.space.widest)
        return self.tuning.unroll or max(1, min(elements // plan.lanes, MOST_STEPS))

    def streamed_steps(self, plan: RowPlan) -> int:
        loaded = sum(x.itemsize for x in plan.space.operands if x.is_streamed and x.use != "written")
        steps = power_down(thresholds.BYTES_IN_FLIGHT // (plan.lanes * max(loaded, 1)))
        if plan.is_spread:  # each lane's load takes a register
            steps = min(steps, 4 if plan.space.has_wide_results else 8)
        return self.tuning.unroll or max(2, min(steps, MOST_STEPS))

    def all_at_once(self, plan: RowPlan) -> RowPlan:
        return replace(plan, steps=self.tuning.unroll or max(1, plan.vectors_a_thread))

    def no_idle_steps(self, plan: RowPlan) -> RowPlan:
        return replace(plan, steps=self.tuning.unroll or min(plan.steps, power_up(plan.vectors_a_thread)))

    def filling_cluster(self, plan: RowPlan) -> RowPlan:
        """With several blocks a row, if multiprocessors would otherwise be idle."""
        has_work = plan.splits == 1 and plan.vectors_a_thread > plan.steps
        spare = power_down(2 * self.capacity.multiprocessors // plan.blocks) if has_work else 1
        cluster = min(spare, self.capacity.cluster, power_up(plan.vectors_a_thread))
        return replace(plan, cluster=self.tuning.cluster or cluster)
