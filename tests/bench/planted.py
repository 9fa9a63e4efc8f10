"""Kernels that are slow on purpose. On a GPU, `python -m tests.bench.planted FOLDER` makes their fixture."""

import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

import labkit as lk
from labkit.bench import ncu

SIZE = 2**26
CASE = f"f32[{SIZE}]"
# The grid, and how the diagnosis must begin.
KERNELS = {
    "at_the_limit": ((SIZE // 1024, 256), None),
    "uncoalesced": ((SIZE // 32 // 256, 256), "has uncoalesced"),
    "reads_twice": ((SIZE // 1024, 256), "reads each byte 2.0 times"),
    "spills": ((SIZE // 128 // 1024, 1024), "spills"),
    "few_blocks": ((32, 1024), "has too few blocks: 32"),
    "arithmetic": ((SIZE // 256, 256), "is bound by arithmetic"),
    "bank_conflicts": ((SIZE // 256, 256), "has bank conflicts"),
}


def launch(kernel, grid, x, *, out):
    kernel[grid](x, out, x.size)


def impls():
    source = Path(__file__).with_suffix(".cuh")
    return {name: partial(launch, lk.Kernel(source, name), grid) for name, (grid, _) in KERNELS.items()}


if __name__ == "__main__":
    with patch.object(ncu, "read_log", wraps=ncu.read_log) as read_log:
        profile = lk.profile(lk.negative, impls(), CASE)
    (profile.save(sys.argv[1]) / "ncu.csv").write_text(read_log.call_args.args[1])
    print(profile)
