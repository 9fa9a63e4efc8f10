"""A notebook's results under `labkit run`: skip the cases that are saved, and save each new one."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TextIO

from labkit.batch.keys import Keys, row_key
from labkit.batch.reads import file_fingerprint, files_read
from labkit.bench.measure import Job
from labkit.harness.ambient import Executor, Jobs, Recorder
from labkit.harness.progress import reporting_progress
from labkit.runs.folder import Journal
from labkit.runs.redaction import shared_path
from labkit.runs.results import Run, load
from labkit.runs.rows import TIMED, Row, grouped, is_failure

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
    def __init__(self, settings: Settings, log: TextIO, keys: Keys) -> None:
        self.settings, self.log, self.keys = settings, log, keys
        self.journal = Journal(settings.folder)
        self.count = 0

    @cached_property
    def saved(self) -> dict[tuple[int, str], list[Row]]:
        """This notebook's rows from earlier attempts, by sweep and job key."""
        own = (
            row for row in load(self.settings.folder).rows if row.get("notebook") == self.settings.notebook
        )
        verified = (row for row in own if not row.get("unverified"))
        return grouped(verified, lambda row: (row["sweep"], row.get("key", "").partition("-")[0]))

    def verdict(self, record: dict[str, Any]) -> None:
        record = record | {"notebook": self.settings.notebook}
        self.journal.append_verdict(record)
        self._list(verdict=record)

    def sweep(self, jobs: Jobs, executor: Executor) -> Run:
        self.count += 1
        provenances = executor.begin(jobs)
        meta = provenances[0] | {"command": self.settings.command}
        keys, own_files = self.keys.of_jobs(jobs, provenances), files_read.copy()
        rows = list(map(self._current, keys))
        # A case is redone as a whole, since its contenders are timed in interleaved rounds.
        missing = [index for index, job in enumerate(jobs) if not _is_done(job, rows[index])]
        self.journal.append_meta(meta)
        self._list(sweep=self.count, keys=[held[0]["key"] if held else None for held in rows], meta=meta)

        title = f"{self.settings.notebook}, sweep {self.count}"
        with reporting_progress(self.log, title, len(jobs), done=len(jobs) - len(missing)) as report:
            for position, measured in executor.run([jobs[index] for index in missing]):
                index = missing[position]
                origin = self._origin(keys[index], executor.files_read - own_files)
                rows[index] = [row | origin for row in measured]
                self._list(sweep=self.count, position=index, key=origin["key"])
                self.journal.append_rows(rows[index])
                failures = [f"{row['impl']}: {row['status']}" for row in rows[index] if is_failure(row)]
                report(jobs[index].label, failures)
        # The notebook may choose its next impl by these times. Those that every attempt redoes do not count.
        done = (held for job, held in zip(jobs, rows, strict=True) if _is_done(job, held))
        self.keys.add([(row["status"], row["time_us"]) for held in done for row in held])
        return Run([row for held in rows for row in held], meta)

    def _current(self, key: str) -> list[Row]:
        """The job's saved rows, if nothing that they depend on has changed."""
        rows = self.saved.pop((self.count, key), [])
        names = rows[0].get("worker_files", "").split("; ") if rows else []
        wanted = row_key(key, [(name, file_fingerprint(name)) for name in names if name])
        return [row for row in rows if row["key"] == wanted]

    def _origin(self, key: str, worker_files: Iterable[tuple[str, str]]) -> Row:
        files = sorted((shared_path(path), content) for path, content in worker_files)
        origin = {"notebook": self.settings.notebook, "sweep": self.count, "key": row_key(key, files)}
        return origin | {"worker_files": "; ".join(name for name, _ in files)}

    def _list(self, **entry: Any) -> None:
        with Path(self.settings.manifest).open("a") as manifest:
            manifest.write(json.dumps(entry, default=str) + "\n")


def _is_done(job: Job, rows: Iterable[Row]) -> bool:
    return {row["impl"] for row in rows if _is_settled(row)} == job.impls.keys()


def _is_settled(row: Row) -> bool:
    """Whether the code alone decided the row. An error or a fault may be the machine's: a full disk, say."""
    if row["status"] == "unsupported":  # which may be a library's word for its own exception
        return not _ENVIRONMENTAL.search(row["detail"])
    return row["status"] in (*TIMED, "wrong", "inconclusive")
