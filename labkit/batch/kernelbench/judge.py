"""Judges solutions side by side, each in a worker of its own. This process never runs one."""

import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from math import ceil
from pathlib import Path
from typing import Any

from labkit.batch.kernelbench import stages
from labkit.batch.kernelbench.pairs import PROBLEM, Submission, pairs_of
from labkit.batch.kernelbench.table import PEERS, Judged, Ruling
from labkit.batch.notebooks import builtin_notebooks
from labkit.bench.sweep import backend_name
from labkit.cases.spelling import parse_names
from labkit.errors import unknown_name
from labkit.frameworks import is_installed
from labkit.harness import ambient
from labkit.harness.progress import progress_bar
from labkit.harness.worker import Fault, Worker

SAMPLES = builtin_notebooks()["judge"].with_name("judge_samples")

_MOST_JOBS = 8  # by default. Each has a CUDA context, and a few gigabytes of the host's memory
_LOG_END = 4000  # characters


def judge(
    solutions: str | os.PathLike[str] | None = None,
    problems: str | os.PathLike[str] | None = None,
    *,
    peers: Any = None,
    backend: str | None = None,
    jobs: int | None = None,
    timeout: float = 600,
) -> Judged:
    """The arguments are the judge notebook's parameters. docs/how-to/kernelbench.md describes them."""
    if problems and not solutions:
        raise ValueError("`problems` is given, but no `solutions` of them.")
    pairs, where = pairs_of(solutions or SAMPLES, problems), backend_name(backend)
    jobs = min(os.cpu_count() or 1, _MOST_JOBS) if jobs is None else jobs
    if type(jobs) is not int or jobs < 1:
        raise ValueError(f"jobs must be a whole number, 1 or more, not {jobs!r}.")
    if type(timeout) not in (int, float) or not timeout > 0:
        raise ValueError(f"timeout must be a number of seconds above 0, not {timeout!r}.")
    usual = PEERS if where == "cuda" else PEERS[:1]
    chosen = tuple(usual if peers is None else parse_names(peers or []))
    if unknown := [name for name in chosen if name not in PEERS]:
        raise unknown_name("peer", unknown[0], PEERS)
    if not is_installed("torch"):
        if solutions:
            raise ModuleNotFoundError("The judge needs PyTorch, which is not installed.", name="torch")
        return Judged([], where, chosen)
    rows = _Judge(where, chosen, jobs, timeout).of_all(pairs)
    for row in rows:
        is_meant = not solutions and row.pair.name != "right.py"
        ambient.current().recorder.verdict(row.record(where) | {"expected": is_meant})
    return Judged(rows, where, chosen)


class _Gpu:
    """It has a place for each job. A stage takes as many as its share of the memory, and the timing all."""

    def __init__(self, places: int) -> None:
        self._places = self._free = places
        self._changed = threading.Condition()

    @contextmanager
    def taking(self, share: float) -> Iterator[None]:
        places = min(max(ceil(share * self._places), 1), self._places)
        with self._changed:
            self._changed.wait_for(lambda: self._free >= places)
            self._free -= places
        try:
            yield
        finally:
            with self._changed:
                self._free += places
                self._changed.notify_all()


class _Judge:
    def __init__(self, backend: str, peers: tuple[str, ...], jobs: int, timeout: float) -> None:
        self._backend, self._peers, self._jobs, self._timeout = backend, peers, jobs, timeout
        self._gpu, self._is_over = _Gpu(jobs), False
        self._workers: list[Worker] = []

    def of_all(self, pairs: list[Submission]) -> list[Ruling]:
        with ThreadPoolExecutor(self._jobs) as pool, progress_bar(len(pairs)) as bar:
            futures = [pool.submit(self._of_one, pair) for pair in pairs]
            try:
                for _ in as_completed(futures):
                    bar.update()
            finally:  # as after an interrupt
                self._is_over = True
                for worker in self._workers:
                    worker.stop()
        return [each.result() for each in futures]

    def _of_one(self, pair: Submission) -> Ruling:
        found = Ruling(pair)
        if not pair.problem:
            return found.ended(
                "error", f"No problem is found for it. Put {PROBLEM} beside it, or give `problems`."
            )
        self._workers.append(worker := Worker())
        with tempfile.NamedTemporaryFile(prefix="labkit-", suffix=".log") as log:
            try:
                self._stages(found, worker, stages.Assignment(pair, self._backend, self._peers, log.name))
            except Fault as fault:
                printed = Path(log.name).read_text(errors="replace")[-_LOG_END:]
                found.faulted(fault.status, f"{fault.detail.replace(' (--timeout)', '')}\n{printed}".strip())
            finally:
                worker.stop()
        return found.concluded()

    def _stages(self, found: Ruling, worker: Worker, task: stages.Assignment) -> None:
        def call(stage: Callable[..., Any], *arguments: Any) -> Any:
            if self._is_over:
                raise CancelledError
            return worker.call(stage, task, *arguments, timeout=self._timeout)

        call(stages.load)
        with self._gpu.taking(0):
            outcomes, share, is_broken = call(stages.check_generated)
            if is_broken:
                worker.stop()
        call(stages.load)
        with self._gpu.taking(share):
            found.checked(call(stages.check_own_shapes, outcomes))
            if found.verdict != "right" or not self._peers:
                worker.stop()  # so that its memory is free
                return
        if not found.at_own_shapes:  # a sweep could not judge them either, and would hold the GPU for minutes
            found.ended("right", "They need a GPU." if self._backend == "host" else "")
            return
        with self._gpu.taking(1):
            found.timed(call(stages.time))
            worker.stop()
