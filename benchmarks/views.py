"""A random suite of views in `fuse`: each case against CuPy's result, and its percent of copy speed.

python benchmarks/views.py [--seed 0] [--cases 60]
"""

import argparse
import random
from collections.abc import Callable, Iterator
from math import prod
from statistics import geometric_mean, median
from typing import Any, NamedTuple

import numpy as np

import labkit as lk
from labkit.bench.timer import back_to_back, copy_gbps

ELEMENT_BYTES = 250e6  # of the first input
DTYPES = ["float16", "float16", "float16", "float32", "float32", "float64", "int8"]


class Case(NamedTuple):
    kind: str
    text: str  # of x and y, with m for the library
    shapes: list[tuple[int, ...]]
    dtype: str

    def function(self, library: Any) -> Callable[..., Any]:
        return eval(f"lambda {', '.join('xy'[: len(self.shapes)])}: {self.text}", {"m": library})


def _length(rng: random.Random, least: int = 8, most: int = 8192) -> int:
    """Half are round, as a model's are."""
    length = int(least * (most / least) ** rng.random())
    return length if rng.random() < 0.5 else max(8, length // 8 * 8)


def _kinds(rng: random.Random) -> Iterator[tuple[str, str, list[tuple[int, ...]]]]:
    """Each with its shapes, less the leading dimension."""
    d, e, h = _length(rng, 32), _length(rng, 32), rng.randint(2, 40)
    a, b = sorted(rng.sample(range(d // 4), 2))
    short, group = rng.randint(2, 12), rng.choice([16, 32, 64, 128])
    yield "slices", f"x[:, {a}:{d - b}] + y[:, {b}:{d - a}]", [(d,), (d,)]
    yield "difference", rng.choice(["x[1:] - x[:-1]", "x[:, 1:] - x[:, :-1]"]), [(d,)]
    yield "halves", f"x[:, :{d}] * x[:, {d}:]", [(2 * d,)]
    yield "pairs", "x[:, ::2] - x[:, 1::2]", [(2 * d,)]
    yield "every other row", "x[::2] + y[1::2]", [(4 * d,), (4 * d,)]
    yield "flip", rng.choice(["x[::-1] + y", "x[:, ::-1] + y", "x[::-1, ::-1] + y"]), [(d,), (d,)]
    order = rng.choice([(1, 0, 2), (0, 2, 1), (2, 1, 0)])
    yield "permutation", f"-x.transpose{order}", [(_length(rng, 16, 256), _length(rng, 32, 512))]
    yield "heads", f"(x + y).reshape(-1, {h}, {group}).transpose(1, 0, 2)", [(h * group,)] * 2
    yield "rows after rows", "m.concatenate([x, -y[1:]], 0)", [(d,), (d,)]
    yield "side by side", "m.concatenate([x, -y], 1)", [(d,), (e,)]
    yield "narrow, side by side", "m.concatenate([x, -y], 1)", [(short,), (rng.randint(1, 12),)]
    yield "roll", f"m.concatenate([x[:, {a + 1}:], x[:, :{a + 1}]], 1)", [(d,)]
    yield "rotation", f"y + m.concatenate([-x[:, {d}:], x[:, :{d}]], 1)", [(2 * d,)] * 2
    yield "stack", f"m.stack([x + y, x - y], {rng.choice([0, 1, 2])})", [(d,), (d,)]
    yield "stack of three", f"m.stack([x, y, x + y], {rng.choice([0, 1, 2])})", [(d,), (d,)]
    yield "groups", f"m.max(x.reshape(x.shape[0], -1, {group}), -1)", [(h * group,)]
    blocks = f"x[: x.shape[0] // {group} * {group}].reshape(-1, {group}, {h}, {group})"
    yield "blocks", f"{blocks} - m.max({blocks}, (1, 3), keepdims=True)", [(h * group,)]


def random_cases(seed: int, count: int) -> Iterator[Case]:
    rng = random.Random(seed)
    for number in range(count):
        kinds = list(_kinds(rng))
        (kind, text, shapes), dtype = kinds[number % len(kinds)], rng.choice(DTYPES)
        rows = int(ELEMENT_BYTES / np.dtype(dtype).itemsize / max(map(prod, shapes))) // 2 * 2
        yield Case(kind, text, [(rows, *shape) for shape in shapes], dtype)


def percent_of_copy(case: Case) -> float:
    """Raises unless the result is CuPy's, bit for bit."""
    backend, op = lk.get_backend("cuda"), lk.fuse(case.function(lk))
    cupy = backend.xp
    arrays = [cupy.random.randint(-50, 50, shape, "int8").astype(case.dtype) for shape in case.shapes]
    call = op.prepare(*arrays)
    if not cupy.array_equal(call(), case.function(cupy)(*arrays)):
        raise AssertionError(f"wrong: {case}")
    layouts = [lk.Layout(x.dtype, x.shape, tuple(s // x.itemsize for s in x.strides)) for x in arrays]
    moved = op.contract({}).infer(layouts, {}).nbytes
    microseconds = median(back_to_back(backend, [call] * 25)[0] / 25 for _ in range(5))
    return 100 * moved / microseconds / 1e3 / copy_gbps("cuda", 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=int, default=102)
    options, percents = parser.parse_args(), []
    for case in random_cases(options.seed, options.cases):
        percents.append(percent_of_copy(case))
        print(f"{percents[-1]:5.1f}  {case.kind:<20} {case.dtype:<8} {case.shapes}  {case.text}", flush=True)
    print(f"{lk.get_backend('cuda').describe()['device']}: all {len(percents)} are right.")
    print(f"{sum(x >= 80 for x in percents)} reach 80. The geometric mean is {geometric_mean(percents):.1f}.")


if __name__ == "__main__":
    main()
