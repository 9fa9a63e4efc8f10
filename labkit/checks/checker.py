"""Many cases in turn: which are left out, which trial each gets, and what a fault does to the rest."""

import os
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from math import prod

from labkit.backends.base import Backend
from labkit.cases.case import Case
from labkit.cases.layouts import place
from labkit.checks.guarded import GUARD_BYTES
from labkit.checks.impl import Impl
from labkit.checks.large import LargeTrial
from labkit.checks.oracle import Oracle
from labkit.checks.outcome import Outcome, failed
from labkit.checks.trial import Trial
from labkit.dtypes import DType
from labkit.errors import LaunchError
from labkit.graph.contract import REFUSALS
from labkit.graph.op import Op
from labkit.graph.signature import PROMOTED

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
        oracles = list(filter(None, map(self._oracle, cases)))
        small = [oracle for oracle in oracles if not is_large(oracle)]
        if self.impl.is_thread_safe:  # compiling is most of a first check
            workers = min(8, os.cpu_count() or 1)
            with ThreadPoolExecutor(workers, initializer=self.backend.thread_initializer()) as pool:
                outcomes = list(pool.map(self._labelled, small))
        else:
            outcomes = [self._labelled(oracle) for oracle in small]
        outcomes += [self._labelled(oracle) for oracle in oracles if is_large(oracle)]
        ran = [outcome for outcome in outcomes if outcome]
        proven = {each.group for each in ran if each.passed and all(x.nbytes for x in each.case.arrays)}
        for each in ran:
            if each.passed and each.group not in proven and not self.strict:
                each.left_out = "they are empty, and no other case of their dtype passed"
        return ran

    def _oracle(self, case: Case) -> Oracle | None:
        try:
            return Oracle(self.op, case)
        except REFUSALS:
            if self.strict:
                raise
            return None

    def _labelled(self, oracle: Oracle) -> Outcome | None:
        outcome = self._run(oracle)
        return outcome and labelled(outcome, oracle)

    def _run(self, oracle: Oracle) -> Outcome | None:
        """None if the case is dropped."""
        case, call = oracle.case, oracle.call
        if self._context_lost:
            return Outcome(case, left_out="a fault had cost the CUDA context")
        if reason := self.impl.reason_to_leave_out(oracle.contract, case, call, self.asked):
            return Outcome(case, left_out=reason)
        if not (self.strict or is_large(oracle)) and call.elements > _MOST_ON_HOST:  # as of an outer product
            return Outcome(case, left_out="their results are too large")
        kernel = (*(x.dtype for x in call.outputs), *(x.dtype for x in case.arrays))
        if kernel in self._uncompiled:
            return Outcome(case, left_out="the kernel did not compile for their dtypes")
        try:
            outcome = self._try(oracle)
        except MemoryError:
            return Outcome(case, left_out="they do not fit in memory")
        except LaunchError as error:
            self._context_lost = True
            return failed(case, str(error))
        if outcome and outcome.failure and "CompileError" in outcome.failure.traits:
            self._uncompiled.add(kernel)
        return outcome

    def _try(self, oracle: Oracle) -> Outcome | None:
        case = oracle.case
        if large := is_large(oracle) or oracle.call.elements > _MOST_ON_HOST:
            self.backend.release()
        trial = (LargeTrial if large else Trial)(oracle, self.backend, self.guard)
        try:
            trial.load()
        except (ValueError, OverflowError):
            # A scalar that does not fit, or a reduction over nothing. Any other error is the reference's bug.
            has_scalar = len(case.arrays) < len(case.operands) or oracle.contract.reference is None
            if self.strict or not (has_scalar or any(0 in x.shape for x in case.arrays)):
                raise
            return None
        return trial.run(self.impl)


def is_large(oracle: Oracle) -> bool:
    """Whether the case is examined where it lives, and not by NumPy alone."""
    lengths = [max(place(x.shape, x.layout).length, prod(x.shape)) for x in oracle.case.arrays]
    return max([*lengths, oracle.call.elements if oracle.contract.pointwise else 0]) > _MOST_ON_HOST


def labelled(outcome: Outcome, oracle: Oracle) -> Outcome:
    """With its budget, and the row that it counts in: the dtype of its numbers, masks and indices aside."""
    pairs = list(zip(oracle.case.arrays, oracle.call.arrays, strict=True))
    numbers = [x for x, operand in pairs if operand.role in PROMOTED] or oracle.case.arrays
    names = {x.dtype.name for x in numbers}
    names = names - {"bool"} or names or {"scalars"}
    group = "mixed" if len(names) > 1 or oracle.case.name == "mixed dtypes" else names.pop()
    return replace(outcome, group=group, budget=max(output.ulp for output in oracle.call.outputs))
