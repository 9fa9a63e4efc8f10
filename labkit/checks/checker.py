"""Many cases in turn: which are skipped, which trial each gets, and what a fault does to the rest."""

import os
import re
import warnings
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from math import prod

from labkit.api.op import Op
from labkit.backends.base import Backend
from labkit.cases.case import ArraySpec, Case, Tag
from labkit.cases.layouts import place
from labkit.checks.attempts import attempt_all
from labkit.checks.guarded import GUARD_BYTES
from labkit.checks.outcome import Outcome, beyond_reference, failed
from labkit.checks.trial import Trial
from labkit.dtypes import DType
from labkit.errors import BackendError, LaunchError, TraceError
from labkit.frameworks import release_pools
from labkit.harness.progress import progress_bar
from labkit.impls.fitting import reason_to_skip
from labkit.impls.impl import Impl
from labkit.interrupts import doing
from labkit.reference.memory import at_most
from labkit.reference.oracle import Oracle
from labkit.reference.pieces import in_pieces
from labkit.reference.sampling import find_repetition
from labkit.spec.contract import AUTO, REFUSALS
from labkit.spec.dimensions import names_of
from labkit.spec.precision import Precision
from labkit.spec.signature import PROMOTED, Operand

_MOST_ON_HOST = 1 << 23  # elements in a buffer, or in the result
_MOST_UNREPEATED = 1 << 27  # elements that NumPy is given, where rows cannot repeat
_REFERENCE_BYTES = 3 << 29  # 1.5 GiB. With the case's own buffers, a check stays within 2
_MOST_IN_A_STEP = 1 << 24  # elements. More would take time, and then not fit
_MOST_OF_EXAMPLES = {"host": 1 << 25, "cuda": 1 << 27}  # elements in the reference's inputs, or in a step
_MOST_OF_SMALL_EXAMPLES = 1 << 21
_MOST_SIDE_BY_SIDE = 1 << 21  # elements in a step, of cases that run in several threads
_FEW_CASES = 16


@dataclass
class Checker:
    op: Op
    impl: Impl
    backend: Backend
    asked: Collection[str]  # arguments that the user has named, which the impl must take
    strict: bool = False  # whether a case that the op itself refuses is an error, or is dropped
    guard: int = GUARD_BYTES
    has_dtypes: bool = False  # whether the user has named them
    _context_lost: bool = False
    _timed_out: bool = False
    _errors: list[Exception] = field(default_factory=list)  # the reference's, on ordinary cases
    _uncompiled: set[tuple[DType, ...]] = field(default_factory=set)  # failed compiles are not cached

    def run_all(self, cases: Sequence[Case]) -> list[Outcome]:
        # NumPy warns of an empty row's mean. A filter is no thread's own, so it is set around them all.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Mean of empty slice|Degrees of freedom", RuntimeWarning)
            return self._run_all(cases)

    def again(self, outcome: Outcome, precision: Precision) -> Outcome:
        """Of the same case, under that precision."""
        other = replace(self, impl=self.impl.under(precision), _errors=[])
        return next(iter(other.run_all([outcome.case])), outcome)

    def _run_all(self, cases: Sequence[Case]) -> list[Outcome]:
        with doing(f"making the cases of {self.op.name} for {self.impl.name}"):
            made = list(map(self._oracle, cases))
        oracles = [each for each in made if isinstance(each, Oracle)]
        refused = [each for each in made if isinstance(each, Outcome)]
        if len(refused) > max(len(oracles), _FEW_CASES):
            raise TypeError(
                f"{self.op.name} refuses most of its cases, such as {refused[-1].case.text}. "
                "Give its operands' dimensions, as in lk.fuse(..., inputs='x[..., d, d] scale[...]')."
            )
        with progress_bar(len(oracles)) as bar:
            outcomes = []
            for outcome in self._in_turn(oracles):
                outcomes.append(outcome)
                bar.update()
        ran = [each for each in (*outcomes, *made) if isinstance(each, Outcome)]
        _join_reasons([each for each in ran if each.is_beyond_reference])
        proven = {each.group for each in ran if each.passed and all(x.nbytes for x in each.case.arrays)}
        for each in ran:
            if each.passed and each.group not in proven and not self.strict:
                each.left_out = "they are empty, and no other case of their dtype passed"
        # Then the reference has a bug, and its own traceback says most.
        if len(self._errors) > _FEW_CASES and not any(each.passed or each.failure for each in ran):
            raise self._errors[0]
        return ran

    def _in_turn(self, oracles: Sequence[Oracle]) -> Iterator[Outcome | None]:
        def is_small(oracle: Oracle) -> bool:
            return not is_large(oracle) and not (
                self.impl.is_op and oracle.call.largest_step > _MOST_SIDE_BY_SIDE
            )

        # First, as a fault may cost the CUDA context.
        yield from (self._labelled(oracle) for oracle in oracles if oracle.case.has(Tag.EXAMPLE))
        oracles = [oracle for oracle in oracles if not oracle.case.has(Tag.EXAMPLE)]
        small = list(filter(is_small, oracles))
        if self.impl.is_op:  # it is thread-safe, and compiling is most of a first check
            yield from self._side_by_side(small)
        else:
            yield from map(self._labelled, small)
        if large := [oracle for oracle in oracles if not is_small(oracle)]:
            yield from map(self._labelled, large)
            if not self._context_lost:  # or the pools would keep tens of gigabytes from other processes
                release_pools(self.backend)

    def _side_by_side(self, oracles: Sequence[Oracle]) -> Iterator[Outcome | None]:
        pool = ThreadPoolExecutor(min(8, os.cpu_count() or 1), initializer=self.backend.thread_initializer())
        try:
            outcomes = pool.map(self._labelled, oracles)
            for oracle in oracles:
                with self._checking(oracle):  # an interrupt comes to this thread, not to the case's
                    outcome = next(outcomes)
                yield outcome
        finally:
            pool.shutdown(cancel_futures=True)

    def _oracle(self, case: Case) -> Oracle | Outcome | None:
        try:
            with at_most(self._memory(case)):  # the reference is tried on a few indices
                return Oracle(self.op, case)
        except REFUSALS as error:
            contract = self.op.contract(case.params)
            may_be_refused = (
                contract.broadcasts or contract.origin or _is_empty(case) or case.has(Tag.EXTREME)
            )
            if self.strict or not may_be_refused:
                raise
            return self._refused(case, "the op", error)

    def _memory(self, case: Case) -> int | None:
        """A case that the user has asked for gets what it needs."""
        return None if self.strict or case.has(Tag.HUGE) or case.has(Tag.EXAMPLE) else _REFERENCE_BYTES

    def _refused(self, case: Case, who: str, error: Exception, is_counted: bool = False) -> Outcome | None:
        """It is counted if it was made to fit the op's dimensions, and dropped if it was only offered."""
        contract = self.op.contract(case.params)
        if not is_counted and (case.has(Tag.OPTIONAL) or not contract.by_rows):
            return None
        reason = str(error).partition("\n")[0]
        group = _group(case, contract.operands)
        return replace(beyond_reference(case, f"{who} raises {type(error).__name__}: {reason}"), group=group)

    def _checking(self, oracle: Oracle) -> AbstractContextManager[None]:
        return doing(f"checking {self.impl.name} on {replace(oracle.case, op=self.op.name).key}")

    def _labelled(self, oracle: Oracle) -> Outcome | None:
        with self._checking(oracle):
            outcome = self._run(oracle)
        return outcome and labelled(outcome, oracle)

    def _run(self, oracle: Oracle) -> Outcome | None:
        """None if the case is dropped."""
        case, call = oracle.case, oracle.call
        if self._context_lost:
            return Outcome(case, left_out="an earlier fault destroyed the CUDA context")
        if self._timed_out:
            return Outcome(case, left_out="an earlier case ran past the time limit")
        if reason := reason_to_skip(self.impl, oracle.contract, case, call, self.asked):
            return Outcome(case, left_out=reason)
        needs_bound = call.by_rows and any(x.auto and not x.atol for x in call.outputs)
        if needs_bound and any(x.dtype.kind == "c" for x in case.arrays):
            reason = "no bound can be derived for complex values"
            return Outcome(case, left_out=reason, is_beyond_reference=self.strict or self.has_dtypes)
        if not (self.strict or is_large(oracle)) and call.elements > _MOST_ON_HOST:  # as of an outer product
            return beyond_reference(case, "their results are too large")
        if not self.strict and _is_out_of_reach(oracle, self.backend):
            return beyond_reference(case, "they are too large for the reference")
        kernel = (*(x.dtype for x in call.outputs), *(x.dtype for x in case.arrays))
        if kernel in self._uncompiled:
            return Outcome(case, left_out="the kernel did not compile for their dtypes")
        try:
            outcome = self._try(oracle)
        except MemoryError:
            return beyond_reference(case, "they do not fit in memory")
        except LaunchError as error:
            self._context_lost = True
            return failed(case, str(error))
        if outcome and outcome.failure and "CompileError" in outcome.failure.traits:
            self._uncompiled.add(kernel)
        self._timed_out = bool(outcome and outcome.failure and "TimeLimitError" in outcome.failure.traits)
        return outcome

    def _try(self, oracle: Oracle) -> Outcome | None:
        case = oracle.case
        if large := is_large(oracle) or oracle.call.elements > _MOST_ON_HOST:
            self.backend.release()
        trial = Trial(oracle, self.backend, large, self.guard, self._memory(case))
        try:
            trial.load()
            return attempt_all(trial, self.impl)
        except (MemoryError, BackendError, LaunchError):
            raise
        except Exception as error:
            if self.strict or (trial.is_loaded and not isinstance(error, TraceError)):
                raise
            is_refusal = _is_refusal(oracle, error)
            if _is_short(oracle):
                error = ValueError("a dimension is shorter than a parameter that sets an output's size")
            if not is_refusal:
                self._errors.append(error.with_traceback(None) if self._errors else error)
            return self._refused(case, "the reference", error, is_counted=not is_refusal)


def _join_reasons(outcomes: Sequence[Outcome]) -> None:
    """Errors that differ only in their sizes count as one reason, in the words of the first."""
    alike: dict[str, list[Outcome]] = {}
    for each in outcomes:
        alike.setdefault(re.sub(r"\b\d+\b", "", each.left_out), []).append(each)
    for group in alike.values():
        if len({each.left_out for each in group}) > 1:
            reason = f"{group[0].left_out} (or the same with other numbers)"
            for each in group:
                each.left_out = reason


def _is_empty(case: Case) -> bool:
    return any(0 in x.shape for x in case.arrays)


def _is_refusal(oracle: Oracle, error: Exception) -> bool:
    """Whether even a sound reference may raise this for the case."""
    case = oracle.case
    if case.has(Tag.OPTIONAL) and not isinstance(error, TraceError):  # as for a parameter's value
        return isinstance(error, (*REFUSALS, AssertionError, ArithmeticError, RuntimeError, LookupError))
    if (case.has(Tag.EXTREME) and not case.has(Tag.OPTIONAL)) or _is_short(oracle):
        return True
    # A scalar that does not fit, or a reduction over nothing.
    has_scalar = len(case.arrays) < len(case.operands) or not oracle.call.reference
    return (has_scalar or _is_empty(case)) and isinstance(error, ValueError | OverflowError)


def _is_out_of_reach(oracle: Oracle, backend: Backend) -> bool:
    if oracle.case.has(Tag.COSTLY):
        return True
    if oracle.case.has(Tag.EXAMPLE):
        most = _MOST_OF_EXAMPLES[backend.name]
        if oracle.work <= most or backend.name == "host":  # where the impl too would take minutes
            return oracle.work > most
        repetition = find_repetition(oracle, backend)
        return in_pieces(repetition.sample if repetition else oracle, backend).work > most
    size = sum(prod(x.shape) for x in oracle.case.arrays)
    if oracle.case.has(Tag.HUGE) or (is_large(oracle) and not oracle.case.has(Tag.EXTREME)):
        return size + oracle.call.elements > _MOST_UNREPEATED and not find_repetition(oracle, backend)
    return oracle.call.by_rows and (size > _MOST_ON_HOST or oracle.call.largest_step > _MOST_IN_A_STEP)


def _is_short(oracle: Oracle) -> bool:
    """Whether a dimension is shorter than a parameter that sizes an output, as k does in a top-k."""
    params = {**oracle.contract.signature.param_defaults, **oracle.case.params}
    counts = [params[name] for name in names_of(x.dims for x in oracle.contract.outputs) if name in params]
    return any(size < count for count in counts for x in oracle.case.arrays for size in x.shape)


def is_large(oracle: Oracle) -> bool:
    """Whether the case is examined where it lives, and not by NumPy alone."""
    lengths = [max(place(x.shape, x.layout).length, prod(x.shape)) for x in oracle.case.arrays]
    if oracle.case.has(Tag.EXAMPLE):
        return max(*lengths, oracle.call.largest_step) > _MOST_OF_SMALL_EXAMPLES
    counts_results = oracle.contract.pointwise or oracle.case.has(Tag.HUGE)
    return max([*lengths, oracle.call.elements if counts_results else 0]) > _MOST_ON_HOST


def labelled(outcome: Outcome, oracle: Oracle) -> Outcome:
    """With its budget, and the row of the verdict that it counts in."""
    call = oracle.call
    operands = [x.declared._replace(role=x.role) for x in call.operands]
    budget = AUTO if any(x.auto for x in call.outputs) else max(x.ulp for x in call.outputs)
    sizes = {name: prod(size) for name, size in call.sizes.items()}
    group, budget = _group(oracle.case, operands), outcome.budget or budget
    return replace(outcome, group=group, budget=budget, sizes=sizes, is_translated=call.is_translated)


def _group(case: Case, operands: Sequence[Operand]) -> str:
    """The dtype of its numbers, but for masks, indices and those that have a dtype of their own."""
    pairs = [
        (x, operand) for x, operand in zip(case.operands, operands, strict=False) if isinstance(x, ArraySpec)
    ]
    numbers = [(x, operand) for x, operand in pairs if operand.role in PROMOTED] or pairs
    free = [(x, operand) for x, operand in numbers if operand.dtype is None] or numbers
    names = {x.dtype.name for x, _ in free}
    names = names - {"bool"} or names or {"scalars"}
    return "mixed" if len(names) > 1 or case.has(Tag.MIXED_DTYPES) else names.pop()
