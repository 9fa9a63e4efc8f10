"""One case with all its contenders: check each, then time those that are right, side by side."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import median
from typing import Any

import numpy as np

from labkit import frameworks
from labkit.api.op import Op
from labkit.backends import get_backend
from labkit.backends.base import Backend
from labkit.backends.cuda import nvml
from labkit.bench import roofline, timer
from labkit.bench.audit import Audit
from labkit.bench.batch import device_id
from labkit.bench.buffer_sets import BufferSets
from labkit.bench.provenance import begin_sweep
from labkit.bench.race import Race, Timing
from labkit.cases.case import ArraySpec, Case
from labkit.checks.attempts import attempt_watched
from labkit.checks.coverage import BETTER_VALUES, WEAK_BOUND
from labkit.checks.grade import Tried, advice, find_grade, may_have_grade
from labkit.checks.outcome import Outcome
from labkit.checks.slopes import judge_derivatives
from labkit.checks.trial import LARGE_POISON, NAN_POISON, Trial
from labkit.errors import BackendError, LaunchError, TraceError
from labkit.impls.fitting import reason_to_skip
from labkit.impls.impl import Impl
from labkit.impls.isolation import wait_until_idle
from labkit.interrupts import doing
from labkit.numerics.evidence import MOST_FREE, Evidence, is_conclusive
from labkit.reference.oracle import Oracle
from labkit.runs.rows import TIMED, Row, complete
from labkit.spec.contract import AUTO, REFUSALS
from labkit.spec.precision import Precision
from labkit.spec.products import Products

_HOST_BOUND = 0.9  # of a call's time
# Terms, past which the bound on dense values may hide a narrower format. The first is for 16 bits or fewer.
_LONG_NARROW_PRODUCT, _LONG_PRODUCT = 8192, 512
_OF_A_TIME = ("time_us", "samples_us", "gbps", "pct_of_copy", "tflops", "pct_of_limit", "limit", "unrated")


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
            "extra": self.impls[impl].is_extra,
            "both_passes": self.impls[impl].autograd,
            "precision": self.impls[impl].precision.label,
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
            with doing(f"preparing {self.label}"):
                _Measurement(self, backend, rows).run()
        except (BackendError, LaunchError):
            raise
        except Exception as error:  # past the checks, so nobody in particular is to blame
            status = "out_of_memory" if isinstance(error, MemoryError) else "error"
            for row in filter(lambda row: row["status"] in TIMED, rows.values()):
                row.update(status=status, detail=f"The case was not timed. {type(error).__name__}: {error}")
                row.update(dict.fromkeys(_OF_A_TIME))
        if any(int(row["bytes"] or 0) > 1 << 26 for row in rows.values()):
            self.release()
        return [complete(row) for row in rows.values()]

    def release(self) -> None:
        frameworks.release_pools(get_backend(self.backend))


class _Measurement:
    def __init__(self, job: Job, backend: Backend, rows: dict[str, Row]) -> None:
        # A peer is replaced by itself under its grade.
        self.job, self.backend, self.rows = replace(job, impls=dict(job.impls)), backend, rows
        self._ungraded: set[str] = set()  # the impls whose results a narrower precision might explain
        self._weak: set[str] = set()
        self._evidence: dict[str, dict[str, set[Evidence]]] = defaultdict(
            lambda: defaultdict(set)
        )  # by impl, output

    @property
    def running(self) -> dict[str, Impl]:
        return {name: impl for name, impl in self.job.impls.items() if self.rows[name]["status"] in TIMED}

    @property
    def _has_integers(self) -> bool:
        """Plain and signed ones are small, so they would not show a kernel that loses the high bits."""
        return any(x.role != "index" and x.layout and x.layout.dtype.kind in "iu" for x in self._call.arrays)

    def run(self) -> None:
        job, backend = self.job, self.backend
        ceiling = timer.copy_gbps(backend.name, device_id(backend))
        if not (first := self._first_trial()):
            return
        if wrong := judge_derivatives(job.op, [job.case]):  # then so is the gradient's reference
            failure = next((each.failure for each in wrong if each.failure), None)
            for row in self.rows.values():
                row.update(
                    status="wrong" if failure else "inconclusive", detail=str(failure or wrong[0].doubt)
                )
            return
        second = first.twin()
        audit = Audit([first, second], job.impls)
        for name in job.impls:
            self._check(name, first, audit)
        first.relocate()
        self._check_on_other_values(first, second)
        self._require_proof()
        if not self.running:
            return
        second.load()
        second.relocate()
        with timer.timing_stream(backend), np.errstate(all="ignore"):
            make_sets = partial(BufferSets, [first, second], self._call.nbytes)
            race = Race(self.running, job.label, make_sets, audit, self._record)
            method = job.settings["method"] or ("graph" if backend.name == "cuda" else "wall")
            timings = race.run(method, job.settings["rounds"], job.case.seed)
            warning = nvml.warning(backend.xp.cuda.Device().pci_bus_id) if backend.name == "cuda" else ""
        products = roofline.needed_products(self._call, are_drawn=not job.case.data)
        for name, timing in timings.items():
            timing.warnings[:0] = [warning, self._borrowed(name, timings), self._without_forward(name)]
            self._record_times(
                name, timing, race.method, ceiling, roofline.done_by(job.impls[name], products)
            )

    def _first_trial(self) -> Trial | None:
        """None if the op itself does not take the case."""
        try:
            trial = Trial(Oracle(self.job.op, self.job.case), self.backend, large=True)
            trial.load()
        except REFUSALS as error:
            for row in self.rows.values():
                row.update(status="error", detail=f"The case cannot be made. {type(error).__name__}: {error}")
            return None
        self._call = call = trial.counted()
        out_dtype = "; ".join(output.dtype.name for output in call.outputs)
        for row in self.rows.values():
            row.update(out_dtype=out_dtype, elements=call.elements, bytes=call.nbytes)
            row["by_rows"] = call.by_rows
        return trial

    def _check(self, name: str, trial: Trial, audit: Audit) -> None:
        job, impl, row = self.job, self.job.impls[name], self.rows[name]
        if reason := reason_to_skip(impl, trial.contract, job.case, trial.call, job.case.params):
            row.update(status="unsupported", detail=reason)
            return
        row["checked"] = f"{job.case.values} values"
        try:
            if self._record(name, self._attempt(name, trial)):
                audit.accept(name, trial.outputs)
                return
        except MemoryError as error:
            row.update(status="out_of_memory", detail=str(error))
        trial.relocate()

    def _check_on_other_values(self, first: Trial, second: Trial) -> None:
        """Plain values cannot tell abs from a copy, nor show an overflow or the rounding of an operand."""
        is_plain = self.job.case.values == "plain"
        terms = first.expected.arithmetic.longest_product if any(x.auto for x in self._call.outputs) else 0
        # A library chooses the precision of its products unasked.
        peers = {name for name, impl in self.running.items() if impl.baseline and terms}
        if is_plain or (self.job.case.values == "signed" and self._has_integers):
            self._ungraded |= peers
            second.poison = NAN_POISON
            checked = "plain and signed values" if is_plain else "signed values and wide integers"
            for name in self._check_on(second, "signed", partial(second.load, varied=True), first):
                self.rows[name]["checked"] = checked
            second.poison = LARGE_POISON
        self._grade([first])
        if terms > (_LONG_PRODUCT if self._call.promoted.itemsize > 2 else _LONG_NARROW_PRODUCT):
            self._ungraded |= {name for name in peers if self.rows[name]["status"] == "ok"}
            self._check_on(second, "sparse", partial(second.load, is_plain, rare="sparse"), first)
        for kind in second.rare_kinds():
            self._check_on(second, kind, partial(second.load, rare=kind), first)

    def _check_on(self, trial: Trial, values: str, load: Callable[[], None], first: Trial) -> list[str]:
        """Such values cancel, so only a gross error counts. Gives the impls that were tried."""
        # The libraries differ on the built-ins' casts and integer powers, but not on their own function.
        tries_all = values == "signed" and self._has_integers and self.job.op.definition.origin
        tried = {name: impl for name, impl in self.running.items() if tries_all or not impl.is_known_form}
        is_telling = bool(self._ungraded and first.expected.arithmetic.longest_product)
        if not (tried or is_telling):
            return []
        try:
            load()
        except REFUSALS as error:  # the reference takes positive values only
            if tried and isinstance(error, TraceError):  # what cannot be judged gets no time
                raise
            return []
        taken = []
        for name, impl in tried.items():
            outcome = self._attempt(name, trial)
            if _is_gross(impl, outcome):
                self._record(name, outcome)
                self.rows[name]["detail"] = f"On {values} values: {outcome.failure}"
            if not outcome.passed:
                trial.relocate()
            taken += [] if outcome.left_out else [name]
        if is_telling or self._ungraded & tried.keys():
            self._grade([first, trial])
        return taken

    def _grade(self, trials: Sequence[Trial]) -> None:
        """A peer is then timed under its grade. A user's impl must declare it."""
        for name in sorted(self._ungraded):
            impl, row = self.job.impls[name], self.rows[name]
            attempts = [partial(_attempt_under, trial, impl) for trial in trials]
            with doing(f"checking {name} on {self.job.label}"):
                tried = [Tried(attempt(impl.precision), attempt) for attempt in attempts]
                grade = find_grade(tried, impl.precision, are_generated=False)
            if not grade:
                continue
            if impl.baseline:
                self.job.impls[name] = impl.under(grade)
                failure = next(each.outcome.failure for each in tried if each.outcome.failure)
                row.update(status="inexact", precision=grade.label, detail=row["detail"] or str(failure))
            else:
                row["detail"] += f"; {advice(grade)}"
        for trial in trials if self._ungraded else ():
            trial.relocate()
        self._ungraded.clear()

    def _attempt(self, name: str, trial: Trial) -> Outcome:
        impl = self.job.impls[name]
        with doing(f"checking {name} on {self.job.label}"):
            outcome = attempt_watched(trial, impl, impl.takes_out)
        self.rows[name]["guarded"] |= outcome.guarded
        for output, proof in outcome.proofs.items():
            self._evidence[name][output].add(proof.allowing(MOST_FREE))
        return outcome

    def _require_proof(self) -> None:
        """An impl that wrote zeros would be quick. What labkit wrote itself is proved on other cases."""
        for name, impl in self.running.items():
            is_proved = all(is_conclusive(found, Evidence.ZEROS) for found in self._evidence[name].values())
            if not (is_proved or impl.is_labkits):
                self.rows[name].update(
                    status="inconclusive", detail=f"Not timed: {WEAK_BOUND}. {BETTER_VALUES}."
                )

    def _record(self, name: str, outcome: Outcome) -> bool:
        """Whether the impl is still to be timed."""
        row, failure = self.rows[name], outcome.failure
        is_known_form = self.job.impls[name].is_known_form
        if outcome.left_out or (failure and is_known_form and "form" in failure.traits):
            status = "inconclusive" if outcome.is_beyond_reference else "unsupported"
            row.update(status=status, detail=outcome.left_out or str(failure))
            return False
        if outcome.is_weak:
            self._weak.add(name)
        if not failure or failure.index is not None:
            row["max_ulp"] = max(row["max_ulp"] or 0, outcome.max_ulp)
            if outcome.budget == AUTO:
                row["bound_used"] = max(row["bound_used"] or 0, outcome.used)
        if failure:
            status = "error" if "raised" in failure.traits else "wrong"
            if row["peer"] and "rounding" in failure.traits:
                status = "inexact"
            if "MemoryError" in failure.traits:
                status = "out_of_memory"
            row.update(status=status, detail=str(failure))
            if may_have_grade(failure):
                self._ungraded.add(name)
        if row["status"] == "wrong":  # its work may still be under way, on a thread that it did not start
            wait_until_idle(threading.enumerate())
        return row["status"] in TIMED

    def _borrowed(self, name: str, timings: Mapping[str, Timing]) -> str:
        """A warning, if a user's impl launches all that a library's or labkit's own does."""
        impls = self.job.impls
        baselines = [other for other in timings if impls[other].baseline or impls[other].is_op]
        if name in baselines:
            return ""
        for other in baselines:
            if timings[other].kernels and timings[other].kernels <= timings[name].kernels:
                return f"It launched the kernels of the baseline {other}."
        return ""

    def _without_forward(self, name: str) -> str:
        """A warning, if a rival's time includes a forward pass and this one's does not."""
        rival = next((other for other, impl in self.job.impls.items() if impl.autograd), None)
        if rival is None or self.job.impls[name].autograd:
            return ""
        return f"It runs only the backward pass, but the time of {rival} includes both passes."

    def _record_times(
        self, name: str, timing: Timing, method: str, ceiling: float, products: Products
    ) -> None:
        row, time, nbytes = self.rows[name], median(timing.samples), self._call.nbytes
        gbps = nbytes / max(time, 1e-9) / 1e3
        if gbps > timer.unreachable_gbps(self.backend, ceiling):
            detail = (
                f"{time:.3g} µs would be {gbps / ceiling:.1f} times the copy speed, which the memory cannot "
                "reach. The impl may skip work or run it outside the timer, or the op needs fewer than the "
                f"{nbytes:,} bytes counted."
            )
            row.update(status="error", detail=detail)
            return
        speed = {"time_us": time, "gbps": gbps, "copy_gbps": ceiling, "pct_of_copy": 100 * gbps / ceiling}
        try:
            row.update(speed | roofline.rating(row | speed, products, self._call.sizes, self.backend))
        except roofline.BeyondTheRoof as refusal:
            row.update(status="error", detail=str(refusal))
            return
        low, high = np.percentile(timing.samples, [25, 75])
        row.update(spread_pct=100 * (high - low) / time, samples_us=timing.samples)
        if method == "stream" and timing.host_us > _HOST_BOUND * time:
            timing.warnings.append(
                "The call's overhead on the host is about as long as this time, so the GPU may have waited "
                "for it."
            )
        row.update(method=method, warning=" ".join(filter(None, timing.warnings)), host_us=timing.host_us)
        data = "the same data" if self.job.case.data else "fresh data"
        row["checked"] += f"; graph replayed on {data}" if method == "graph" else f"; again on {data}"
        if self.job.impls[name].autograd:
            row["checked"] += "; forward and backward pass timed together, and only the gradients judged"
        if overwrites := self.job.impls[name].overwrites:
            row["checked"] += f"; it may overwrite {', '.join(overwrites)}"
        if name in self._weak:
            row["checked"] += "; nearly all results are zero, not finite or not judged"


def _attempt_under(trial: Trial, impl: Impl, precision: Precision) -> Outcome:
    return attempt_watched(trial, impl.under(precision), impl.takes_out)


def _is_gross(impl: Impl, outcome: Outcome) -> bool:
    failure = outcome.failure
    if not failure or (impl.baseline and "rounding" in failure.traits):
        return False
    return failure.index is None or "gross" in failure.traits
