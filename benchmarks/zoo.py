"""Every broken kernel of tests/zoo, and its fixed twin, through the whole check. Exits with 1 on any miss.

python benchmarks/zoo.py [--backend host] [--seeds 5] [--jobs 1] [part of a name ...]
"""

import argparse
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from itertools import islice, product
from pathlib import Path
from statistics import mean
from time import perf_counter
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1]))  # the tests are not installed

import labkit as lk
from tests.zoo.faults import FAULTS, TWINS
from tests.zoo.reasons import Twin

SUBJECTS = {str(each): each for each in (*FAULTS, *TWINS)}


class Result(NamedTuple):
    misses: list[str]
    used: float
    seconds: float


def run(job):
    name, seed, backend = job
    subject, start = SUBJECTS[name], perf_counter()
    verdict = subject.check(backend, seed)
    seconds = perf_counter() - start
    if isinstance(subject, Twin):
        return Result([] if verdict else [str(verdict)], verdict.used, seconds)
    return Result(subject.misses(verdict), verdict.used, seconds)


def report(faults, twins, seeds, results):
    """Prints each row as it comes, and returns the misses."""
    misses = []
    tables = {
        "fault | seeds rejected for its own reason | s a check": faults,
        "twin | seeds passed | bound used | s a check": twins,
    }
    for header, subjects in tables.items():
        print(f"\n| {header} |\n|---|{'--:|' * header.count('|')}")
        for subject in subjects:
            own = list(islice(results, seeds))
            cells = [str(subject), f"{sum(not each.misses for each in own)} of {seeds}"]
            if subjects is twins:
                cells.append(f"{max(each.used for each in own):.0%}")
            print(f"| {' | '.join(cells)} | {mean(each.seconds for each in own):.1f} |", flush=True)
            for seed, each in enumerate(own):
                misses += [f"{subject}, seed {seed}: {miss}" for miss in each.misses[:3]]
    return misses


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="only the kernels whose names hold one of these")
    parser.add_argument("--backend", choices=["host", "cuda"], help="by default cuda, if there is a GPU")
    parser.add_argument("--seeds", type=int, default=5, help="how many, from 0")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    options = parser.parse_args()
    if min(options.seeds, options.jobs) < 1:
        parser.error("--seeds and --jobs are 1 or more")
    backend = lk.get_backend(options.backend)
    named = [each for each in FAULTS if any(part in str(each) for part in options.names or [""])]
    faults = [each for each in named if each.runs_on(backend.name)]
    if not faults:
        parser.error(f"no fault with such a name runs on {backend.name}")
    twins = list(dict.fromkeys(each.twin for each in faults))
    jobs = product(map(str, [*faults, *twins]), range(options.seeds), [backend.name])

    print(f"{len(faults)} faults and {len(twins)} twins, on {backend.describe()['device']}")
    # A forked process cannot use its parent's CUDA context.
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        misses = report(faults, twins, options.seeds, pool.map(run, jobs))
    if others := [str(each) for each in named if each not in faults]:
        print(f"\nNot for this back end: {', '.join(others)}")
    print("", *misses or ["No misses."], sep="\n")
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
