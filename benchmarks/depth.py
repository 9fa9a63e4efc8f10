"""Does the tolerance stay tight with depth? PyTorch's networks must pass, and wrong results must not.

python benchmarks/depth.py [--width 1024] [--seeds 5] [--jobs 1] [part of a name ...]
"""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))  # the tests are not installed

import labkit as lk
from tests.checks import networks

NETWORKS = {f"MLP of {n}": (networks.mlp, n) for n in range(1, 13)} | {
    "Transformer block": (networks.block, 6)
}
DTYPES = ("float32", "bfloat16")
VALUES = ("whole range", "signed", "plain", "constant", "offset", "tied")  # the first is normal
FACTORS = {"PyTorch": 1, "10% high": 1.1, "zeros": 0}


def scaled(network, factor, x, w):
    import torch

    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    return networks.in_torch(network, x, w) * factor


def cell(options, job):
    """The most that PyTorch uses on any values, or the least that a wrong result needs on normal ones."""
    name, dtype, label = job
    (network, matrices), width, factor = NETWORKS[name], options.width, FACTORS[label]
    op = networks.declare(network, matrices, width)
    impl = lk.impl(partial(scaled, network, factor), arrays="torch")
    text, kinds = (
        f"{dtype}[64x{width}]; {dtype}[{matrices}x{width}x{width}]",
        VALUES if factor == 1 else VALUES[:1],
    )
    verdicts = [
        lk.check(op, impl, cases=[lk.Case(text, values=values, seed=seed) for values in kinds])
        for seed in range(options.seeds)
    ]
    if factor == 1:
        return f"{max(each.used for each in verdicts):.2f}", all(verdicts)
    return f"{min(each.used for each in verdicts):.3g}", all(each.failures for each in verdicts)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="only the networks whose names hold one of these")
    for name, default in (("width", 1024), ("seeds", 5), ("jobs", 1)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options, columns = parser.parse_args(), list(product(DTYPES, FACTORS))
    names = [name for name in NETWORKS if any(part in name for part in options.names or [""])]
    print(f"Share of the bound used at width {options.width}, on {lk.get_backend().describe()['device']}\n")
    print(f"| Network | {' | '.join(map(', '.join, columns))} |\n|---|{'--:|' * len(columns)}")
    misses = 0
    with ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool:
        cells = pool.map(partial(cell, options), [(name, *column) for name in names for column in columns])
        for name in names:
            row = [next(cells) for _ in columns]
            misses += sum(not is_right for _, is_right in row)
            print(
                f"| {name} | {' | '.join(x if is_right else f'{x} MISS' for x, is_right in row)} |",
                flush=True,
            )
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
