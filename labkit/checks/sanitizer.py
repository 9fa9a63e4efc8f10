"""Cases run again under compute-sanitizer, in a process that gives each array its own allocation."""

import os
import pickle
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import cloudpickle

from labkit.backends import get_backend
from labkit.cases.case import Case
from labkit.checks.checker import Checker
from labkit.checks.impl import Impl
from labkit.checks.outcome import Outcome, failed
from labkit.errors import BackendError
from labkit.graph.op import Op

_FINDINGS = 86  # the exit status that the sanitizer is told to use
_MARK = "labkit: case "


def first_finding(op: Op, impl: Impl, cases: Sequence[Case]) -> Outcome | None:
    """The first case in which memcheck or racecheck finds a fault. None if they are clean."""
    if not cases:
        return None
    with tempfile.TemporaryDirectory(prefix="labkit-") as folder:
        work = Path(folder, "work.pickle")
        work.write_bytes(cloudpickle.dumps((op, impl, cases)))
        for tool in ("memcheck", "racecheck"):
            if finding := read_log(*_run(tool, work)):
                number, text = finding
                return failed(cases[number], f"{tool}: {text}", "sanitizer")
    return None


def read_log(status: int, log: str) -> tuple[int, str] | None:
    """The number of the case that was running at the first finding, and how that finding begins."""
    if status == 0 and "SUMMARY: 0" in log:
        return None
    if "not supported" in log or not (status == _FINDINGS or re.search(r"SUMMARY: [1-9]", log)):
        raise BackendError(f"compute-sanitizer could not run the cases:\n{log[-2000:]}")
    before = re.split(r"========= (?!COMPUTE)", log)[0]
    started = re.findall(rf"{_MARK}(\d+)", before)
    lines = re.findall(r"^========= +(\S.*)", log[len(before) :], re.MULTILINE)
    return int(started[-1]) if started else 0, "; ".join(lines[:3])


def _run(tool: str, work: Path) -> tuple[int, str]:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    program = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    if not program:
        raise BackendError("compute-sanitizer is not on PATH. It comes with the CUDA toolkit.")
    options = [
        f"--tool={tool}",
        f"--error-exitcode={_FINDINGS}",
        "--show-backtrace=no",
        "--report-api-errors=no",
        *(
            ["--padding=4096"] if tool == "memcheck" else []
        ),  # or the end of one array is the start of the next
    ]
    import_path = os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])
    finished = subprocess.run(
        [program, *options, sys.executable, "-m", __name__, str(work)],
        env={**os.environ, "PYTHONPATH": import_path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    return finished.returncode, finished.stdout


def _main(work: str) -> None:
    backend = get_backend("cuda")
    backend.xp.cuda.set_allocator(None)  # inside a pool's block, a stray access looks valid
    op, impl, cases = pickle.loads(Path(work).read_bytes())
    for number, case in enumerate(cases):
        print(f"{_MARK}{number}", flush=True)
        outcome = Checker(op, impl, backend, case.params, guard=0).run(case)
        if outcome and outcome.failure:
            sys.exit(f"{case.key}: {outcome.failure}")


if __name__ == "__main__":
    _main(sys.argv[1])
