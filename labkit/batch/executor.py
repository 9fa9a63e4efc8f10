"""Where a batch's work runs: in worker processes, under a time limit."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

from labkit.batch.device_worker import JobResult, PickledJob, Task
from labkit.batch.pools import DaskPool, LocalPool
from labkit.bench.measure import Job
from labkit.harness import pickling
from labkit.harness.ambient import Executor, Jobs, Result
from labkit.runs.rows import Row


class BatchExecutor(Executor):
    def __init__(self, timeout: float, scheduler: str | None) -> None:
        self._timeout, self._scheduler = timeout, scheduler

    @cached_property
    def _pool(self) -> DaskPool | LocalPool:
        return DaskPool(self._scheduler) if self._scheduler else LocalPool()

    def call(self, backend: str, function: Callable[[], Result]) -> Result:
        return self._pool.call(backend, Task(pickling.dumps(function), self._timeout))

    def begin(self, jobs: Jobs) -> list[dict[str, Any]]:
        return self._pool.provenances(jobs[0].backend, jobs[0].case.seed, jobs[0].settings)

    def run(self, jobs: Jobs) -> Iterator[tuple[int, list[Row]]]:
        for index, result in self._pool.run(enumerate(map(self._pickled, jobs))):
            job = jobs[index]
            self.files_read |= result.files_read
            yield index, [_row(job, impl, result) | {"worker": result.worker} for impl in job.impls]

    def _pickled(self, job: Job) -> PickledJob:
        sendable = tuple(name for name, impl in job.impls.items() if not _pickling_error(impl))
        return PickledJob(Task(pickling.dumps(job.only(sendable)), self._timeout), sendable, job.backend)


def _row(job: Job, impl: str, result: JobResult) -> Row:
    if measured := next((row for row in result.rows if row["impl"] == impl), None):
        return measured
    fault = result.faults.get(impl)
    status, detail = (fault.status, fault.detail) if fault else ("error", _pickling_error(job.impls[impl]))
    return job.blank_row(impl, status, detail) | {"device": result.device}


def _pickling_error(impl: Any) -> str:
    try:
        pickling.dumps(impl)
    except Exception as error:
        return f"It cannot be sent to a worker process ({error}). Create that object inside the impl."
    return ""
