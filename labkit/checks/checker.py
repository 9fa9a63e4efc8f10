"""Many cases in turn: which are left out, which trial each gets, and what a fault does to the rest."""

import os
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from math import prod

from labkit.backends.base import Backend
from labkit.cases.calls import REFUSALS
from labkit.cases.case import Case
from labkit.cases.layouts import place
from labkit.checks.guarded import GUARD_BYTES
from labkit.checks.impl import Impl, reason_to_leave_out
from labkit.checks.large import LargeTrial
from labkit.checks.oracle import Oracle
from labkit.checks.outcome import Outcome, failed
from labkit.checks.trial import Trial
from labkit.dtypes import DType
from labkit.errors import LaunchError
from labkit.graph.op import Op

_MOST_ON_HOST = 1 << 23  # elements in a buffer, or in the result


@dataclass
class Checker:
    op: Op
    impl: Impl
    backend: Backend
    asked: Collection[str]  # arguments that the user has named, which the impl must take
    strict: bool = False  # whether a case that the op itself refuses is an error, or is dropped
    guard: int = GUARD_BYTES
    _context_lost: bool = False
    _uncompiled: set[tuple[DType, ...]] = field(default_factory=set)  # failed compiles are not cached

    def run_all(self, cases: Sequence[Case]) -> list[Outcome]:
        small = [case for case in cases if not is_large(case)]
        # Compiling is most of a first check, and labkit's own ops are safe to call from several threads.
        if isinstance(self.impl, Op):
            workers = min(8, os.cpu_count() or 1)
            with ThreadPoolExecutor(workers, initializer=self.backend.thread_initializer()) as pool:
                outcomes = list(pool.map(self.run, small))
        else:
            outcomes = [self.run(case) for case in small]
        outcomes += [self.run(case) for case in cases if is_large(case)]
        return [outcome for outcome in outcomes if outcome]

    def run(self, case: Case) -> Outcome | None:
        """None if the case is dropped."""
        try:
            oracle = Oracle(self.op, case)
        except REFUSALS:
            if self.strict:
                raise
            return None
        if self._context_lost:
            return Outcome(case, left_out="a fault had cost the CUDA context")
        if reason := reason_to_leave_out(self.op, self.impl, case, self.asked):
            return Outcome(case, left_out=reason)
        if not (self.strict or is_large(case)) and _has_large_result(oracle):  # as an outer product has
            return Outcome(case, left_out="their results are too large")
        signature = (oracle.dtype, *(x.dtype for x in case.arrays))
        if signature in self._uncompiled:
            return Outcome(case, left_out="the kernel did not compile for their dtypes")
        try:
            outcome = self._try(oracle, case)
        except MemoryError:
            return Outcome(case, left_out="they do not fit in memory")
        except LaunchError as error:
            self._context_lost = True
            return failed(case, str(error))
        if outcome and outcome.failure and "CompileError" in outcome.failure.traits:
            self._uncompiled.add(signature)
        return outcome

    def _try(self, oracle: Oracle, case: Case) -> Outcome | None:
        if large := is_large(case) or _has_large_result(oracle):
            self.backend.release()
        trial = (LargeTrial if large else Trial)(oracle, self.backend, self.guard)
        try:
            trial.load()
        except (ValueError, OverflowError):
            # A scalar that does not fit, or a reduction over nothing. Any other error is the reference's bug.
            has_scalar = len(case.arrays) < len(case.operands) or self.op.reference is None
            if self.strict or not (has_scalar or any(0 in x.shape for x in case.arrays)):
                raise
            return None
        return replace(trial.run(self.impl), budget=oracle.budget)


def _has_large_result(oracle: Oracle) -> bool:
    return prod(oracle.shape or ()) > _MOST_ON_HOST


def is_large(case: Case) -> bool:
    """Whether it is examined where it lives, and not by NumPy alone."""
    depth = int(case.params.get("depth", 1))
    lengths = (max(place(x.shape, x.layout).length, prod(x.shape) * depth) for x in case.arrays)
    return max(lengths, default=0) > _MOST_ON_HOST
