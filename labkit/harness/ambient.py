"""The harness in force. By default work runs here and nothing is saved; `labkit run` sets its own."""

import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from labkit.harness import pickling
from labkit.harness.processes import python_command
from labkit.harness.progress import progress_bar
from labkit.interrupts import doing
from labkit.runs.results import Run
from labkit.runs.rows import Row

Result = TypeVar("Result")
Jobs = Sequence[Any]  # of bench/measure.py. Here they only need `run` and `provenance`


class Executor:
    """Where work runs. This one runs it in this process."""

    files_read: frozenset[tuple[str, str]] = frozenset()  # by other processes: paths and fingerprints

    def call(self, backend: str, function: Callable[[], Result]) -> Result:
        """One case's worth of work. Where that is another process, it may raise Fault."""
        return function()

    def call_under(
        self, tool: Sequence[str], function: Callable[..., None], *arguments: Any
    ) -> tuple[int, str]:
        """In a child of `tool`, a command such as a sanitizer's. Returns the exit status and the output."""
        with tempfile.TemporaryDirectory(prefix="labkit-") as folder:
            work = Path(folder, "work.pickle")
            work.write_bytes(pickling.dumps((function, arguments)))
            command = [*tool, *python_command(pickling.call_saved, str(work))]
            finished = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        return finished.returncode, finished.stdout.decode(errors="replace")

    def begin(self, jobs: Jobs) -> list[dict[str, Any]]:
        """Start a sweep. Returns the provenance of each device that may run its jobs."""
        return [jobs[0].provenance()]

    def run(self, jobs: Jobs) -> Iterator[tuple[int, list[Row]]]:
        """Each job's position and rows, as they finish."""
        return ((index, job.run()) for index, job in enumerate(jobs))


class Recorder:
    """Who keeps the results. This one only shows progress."""

    def verdict(self, record: dict[str, Any]) -> None:
        """Told of every check."""

    def sweep(self, jobs: Jobs, executor: Executor) -> Run:
        """Have the jobs run. An interrupt is raised on, and says where the rows so far are."""
        meta = executor.begin(jobs)[0]
        finished: dict[int, list[Row]] = {}

        def rows() -> list[Row]:
            return [row for index in sorted(finished) for row in finished[index]]

        try:
            with doing("sweeping"), progress_bar(len(jobs)) as bar:
                for index, measured in executor.run(jobs):
                    finished[index] = measured
                    bar.update()
        except KeyboardInterrupt as interrupt:
            if finished:
                where = _set_aside(Run(rows(), meta | {"interrupted": True}))
                interrupt.args = (f"{interrupt} It had done {len(finished)} of {len(jobs)} cases. {where}",)
            # To return the rows would let Run All, or a script, go on as if the sweep were whole.
            raise
        return Run(rows(), meta)


def _set_aside(run: Run) -> str:
    try:
        folder = run.save(tempfile.mkdtemp(prefix="labkit-interrupted-"))
    except OSError as error:
        return f"Their rows could not be saved: {error}"
    return f"For their rows: lk.load({str(folder)!r})"


@dataclass(frozen=True)
class Harness:
    executor: Executor = field(default_factory=Executor)
    recorder: Recorder = field(default_factory=Recorder)

    def sweep(self, jobs: Jobs) -> Run:
        return self.recorder.sweep(jobs, self.executor)


_current = Harness()


def current() -> Harness:
    return _current


def install(harness: Harness) -> None:
    """For the whole process, its threads included."""
    global _current
    _current = harness
