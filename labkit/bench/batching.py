"""Runs a sweep's jobs: in this process, or as `labkit run` has arranged."""

import warnings
from collections.abc import Callable, Sequence

from labkit.bench.measure import Job, provenance
from labkit.harness.progress import progress_bar
from labkit.runs.results import Row, Run

# `labkit run` sets this in a notebook's kernel, to save each row and to use worker processes.
batch_runner: Callable[[Sequence[Job]], Run] | None = None


def run_jobs(jobs: Sequence[Job]) -> Run:
    """The rows of `jobs`, with progress shown. An interrupt returns the rows so far."""
    if not jobs:
        raise ValueError("The sweep has no cases.")
    if batch_runner:
        return batch_runner(jobs)
    meta = provenance(jobs[0].backend, jobs[0].case.seed, jobs[0].settings)
    rows: list[Row] = []
    with progress_bar(len(jobs)) as bar:
        for finished, job in enumerate(jobs):
            try:
                rows += job.run()
                bar.update()
            except KeyboardInterrupt:
                meta["interrupted"] = True
                warnings.warn(f"Interrupted: this run holds {finished} of {len(jobs)} cases.", stacklevel=3)
                break
    return Run(rows, meta)
