"""Time and peak memory of `labkit run` as a sweep grows, and the time of `import labkit`.

python benchmarks/batch_scaling.py [CASES ...]
"""

import statistics
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat
import psutil

SWEEP = """
import labkit as lk
run = lk.sweep("add", shapes=range(1, {cases} + 1), dtypes="f32", peers=[], backend="host", rounds=3)
"""
ROLES = ("command", "notebook", "worker")  # each is the child of the one before


def measure_run(*arguments: str) -> tuple[float, list[float]]:
    """Seconds, and each role's peak resident memory in MB."""
    start, peaks = time.monotonic(), [0.0] * len(ROLES)
    command = psutil.Popen([sys.executable, "-m", "labkit", "run", *arguments], stderr=subprocess.DEVNULL)
    while command.poll() is None:
        with suppress(psutil.NoSuchProcess):
            generation = [command]
            for role in range(len(ROLES)):
                peaks[role] = max([peaks[role], *(process.memory_info().rss / 1e6 for process in generation)])
                generation = [child for process in generation for child in process.children()]
        time.sleep(0.2)
    if command.returncode:
        sys.exit(f"labkit run exited with {command.returncode}.")
    return time.monotonic() - start, peaks


def import_seconds() -> float:
    code = "import time; start = time.perf_counter(); import labkit; print(time.perf_counter() - start)"
    return statistics.median(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(9))


def main() -> None:
    print(f"import labkit: {import_seconds():.3f} s")
    for cases in map(int, sys.argv[1:] or (1_000, 10_000)):
        with TemporaryDirectory() as folder:
            notebook, cell = Path(folder, "many.ipynb"), nbformat.v4.new_code_cell(SWEEP.format(cases=cases))
            nbformat.write(nbformat.v4.new_notebook(cells=[cell]), notebook)
            seconds, peaks = measure_run(str(notebook), "-o", f"{folder}/run")
            resumed, _ = measure_run("--resume", "-o", f"{folder}/run")
        memory = ", ".join(f"{role} {peak:.0f} MB" for role, peak in zip(ROLES, peaks, strict=True))
        print(f"{cases:,} cases: {seconds:.0f} s, resumed in {resumed:.0f} s; {memory}", flush=True)


if __name__ == "__main__":
    main()
