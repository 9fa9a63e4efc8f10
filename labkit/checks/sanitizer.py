"""Cases run again under compute-sanitizer, in a process whose arrays each have an allocation of their own."""

import os
import pickle
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import cloudpickle

from labkit.cases.case import Case
from labkit.checks.impl import Impl
from labkit.checks.trial import Failure, Outcome
from labkit.errors import BackendError
from labkit.ops.op import Op

_FINDINGS = 86  # the exit status that the sanitizer is told to use
_MARK = "labkit: case "


def sanitized(op: Op, impl: Impl, cases: Sequence[Case]) -> list[Outcome]:
    """An outcome for each case, or the one failure that stopped a tool."""
    if not cases:
        return []
    with tempfile.TemporaryDirectory(prefix="labkit-") as folder:
        work = Path(folder, "work.pickle")
        work.write_bytes(cloudpickle.dumps((op, impl, cases)))
        for tool in ("memcheck", "racecheck"):
            status, log = _run(tool, work)
            findings = [line[9:].strip() for line in log.splitlines() if line.startswith("=========")][1:]
            if status == 0 and "SUMMARY: 0" in log:
                continue
            if status != _FINDINGS and not re.search(r"SUMMARY: [1-9]", log) or "not supported" in log:
                raise BackendError(f"compute-sanitizer could not run the cases:\n{log[-2000:]}")
            before = re.split(r"========= (?!COMPUTE)", log)[0]
            case = cases[int([0, *re.findall(rf"{_MARK}(\d+)", before)][-1])]
            return [Outcome(case, Failure(case, f"{tool}: {'; '.join(filter(None, findings[:4]))}"))]
    return [Outcome(replace(case, name="sanitized")) for case in cases]


def _run(tool: str, work: Path) -> tuple[int, str]:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    program = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    if not program:
        raise BackendError("compute-sanitizer is not on PATH. It comes with the CUDA toolkit.")
    options = [f"--tool={tool}", f"--error-exitcode={_FINDINGS}", "--show-backtrace=no", "--report-api-errors=no"]
    finished = subprocess.run(
        [program, *options, sys.executable, "-m", __name__, str(work)],
        env={**os.environ, "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    return finished.returncode, finished.stdout


def _main(work: str) -> None:
    from labkit.backends import get_backend
    from labkit.checks.check import run_cases

    backend = get_backend("cuda")
    backend.xp.cuda.set_allocator(None)  # inside a pool's block, a stray access looks valid
    op, impl, cases = pickle.loads(Path(work).read_bytes())
    for number, case in enumerate(cases):
        print(f"{_MARK}{number}", flush=True)
        for outcome in run_cases(op, impl, [case], backend, case.params, guard=0):
            if outcome.failure:
                sys.exit(f"{case.key}: {outcome.failure}")


if __name__ == "__main__":
    _main(sys.argv[1])
