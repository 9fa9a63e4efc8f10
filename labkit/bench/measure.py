"""One case with all its contenders: check each, then time those that are right, side by side."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from statistics import median
from typing import Any

import numpy as np

from labkit import frameworks
from labkit.backends import get_backend
from labkit.backends.base import Backend
from labkit.backends.cuda import nvml
from labkit.bench import timer
from labkit.bench.provenance import begin_sweep
from labkit.cases.case import ArraySpec, Case
from labkit.checks.impl import Impl
from labkit.checks.large import large_trial
from labkit.checks.oracle import Oracle
from labkit.checks.outcome import Outcome
from labkit.checks.repeated import RepeatedTrial
from labkit.errors import BackendError, LaunchError
from labkit.frameworks import as_own
from labkit.graph.contract import REFUSALS
from labkit.graph.op import Op
from labkit.runs.rows import TIMED, Row, complete

# By a case's values: what they are varied into.
_VARIED = {"plain": "signed", "own": "shifted"}
_HOST_BOUND = 0.9  # of a call's time


@dataclass
class Job:
    op: Op
    impls: dict[str, Impl]
    case: Case
    backend: str
    settings: dict[str, Any]
    label: str  # names the case in the rows

    def provenance(self) -> dict[str, Any]:
        return begin_sweep(self.backend, self.case.seed, self.settings)

    def only(self, names: Iterable[str]) -> "Job":
        return replace(self, impls={name: self.impls[name] for name in names})

    def blank_row(self, impl: str, status: str, detail: str = "") -> Row:
        case = self.case

        def each(describe: Callable[[ArraySpec], str]) -> str:
            return "; ".join(describe(x) if isinstance(x, ArraySpec) else "scalar" for x in case.operands)

        row = {
            "case": self.label,
            "name": case.name,
            "suite": case.suite,
            "op": self.op.name,
            "impl": impl,
            "peer": self.impls[impl].baseline,
            "backend": self.backend,
            "shape": each(lambda x: "x".join(map(str, x.shape)) or "()"),
            "dtype": each(lambda x: x.dtype.name),
            "layout": "; ".join(x.layout for x in case.arrays),
            "params": case.params_text,
            "values": case.values,
            "status": status,
            "detail": detail,
            "guarded": self.impls[impl].takes_out,
        }
        return complete(row)

    def run(self) -> list[Row]:
        backend = get_backend(self.backend)
        device = backend.describe()["device"]
        rows = {name: self.blank_row(name, "ok") | {"device": device} for name in self.impls}
        try:
            _Measurement(self, backend, rows).run()
        except (BackendError, LaunchError):
            raise
        except Exception as error:  # past the checks, so nobody in particular is to blame
            status = "out_of_memory" if isinstance(error, MemoryError) else "error"
            for row in filter(lambda row: row["status"] in TIMED, rows.values()):
                row.update(status=status, detail=f"The case was not timed. {type(error).__name__}: {error}")
                row.update(time_us=None, gbps=None, pct_of_copy=None, tflops=None, samples_us=None)
        if any(int(row["bytes"] or 0) > 1 << 26 for row in rows.values()):
            self.release()
        return [complete(row) for row in rows.values()]

    def release(self) -> None:
        """Each library has a pool of its own, and none gives way to another."""
        get_backend(self.backend).release()
        for adapter in frameworks.in_use():
            adapter.release()


class _Measurement:
    def __init__(self, job: Job, backend: Backend, rows: dict[str, Row]) -> None:
        self.job, self.backend, self.rows = job, backend, rows
        self._weak: set[str] = set()

    @property
    def running(self) -> dict[str, Impl]:
        return {name: impl for name, impl in self.job.impls.items() if self.rows[name]["status"] in TIMED}

    def run(self) -> None:
        job, backend = self.job, self.backend
        ceiling = timer.copy_gbps(backend.name, _device_id(backend))
        if not self._set_up():
            return
        for name, impl in job.impls.items():
            if reason := impl.reason_to_leave_out(
                job.op.contract, job.case, self.trial.call, job.case.params
            ):
                self.rows[name].update(status="unsupported", detail=reason)
            else:
                self._check(name)
                self.rows[name]["checked"] = f"{job.case.values} values"
        if job.case.values in _VARIED:
            self._check_varied()
        self._check_rare()
        with timer.timing_stream(backend), np.errstate(all="ignore"):
            method, samplers = self._samplers()
            samples = timer.interleave(list(samplers.values()), job.settings["rounds"], job.case.seed)
            warning = nvml.warning(backend.xp.cuda.Device().pci_bus_id) if backend.name == "cuda" else ""
            for name, times in zip(samplers, samples, strict=True):
                if method != "graph":  # a graph cannot change its mind, but a function may stop working
                    self._check(name)
                if name in self.running:
                    self._record_times(name, times, method, ceiling, warning)

    def _record_times(self, name: str, times: list[float], method: str, ceiling: float, warning: str) -> None:
        row, time = self.rows[name], median(times)
        gbps = self.nbytes / max(time, 1e-9) / 1e3
        if gbps > timer.unreachable_gbps(self.backend, ceiling):
            detail = (
                f"{time:.3g} µs would be {gbps / ceiling:.1f} times the copy speed, which the memory "
                "cannot reach. Its work may escape the timer or be skipped, "
                f"or it needs less than the {self.nbytes:,} bytes counted."
            )
            row.update(status="error", detail=detail)
            return
        low, high = np.percentile(times, [25, 75])
        row.update(time_us=time, spread_pct=100 * (high - low) / time, samples_us=times)
        row.update(gbps=gbps, copy_gbps=ceiling, pct_of_copy=100 * gbps / ceiling)
        if (flops := self.trial.call.flops) is not None:
            row["tflops"] = flops / max(time, 1e-9) / 1e6
        host_time = self._host_time(name, method, time)
        if method == "stream" and host_time > _HOST_BOUND * time:
            warning = warning or "A call takes the host about as long, so the GPU may have waited for it."
        row.update(method=method, warning=warning, host_us=host_time)
        data = "the same data" if self.job.case.data else "fresh data"
        row["checked"] += f"; graph replayed on {data}" if method == "graph" else f"; again on {data}"
        if name in self._weak:
            row["checked"] += "; nearly all results are zero, not finite or not judged"

    def _check_varied(self) -> None:
        """Positive values cannot tell abs from a copy, nor a user's own a kernel from a cache.

        Signed ones cancel, so only a gross error counts.
        """
        values = self.job.case.values
        for name in self._check_on(_VARIED[values], partial(self.trial.load, varied=True)):
            if not self.job.case.data:
                self.rows[name]["checked"] = f"{values} and {_VARIED[values]} values"

    def _check_rare(self) -> None:
        if isinstance(self.trial, RepeatedTrial):
            for kind in self.trial.rare_kinds():
                self._check_on(kind, partial(self.trial.load, rare=kind))

    def _check_on(self, values: str, load: Callable[[], None]) -> list[str]:
        """Gives the impls that were tried."""
        tried = {name: impl for name, impl in self.running.items() if not impl.is_known_form}
        if not tried:
            return []
        try:
            load()
        except REFUSALS:  # the reference takes positive values only
            return []
        taken = []
        for name, impl in tried.items():
            outcome = self.trial.attempt(impl, impl.takes_out)
            if self._is_gross(impl, outcome):
                self._record(name, outcome)
                self.rows[name]["detail"] = f"On {values} values: {outcome.failure}"
            if not outcome.passed:
                self.trial.restore()
            taken += [] if outcome.left_out else [name]
        return taken

    def _is_gross(self, impl: Impl, outcome: Outcome) -> bool:
        failure = outcome.failure
        if not failure or (impl.baseline and "rounding" in failure.traits):
            return False
        if self.job.case.data:  # shifting may break what the impl counts on, so only a cache is looked for
            return "stale" in failure.traits
        return failure.index is None or "gross" in failure.traits

    def _set_up(self) -> bool:
        """False if the op itself does not take the case."""
        op, case = self.job.op, self.job.case
        try:
            oracle = Oracle(op, case)
            # Where only the reference tells the result's shape, this counts the inputs alone.
            self.copies = timer.copies_for(
                self.backend,
                oracle.call.nbytes,
                sum(x.nbytes for x in case.arrays),
                bool(oracle.call.overwritten),
            )
            self.trial = trial = large_trial(oracle, self.backend, copies=self.copies)
            trial.load()
        except REFUSALS as error:
            for row in self.rows.values():
                row.update(status="error", detail=f"The case cannot be made. {type(error).__name__}: {error}")
            return False
        call = trial.call
        self.reset = trial.reset if call.overwritten else None
        self.nbytes, out_dtype = call.nbytes, "; ".join(output.dtype.name for output in call.outputs)
        for row in self.rows.values():
            row.update(out_dtype=out_dtype, elements=call.elements, bytes=self.nbytes)
            row["by_rows"] = trial.oracle.is_by_rows
        return True

    def _check(self, name: str) -> None:
        impl = self.job.impls[name]
        try:
            self._record(name, self.trial.attempt(impl, impl.takes_out))
        except MemoryError as error:
            self.rows[name].update(status="out_of_memory", detail=str(error))

    def _record(self, name: str, outcome: Outcome) -> None:
        row, failure = self.rows[name], outcome.failure
        is_known_form = self.job.impls[name].is_known_form
        if outcome.left_out or (failure and is_known_form and "form" in failure.traits):
            row.update(status="unsupported", detail=outcome.left_out or str(failure))
            self.trial.restore()
            return
        if outcome.is_weak:
            self._weak.add(name)
        if not failure or failure.index is not None:
            row["max_ulp"] = max(row["max_ulp"] or 0, outcome.max_ulp)
        if failure:
            status = "error" if "raised" in failure.traits else "wrong"
            if row["peer"] and "rounding" in failure.traits:
                status = "inexact"
            if "MemoryError" in failure.traits:
                status = "out_of_memory"
            row.update(status=status, detail=str(failure))
            self.trial.restore()

    def _calls(self, name: str, with_out: bool) -> list[timer.Call]:
        impl = self.job.impls[name]
        return [self.trial.bound(impl, with_out, copy) for copy in range(self.copies)]

    def _bind_all(self) -> None:
        self.calls = {name: self._calls(name, impl.takes_out) for name, impl in self.running.items()}

    def _samplers(self) -> tuple[str, Mapping[str, timer.Sampler]]:
        """Each impl must be right again on fresh data: in its graph, if it has one."""
        method = self.job.settings["method"] or ("graph" if self.backend.name == "cuda" else "wall")
        self.trial.load()
        if method == "graph" and (graphs := self._graphs()) is not None:
            return method, graphs
        method = "stream" if method == "graph" else method
        for position, (name, impl) in enumerate(self.running.items()):
            if position and not impl.takes_out:  # or it may be handed the memory of another's result
                self.trial.load()
            self._check(name)
            if name in self.running and not impl.adapter.writable:
                self._refuse_cached(name)
        self._bind_all()  # after the last load, so that no call holds what it saved of earlier data
        return method, {
            name: timer.clocked(self.backend, self._round(self.calls[name], method), self.copies, self.reset)
            for name in self.running
        }

    def _round(self, calls: list[timer.Call], method: str) -> list[timer.Call]:
        """An op that overwrites its inputs is never timed on its own results, which may be quicker."""
        return calls if self.reset else timer.schedule(calls, method, self.nbytes)

    def _refuse_cached(self, name: str) -> None:
        """Immutable arrays cannot be given fresh data, so a result that is remembered would stay right."""
        call = self.trial.bound(self.job.impls[name], False)
        first, second = (x if isinstance(x, tuple | list) else [x] for x in (call(), call()))
        if all(x is y for x, y in zip(first, second, strict=True)):
            self.rows[name].update(status="wrong", detail="gave the same array twice, so it does no work")

    def _graphs(self) -> dict[str, timer.Graphs] | None:
        if not all(impl.adapter.capturable for impl in self.running.values()):
            return None
        self._bind_all()
        graphs = {}
        for name in self.running:
            calls = self._round(self.calls[name], "graph")
            try:
                graphs[name] = timer.Graphs(self.backend, calls, self.copies, self.reset)
            except MemoryError:
                raise
            except Exception:  # it synchronises, or copies to the host
                self.backend.synchronize()
                return None
        self.backend.synchronize()
        self.trial.load()
        return graphs if all(self._replay_is_right(name, graph) for name, graph in graphs.items()) else None

    def _replay_is_right(self, name: str, graph: timer.Graphs) -> bool:
        """Work that went to another stream ran at once, was not captured, and would seem to be free."""
        impl = self.job.impls[name]
        result = self.trial.out() if impl.takes_out else as_own(graph.results[0])
        if impl.takes_out:
            self.trial.poison_outs()
        elif self.trial.call.returned:  # a pool may have lent this memory to another contender's graph too
            for array in result if isinstance(result, tuple | list) else [result]:
                as_own(array).fill(0)
        self.trial.reset()
        graph.replay()
        self.backend.synchronize()
        outcome = self.trial.examine(result, guarded=False)  # the other copies lie in its guard
        if outcome.failure and not (impl.baseline and "rounding" in outcome.failure.traits):
            self.trial.restore()
            return False
        self._record(name, outcome)
        return True

    def _host_time(self, name: str, method: str, time: float) -> float:
        """With the result's allocation, wherever the impl can allocate."""
        if method == "wall":
            return time
        impl = self.job.impls[name]
        calls = self._calls(name, False) if impl.takes_out and not impl.needs_out else self.calls[name]
        return timer.host_time(self.backend, self._round(calls, "graph"), self.reset)


def _device_id(backend: Backend) -> int:
    return int(backend.xp.cuda.Device().id) if backend.name == "cuda" else 0
