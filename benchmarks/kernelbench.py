"""Does labkit take KernelBench's problems, pass their own Model, and fail a copy that is slightly off?

    python benchmarks/kernelbench.py path/to/KernelBench --jobs 8

Each problem adds a line to --results, and those that it already holds are skipped.
"""

import argparse
import json
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import labkit as lk
from labkit.batch.kernelbench.pairs import problems_in
from labkit.harness.worker import Fault, Worker
from labkit.text.table import Table, figure

TARGET = 95  # of each level
SAME = b"\n\nModelNew = Model\n"
OFF = b"""

class ModelNew(Model):
    def forward(self, *args):
        result = super().forward(*args)
        return result * 1.01 if result.is_floating_point() else result + 1
"""


def measured(problem: Path, backend: str | None) -> dict[str, Any]:
    """In a worker."""
    with tempfile.TemporaryDirectory() as folder:
        same, off = Path(folder, "same.py"), Path(folder, "off.py")
        same.write_bytes(problem.read_bytes() + SAME)
        off.write_bytes(problem.read_bytes() + OFF)
        try:
            op, mine = lk.kernelbench(problem, same)
        except Exception as error:
            return {"taken": False, "cause": f"{type(error).__name__}: {error}"}
        verdict = lk.check(op, mine, backend=backend)
        found = {"taken": True, "passes": verdict.ok, "at_own_shapes": verdict.right_at_examples}
        if not verdict.ok:
            causes = [f"{each.case.key}: {each}" for each in verdict.failures[:1]] or verdict.doubts
            return found | {"cause": causes[0], "verdict": str(verdict)}
        # A case that fails alone fails the whole check too.
        _, wrong = lk.kernelbench(problem, off)
        for case in (each.case for each in verdict.outcomes[::-1] if each.passed):
            if any(x.index is not None for x in lk.check(op, wrong, cases=case, backend=backend).failures):
                return found | {"copy_fails": True}
        return found | {"copy_fails": False, "cause": "THE COPY THAT IS OFF PASSES"}


def in_worker(level: int, number: int, problem: Path, options: argparse.Namespace) -> dict[str, Any]:
    worker, start = Worker(), time.monotonic()
    try:
        found = worker.call(measured, problem, options.backend, timeout=options.timeout)
    except Fault as fault:
        found = {"cause": f"{fault.status}: {fault.detail}"}
    finally:
        worker.stop()
    seconds = round(time.monotonic() - start, 1)
    return {"level": level, "number": number, "problem": problem.stem, **found, "seconds": seconds}


def summarise(lines: list[dict[str, Any]]) -> None:
    for level in sorted({line["level"] for line in lines}):
        own = [line for line in lines if line["level"] == level]
        keys = ("taken", "passes", "at_own_shapes", "copy_fails")
        taken, passes, shown, fails = (sum(bool(line.get(key)) for line in own) for key in keys)
        print(
            f"Level {level}, of {len(own)}: {taken} taken, {passes} pass (target {TARGET}), "
            f"{shown} shown at their own shapes, {fails} of the {passes} copies that are off fail. "
            f"{sum(line['seconds'] for line in own):,.0f} s."
        )
    rows = [
        [f"{line['level']}/{line['problem'][:40]}", figure(line["seconds"]), line["cause"].splitlines()[0]]
        for line in sorted(lines, key=lambda line: (line["level"], line["number"]))
        if "cause" in line
    ]
    print(Table(["problem", "seconds", "cause"], rows).to_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--levels", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--only", nargs="+", help="numbers, or levels and numbers, as in 12 2/30")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--backend", choices=["cuda", "host"])
    parser.add_argument("--timeout", type=float, default=900, help="seconds for each problem")
    parser.add_argument("--results", type=Path, default=Path("kernelbench.jsonl"))
    options = parser.parse_args()
    chosen = {
        (level, number): problem
        for (level, number), problem in sorted(problems_in(options.checkout).items())
        if level in options.levels
        if not options.only or {str(number), f"{level}/{number}"} & set(options.only)
    }
    if not chosen:
        parser.error(f"{options.checkout} holds none of these problems.")
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ.setdefault(name, str(max((os.cpu_count() or 1) // options.jobs, 1)))

    with options.results.open("a+") as results:
        results.seek(0)
        done = {(line["level"], line["number"]): line for line in map(json.loads, results)}
        pool = ThreadPoolExecutor(options.jobs)
        pending = [pool.submit(in_worker, *key, chosen[key], options) for key in chosen if key not in done]
        try:
            for line in (each.result() for each in as_completed(pending)):
                done[line["level"], line["number"]] = line
                print(json.dumps(line), file=results, flush=True)
                outcome = line.get("cause", "ok").splitlines()[0][:200]
                print(f"{line['level']}/{line['problem']}: {line['seconds']} s, {outcome}", flush=True)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
    summarise([done[key] for key in chosen])


if __name__ == "__main__":
    main()
