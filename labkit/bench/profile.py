"""`profile`: a sweep of one case, and then one call of each impl under Nsight Compute."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial

from labkit.api.op import Op
from labkit.backends import get_backend
from labkit.bench import ncu
from labkit.bench.measure import Job
from labkit.bench.sweep import backend_name, list_cases, list_jobs
from labkit.cases.case import Case
from labkit.checks.trial import Trial
from labkit.errors import BackendError
from labkit.frameworks import wait_for
from labkit.harness import ambient
from labkit.interrupts import interruptible
from labkit.reference.oracle import Oracle
from labkit.runs.results import Profile
from labkit.runs.rows import Row, is_timed

_ROUNDS = 9


@interruptible
def profile(
    op: Op | str,
    impls: Mapping[str, Callable[..., object]] | Callable[..., object] | None,
    case: Case | str,
    *,
    peers: str | Iterable[str] = (),
    backend: str | None = None,
) -> Profile:
    """Find out why a kernel is slow, from Nsight Compute's hardware counters.

    labkit checks and times each impl on the case, as `lk.sweep` does. It then calls each correct impl once
    more under `ncu`, in a child process. The impls may make about 200 launches in all. They reach the child
    through cloudpickle, so define each in the notebook, the main script or an importable module.

    Args:
        op: An op, or a built-in's name.
        impls: A callable, or a dict of callables by name. `None` is labkit's own kernel.
        case: An `lk.Case` or its text, such as `"f16[4096x8192]"`. Make it as large as a real call, because
            launch overhead dominates a small one.
        peers: The libraries to profile beside the impls.
        backend: Only `"cuda"` has counters.

    Returns:
        An `lk.Profile`.

    Raises:
        BackendError: There is no GPU, `ncu` is neither on `PATH` nor under `CUDA_HOME`, or you lack
            permission to read the counters. The message says how to fix it, and `labkit doctor` tests all
            three.
    """
    if not isinstance(case, Case | str):
        raise TypeError(f"profile takes one case: a Case, or text such as 'f16[4096x8192]', not {case!r}.")
    case = Case(case) if isinstance(case, str) else case
    case = replace(case, suite=case.suite or "profile")  # a report gives it a section of its own
    chosen = list_cases(op, None, None, None, None, [case], "cuda")
    if len(chosen) != 1:
        raise ValueError(f"profile takes one op, and a case of that op: got {op!r} and {case!r}.")
    (job,) = list_jobs(chosen, impls, peers, "cuda", {"method": None, "rounds": _ROUNDS})
    if backend_name(backend) != "cuda":
        raise BackendError(
            "profile reads a GPU's counters, so it needs the cuda back end. "
            "Run it on a GPU and save the result, which lk.load opens anywhere."
        )
    harness = ambient.current()
    harness.executor.call("cuda", ncu.require_counters)
    run = harness.sweep([_ProfiledJob(**vars(job))])
    return Profile(run.rows, run.meta)


class _ProfiledJob(Job):
    def run(self) -> list[Row]:
        rows = super().run()
        if timed := list(filter(is_timed, rows)):
            self.release()  # the child needs the same memory
            calls = ncu.count_launches(_call_each, self.only(row["impl"] for row in timed))
            bytes_read = self._bytes_read()
            for row, launches in zip(timed, calls, strict=True):
                read = min(row["bytes"], bytes_read)
                needed = {"read_bytes": read, "written_bytes": row["bytes"] - read}
                row["profile"] = needed | {"launches": [each.as_saved() for each in launches]}
        return rows

    def _bytes_read(self) -> int:
        oracle = Oracle(self.op, self.case)
        if not oracle.call.mutated:
            return oracle.call.bytes_read
        trial = Trial(oracle, get_backend("cuda"), large=True)
        trial.load()
        return trial.counted().bytes_read


def _call_each(job: Job) -> None:
    """In ncu's child. The first call compiles, and lets an autotuner settle."""
    trial = Trial(Oracle(job.op, job.case), get_backend("cuda"), large=True)
    trial.load()
    for impl in job.impls.values():
        call = trial.bound(impl, impl.takes_out)
        wait_for(impl.isolated(trial.backend, call))
        trial.reset()
        impl.isolated(trial.backend, partial(ncu.counted, call))
        trial.reset()
