"""Cases run again under compute-sanitizer, in a process that gives each array its own allocation."""

import re
import sys
from collections.abc import Sequence

from labkit.api.op import Op
from labkit.backends import get_backend
from labkit.backends.cuda.toolkit import toolkit_program
from labkit.cases.case import Case
from labkit.checks.checker import Checker
from labkit.checks.outcome import Failure
from labkit.errors import BackendError
from labkit.harness import ambient
from labkit.impls.impl import Impl

_FINDINGS = 86  # the exit status that the sanitizer is told to use
_MARK = "labkit: case "
# Inside a pool's block, a stray access looks valid. These must be set before the impl's library is loaded.
_WITHOUT_POOLS = (
    "--unset=PYTORCH_CUDA_ALLOC_CONF",  # either may choose an allocator that has a pool of its own
    "--unset=PYTORCH_ALLOC_CONF",
    "PYTORCH_NO_CUDA_MEMORY_CACHING=1",
    "XLA_PYTHON_CLIENT_ALLOCATOR=platform",
)


def first_finding(op: Op, impl: Impl, cases: Sequence[Case]) -> Failure | None:
    """In the first case in which memcheck or racecheck finds a fault. None if they are clean."""
    if not cases:
        return None
    for tool in ("memcheck", "racecheck"):
        status, log = ambient.current().executor.call_under(_command(tool), _run_cases, op, impl, cases)
        if finding := read_log(status, log):
            number, text = finding
            return Failure(cases[number], f"{tool}: {text}", traits={"sanitizer"})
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


def _command(tool: str) -> list[str]:
    options = [
        f"--tool={tool}",
        f"--error-exitcode={_FINDINGS}",
        "--show-backtrace=no",
        "--report-api-errors=no",
    ]
    if tool == "memcheck":
        options.append("--padding=4096")  # or the end of one array is the start of the next
    return ["env", *_WITHOUT_POOLS, toolkit_program("compute-sanitizer"), *options]


def _run_cases(op: Op, impl: Impl, cases: Sequence[Case]) -> None:
    backend = get_backend("cuda")
    backend.xp.cuda.set_allocator(None)  # CuPy's pool too
    for number, case in enumerate(cases):
        print(f"{_MARK}{number}", flush=True)
        for outcome in Checker(op, impl, backend, case.params, guard=0).run_all([case]):
            if outcome.failure:
                sys.exit(f"{case.key}: {outcome.failure}")
