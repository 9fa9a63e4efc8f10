"""The planner's thresholds against lower and higher values, on the suites' cases whose plans they change.

Prints Markdown; needs a GPU.
"""

from unittest.mock import patch

import labkit as lk
from labkit.backends.base import Capacity
from labkit.cases.calls import as_op
from labkit.compiler.cutting import Cutter
from labkit.engine.elementwise import thresholds
from labkit.trace.nodes import stand_ins

NEIGHBOURS = {
    "SHIFTED_ROW_BYTES": (100, 1600),
    "TWO_STEP_BYTES": (4, 48),
    "SMALL_BLOCK_BYTES": (32, 128),
    "BUSY_THREADS": (1 << 14, 1 << 22),
    "STRIP_WORK": (1.02, 2),
    "LEAST_PITCH": (4, 64),
    "CACHED_BYTES": (1 << 20, 256 << 20),
    "TILE_THREADS": (1, 1.5),
    "WIDE_TILE_COLUMNS": (256, 16384),
    "SHARED_DEPTH": (2, 256),
}
MOST_CASES = 4


def launch_of(case):
    definition = as_op(case.op).definition
    inputs, params = definition.signature.complete(case.layouts, case.params)
    cutter = Cutter(definition.signature.input_names, Capacity(132, 227 << 10, 8), lk.Tuning())
    cutter.cut(definition.trace(stand_ins(inputs), params), None, True)
    return [stage.launch for stage in cutter.stages]


def slowdown(case, name, value):
    op = as_op(case.op)
    planned_anew = lk.Op(op.definition)

    def changed(*args, out, **params):
        with patch.object(thresholds, name, value):
            planned_anew(*args, out=out, **params)

    run = lk.sweep(op, {"changed": changed, "labkit": op}, cases=[case], rounds=9)
    return lk.compare(run, "changed", "labkit").df.speedup[0] - 1


if __name__ == "__main__":
    cases = [case for case in lk.suite("scoreboard") + lk.suite("random") if case.op != "one_hot"]
    launches = list(map(launch_of, cases))
    print(f"# Thresholds on {lk.get_backend('cuda').describe()['device']}\n")
    print("| Threshold | Value | Plans changed | Change in time |\n|---|--:|--:|---|")
    for name, values in NEIGHBOURS.items():
        for value in values:
            with patch.object(thresholds, name, value):
                changed = [case for case, old in zip(cases, launches, strict=True) if launch_of(case) != old]
            sample = changed[:: len(changed) // MOST_CASES or 1][:MOST_CASES]
            times = ", ".join(f"{case.name} {slowdown(case, name, value):+.1%}" for case in sample)
            print(f"| {name} | {value} | {len(changed)} | {times} |", flush=True)
