"""Named sets of cases: the scoreboard, shapes from real models, reductions, gradients, and random ones."""

import csv
from dataclasses import replace
from math import prod
from pathlib import Path

from labkit.bench.suites.layers import layer_cases
from labkit.bench.suites.random_elementwise import random_cases
from labkit.bench.suites.random_reductions import random_reductions
from labkit.cases.calls import as_op, infer
from labkit.cases.case import ArraySpec, Case
from labkit.cases.spelling import parse_value
from labkit.errors import unknown_name

_NAMES = ("scoreboard", "models", "random", "reductions", "few_rows", "random_reductions", "gradients")


def suite(name: str, *, seed: int = 0, largest: int | None = None) -> list[Case]:
    """The cases of the suite of that `name`, for `sweep(cases=...)`.

    Elementwise: "scoreboard", "models", "random". Reducing: "reductions", "few_rows", "random_reductions".
    Backward passes: "gradients". Whole layers, from their PyTorch source: "layers".
    `seed` draws a random suite. `largest` shrinks each case to about that many elements, for the host.
    """
    if name == "layers":
        return layer_cases(largest)
    if name not in _NAMES:
        raise unknown_name("suite", name, (*_NAMES, "layers"))
    if name.startswith("random"):
        cases = random_cases(seed) if name == "random" else random_reductions(seed)
    else:
        with Path(__file__).with_suffix(".csv").open(newline="") as lines:
            rows = [row for row in csv.DictReader(lines) if row["suite"] == name]
        cases = [
            Case(row["operands"], parse_value(row["params"] or {}), row["op"], name=row["name"])
            for row in rows
        ]
    return [replace(_shrunk(case, largest) if largest else case, suite=name) for case in cases]


def _shrunk(case: Case, largest: int) -> Case:
    """Every size above a cap becomes the cap, so that operands still broadcast."""
    cap = max(n for x in case.arrays for n in (2, *x.shape))
    call = infer(as_op(case.op), case)
    widest = max((x.shape for x in case.arrays), key=prod)
    shape = widest if call.by_rows else call.outputs[0].shape or ()
    new_axes = [] if call.by_rows else call.added_axes
    added = min(prod(shape[axis] for axis in new_axes), largest)

    def elements() -> int:
        return added * prod(min(size, cap) for axis, size in enumerate(shape) if axis not in new_axes)

    while cap > 2 and elements() > largest:
        cap = cap * 3 // 4
    operands = [
        x._replace(shape=tuple(min(n, cap) for n in x.shape)) if isinstance(x, ArraySpec) else x
        for x in case.operands
    ]
    return replace(case, operands=operands)
