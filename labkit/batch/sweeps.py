"""A notebook's sweeps under `labkit run`: skip what is saved, send the rest to workers, save each case."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TextIO

from labkit.batch.device_worker import JobResult, PickledJob
from labkit.batch.keys import job_keys
from labkit.batch.pools import DaskPool, LocalPool
from labkit.bench.measure import Job
from labkit.checks.verdict import Verdict
from labkit.harness import pickling
from labkit.harness.processes import import_path
from labkit.harness.progress import reporting_progress
from labkit.runs.results import Journal, Run, load
from labkit.runs.rows import FAULTS, Row, is_failure


@dataclass(frozen=True)
class Settings:
    """What `labkit run` tells a notebook's kernel."""

    notebook: str
    folder: str
    manifest: str  # a file where the kernel lists what this execution of the notebook holds
    command: str
    timeout: float
    scheduler: str | None


class Sweeps:
    def __init__(self, settings: Settings, log: TextIO) -> None:
        self.settings, self.log = settings, log
        self.journal = Journal(settings.folder)
        self.count = 0

    @cached_property
    def pool(self) -> DaskPool | LocalPool:
        return DaskPool(self.settings.scheduler) if self.settings.scheduler else LocalPool()

    @cached_property
    def saved(self) -> dict[tuple[int, str], list[Row]]:
        """This notebook's rows from earlier attempts, by sweep and key."""
        saved = defaultdict(list)
        for row in load(self.settings.folder).rows:
            if row.get("notebook") == self.settings.notebook:
                saved[row["sweep"], row["key"]].append(row)
        return saved

    def record_verdict(self, verdict: Verdict) -> None:
        record = verdict.record() | {"notebook": self.settings.notebook}
        self.journal.append_verdict(record)
        self._list(verdict=record)

    def run(self, jobs: Sequence[Job]) -> Run:
        self.count += 1
        provenances = self.pool.provenances(jobs[0].backend, jobs[0].case.seed, jobs[0].settings)
        meta = provenances[0] | {"command": self.settings.command}
        keys = job_keys(jobs, provenances)
        rows = [self._reusable(job, key) for job, key in zip(jobs, keys, strict=True)]
        missing = [index for index, held in enumerate(rows) if not held]
        self.journal.append_meta(meta)
        self._list(sweep=self.count, keys=keys, meta=meta)

        title = f"{self.settings.notebook}, sweep {self.count}"
        with reporting_progress(self.log, title, len(jobs), done=len(jobs) - len(missing)) as report:
            for index, outcome in self._outcomes(jobs, missing):
                rows[index] = self._rows(jobs[index], keys[index], outcome)
                self.journal.append_rows(rows[index])
                failures = [f"{row['impl']}: {row['status']}" for row in rows[index] if is_failure(row)]
                report(jobs[index].case.key, failures)
        return Run([row for held in rows for row in held], meta)

    def _reusable(self, job: Job, key: str) -> list[Row]:
        """A case is redone as a whole, since its contenders are timed in interleaved rounds."""
        rows = self.saved.pop((self.count, key), [])
        measured = {row["impl"] for row in rows if row["status"] not in FAULTS}
        return rows if measured == job.impls.keys() else []

    def _outcomes(self, jobs: Sequence[Job], indices: list[int]) -> Iterator[tuple[int, JobResult]]:
        return self.pool.run((index, self._pickled(jobs[index])) for index in indices)

    def _pickled(self, job: Job) -> PickledJob:
        sendable = tuple(name for name, impl in job.impls.items() if not _pickling_error(impl))
        pickled = pickling.dumps(job.only(sendable))
        return PickledJob(pickled, sendable, job.backend, self.settings.timeout, os.getcwd(), import_path())

    def _rows(self, job: Job, key: str, outcome: JobResult) -> list[Row]:
        measured = {row["impl"]: row for row in outcome.rows}

        def row(impl: str) -> Row:
            if impl in measured:
                return measured[impl]
            fault = outcome.faults.get(impl)
            status, detail = (
                (fault.status, fault.detail) if fault else ("error", _pickling_error(job.impls[impl]))
            )
            return job.blank_row(impl, status, detail) | {"device": outcome.device}

        origin = {
            "notebook": self.settings.notebook,
            "sweep": self.count,
            "key": key,
            "worker": outcome.worker,
        }
        return [row(impl) | origin for impl in job.impls]

    def _list(self, **entry: Any) -> None:
        with Path(self.settings.manifest).open("a") as manifest:
            manifest.write(json.dumps(entry, default=str) + "\n")


def _pickling_error(impl: Any) -> str:
    try:
        pickling.dumps(impl)
    except Exception as error:
        return f"It cannot be sent to a worker process ({error}). Create that object inside the impl."
    return ""
