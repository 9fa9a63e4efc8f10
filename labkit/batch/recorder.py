"""A notebook's results under `labkit run`: skip the cases that are saved, and save each new one."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TextIO

from labkit.batch.keys import job_keys
from labkit.bench.measure import Job
from labkit.harness.ambient import Executor, Jobs, Recorder
from labkit.harness.progress import reporting_progress
from labkit.runs.folder import Journal
from labkit.runs.results import Run, load
from labkit.runs.rows import TIMED, Row, is_failure

_ENVIRONMENTAL = re.compile(
    r"Errno|OSError|No space left|quota|out of memory|RESOURCE_EXHAUSTED", re.IGNORECASE
)


@dataclass(frozen=True)
class Settings:
    """What `labkit run` tells a notebook's kernel."""

    notebook: str
    folder: str
    manifest: str  # a file where the kernel lists what this execution of the notebook holds
    command: str
    timeout: float
    scheduler: str | None
    secrets: Sequence[str] = ()


class BatchRecorder(Recorder):
    def __init__(self, settings: Settings, log: TextIO) -> None:
        self.settings, self.log = settings, log
        self.journal = Journal(settings.folder)
        self.count = 0

    @cached_property
    def saved(self) -> dict[tuple[int, str], list[Row]]:
        """This notebook's rows from earlier attempts, by sweep and key."""
        saved = defaultdict(list)
        for row in load(self.settings.folder).rows:
            if row.get("notebook") == self.settings.notebook and not row.get("unverified"):
                saved[row["sweep"], row.get("key", "")].append(row)
        return saved

    def verdict(self, record: dict[str, Any]) -> None:
        record = record | {"notebook": self.settings.notebook}
        self.journal.append_verdict(record)
        self._list(verdict=record)

    def sweep(self, jobs: Jobs, executor: Executor) -> Run:
        self.count += 1
        provenances = executor.begin(jobs)
        meta = provenances[0] | {"command": self.settings.command}
        keys = job_keys(jobs, provenances)
        rows = [self._reusable(job, key) for job, key in zip(jobs, keys, strict=True)]
        missing = [index for index, held in enumerate(rows) if not held]
        self.journal.append_meta(meta)
        self._list(sweep=self.count, keys=keys, meta=meta)

        title = f"{self.settings.notebook}, sweep {self.count}"
        with reporting_progress(self.log, title, len(jobs), done=len(jobs) - len(missing)) as report:
            for position, measured in executor.run([jobs[index] for index in missing]):
                index = missing[position]
                origin = {"notebook": self.settings.notebook, "sweep": self.count, "key": keys[index]}
                rows[index] = [row | origin for row in measured]
                self.journal.append_rows(rows[index])
                failures = [f"{row['impl']}: {row['status']}" for row in rows[index] if is_failure(row)]
                report(jobs[index].label, failures)
        return Run([row for held in rows for row in held], meta)

    def _reusable(self, job: Job, key: str) -> list[Row]:
        """A case is redone as a whole, since its contenders are timed in interleaved rounds."""
        rows = self.saved.pop((self.count, key), [])
        measured = {row["impl"] for row in rows if _is_settled(row)}
        return rows if measured == job.impls.keys() else []

    def _list(self, **entry: Any) -> None:
        with Path(self.settings.manifest).open("a") as manifest:
            manifest.write(json.dumps(entry, default=str) + "\n")


def _is_settled(row: Row) -> bool:
    """Whether the code alone decided the row. An error or a fault may be the machine's: a full disk, say."""
    if row["status"] == "unsupported":  # which may be a library's word for its own exception
        return not _ENVIRONMENTAL.search(row["detail"])
    return row["status"] in (*TIMED, "wrong")
