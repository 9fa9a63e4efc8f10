"""Finds the solutions in a folder, and the problem of each."""

import os
import re
from pathlib import Path
from typing import NamedTuple

PROBLEM = "problem.py"

_OF_A_RUN = re.compile(r"level_(\d+)_problem_(\d+)_.*")
_IN_A_CHECKOUT = re.compile(r"level(\d+)/(\d+)_.*")


class Pair(NamedTuple):
    name: str
    problem: Path | None  # None if there is none to be found
    solution: Path


def problems_in(checkout: Path) -> dict[tuple[int, int], Path]:
    """By level and number. `checkout` is the repository, its folder of levels, or one level."""
    patterns = ("*.py", "level*/*.py", "KernelBench/level*/*.py")
    files = (file for pattern in patterns for file in checkout.resolve().glob(pattern))
    named = ((_IN_A_CHECKOUT.fullmatch(f"{file.parent.name}/{file.name}"), file) for file in files)
    return {(int(found[1]), int(found[2])): file for found, file in named if found}


def pairs_of(solutions: str | os.PathLike[str], problems: str | os.PathLike[str] | None) -> list[Pair]:
    """`solutions` is a file or a folder. `problems` is the one problem of them all, or a checkout."""
    root, given = _existing(solutions), _existing(problems) if problems else None
    numbered = problems_in(given) if given and given.is_dir() else {}
    if given and given.is_dir() and not numbered:
        raise ValueError(f"{given} holds no problems, such as level1/1_Square_matrix_multiplication_.py.")

    def problem_of(file: Path) -> Path | None:
        if given and numbered:
            found = _OF_A_RUN.fullmatch(file.name)
            return numbered.get((int(found[1]), int(found[2]))) if found else None
        return given or next(file.parent.glob(PROBLEM), None)

    if root.is_file():
        return [Pair(root.name, problem_of(root), root)]
    files = [
        file
        for file in sorted(root.rglob("*.py"), key=_in_order)
        if file.name != PROBLEM and file != given
        if not any(part.startswith((".", "__")) for part in file.relative_to(root).parts)
    ]
    if not files:
        raise ValueError(f"{root} holds no solution: no .py file other than {PROBLEM}.")
    return [Pair(str(file.relative_to(root)), problem_of(file), file) for file in files]


def _existing(path: str | os.PathLike[str]) -> Path:
    return Path(path).expanduser().resolve(strict=True)


def _in_order(file: Path) -> list[str]:
    """So that 2 comes before 10."""
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", str(file))]
