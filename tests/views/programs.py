"""Random functions full of views, as text that NumPy, labkit and PyTorch can each run.

Their inputs are small whole numbers, so every result is exact in any order of summation.
"""

import random
from math import prod
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

import labkit as lk

SIZES = [1, 2, 2, 3, 4, 4, 5, 6, 8, 8, 12, 16, 16, 24, 32, 64]
MOST_ELEMENTS = 20_000
LABKIT = SimpleNamespace(
    **{name: getattr(lk, name) for name in ("concatenate", "stack", "sum", "max", "argmax", "where")},
    transpose=lk.Traced.transpose,
)


class Program(NamedTuple):
    text: str
    shapes: list

    def function(self, library):
        scope = {"m": library}
        exec(self.text, scope)
        return scope["f"]

    def inputs(self, dtype, seed=0):
        rng = np.random.default_rng(seed)
        return [rng.integers(-3, 4, shape).astype(dtype) for shape in self.shapes]


class _Writer:
    def __init__(self, seed, reduces):
        self.rng, self.reduces = random.Random(seed), reduces
        self.shapes, self.lines, self.values = [], [], {}

    def new_input(self, shape):
        name = f"x{len(self.shapes)}"
        self.shapes.append(tuple(shape))
        self.values[name] = np.zeros(shape)
        return name

    def add(self, expression):
        value = np.asarray(eval(expression, {"m": np, **self.values}))
        if value.size > MOST_ELEMENTS or value.ndim > 6:
            raise ValueError("too large")
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {expression}")
        self.values[name] = value
        return name

    def of_shape(self, shape):
        alike = [name for name, x in self.values.items() if x.shape == tuple(shape)]
        return self.rng.choice(alike) if alike and self.rng.random() < 0.7 else self.new_input(shape)

    def one_slice(self, n):
        start, stop = sorted(self.rng.randint(0, n) for _ in "ab")
        step = self.rng.choice([2, 2, 3, 4, -2])
        whole = [":", ":", ":", "::-1", f"::{step}", f"1::{abs(step)}", f":{n // 2}", f"{n // 2}:"]
        return self.rng.choice([*whole, f"{start}:", f"{start}:{stop + 1}", str(min(start, n - 1))])

    def sliced(self, x, shape):
        return f"{x}[{', '.join([*map(self.one_slice, shape), '...'])}]"

    def reshaped(self, x, shape):
        left, sizes = prod(shape), []
        if len(shape) > 1 and self.rng.random() < 0.5:
            at = self.rng.randrange(len(shape) - 1)
            return f"{x}.reshape({(*shape[:at], shape[at] * shape[at + 1], *shape[at + 2 :])})"
        while left > 1 and len(sizes) < 3:
            sizes.append(self.rng.choice([n for n in range(1, 65) if left % n == 0]))
            left //= sizes[-1]
        return f"{x}.reshape({(left, *sizes)})"

    def permuted(self, x, shape):
        return f"m.transpose({x}, {tuple(self.rng.sample(range(len(shape)), len(shape)))})"

    def concatenated(self, x, shape):
        axis = self.rng.choice([len(shape) - 1, self.rng.randrange(len(shape))])
        lengths = [self.rng.choice([shape[axis], *SIZES[:8]]) for _ in range(self.rng.choice([1, 1, 2, 3]))]
        pieces = [x, *(self.of_shape((*shape[:axis], n, *shape[axis + 1 :])) for n in lengths)]
        self.rng.shuffle(pieces)
        return f"m.concatenate([{', '.join(pieces)}], {axis})"

    def rotated(self, x, shape):
        cut = self.rng.choice([shape[-1] // 2, shape[-1] // 4, self.rng.randint(0, shape[-1])])
        return f"{x} + m.concatenate([-{x}[..., {cut}:], {x}[..., :{cut}]], -1)"

    def stacked(self, x, shape):
        pieces = [x, *(self.of_shape(shape) for _ in range(self.rng.choice([1, 1, 2, 3])))]
        return f"m.stack([{', '.join(pieces)}], {self.rng.choice([-1, self.rng.randint(0, len(shape))])})"

    def combined(self, x, shape):
        other = self.of_shape([n if self.rng.random() < 0.7 else 1 for n in shape])
        return self.rng.choice(
            [f"{x} + {other}", f"{other} - {x}", f"{x} * m.where({other} > 0, {other}, -1)"]
        )

    def reduced(self, x, shape):
        axes = self.rng.choice([-1, tuple(sorted(self.rng.sample(range(len(shape)), 1 + (len(shape) > 2))))])
        name = self.rng.choice(["sum", "sum", "max"])
        return self.rng.choice(
            [
                f"m.{name}({x}, {axes})",
                f"{x} - m.{name}({x}, {axes}, keepdims=True)",
                f"m.where(m.argmax({x}, -1, keepdims=True) > 1, {x}, -{x})",
            ]
        )

    def program(self):
        names = [self.new_input([self.rng.choice(SIZES[1:-2]) for _ in range(self.rng.randint(1, 3))])]
        kinds = [self.sliced, self.reshaped, self.permuted, self.concatenated, self.rotated, self.stacked]
        kinds += [self.combined] * 2 + [self.reduced] * (2 * self.reduces)
        for _ in range(self.rng.randint(2, 7)):
            x = names[-1] if self.rng.random() < 0.85 else self.rng.choice(names)
            if self.values[x].size and self.values[x].ndim:
                try:
                    names.append(self.add(self.rng.choice(kinds)(x, self.values[x].shape)))
                except ValueError:
                    continue
        results = [names[-1], *self.rng.sample(names, self.rng.choice([0, 0, 1]))]
        arguments = ", ".join(f"x{i}" for i in range(len(self.shapes)))
        body = "\n    ".join([*self.lines, f"return {', '.join(results)},"])
        return Program(f"def f({arguments}):\n    {body}", self.shapes)


def random_program(seed, reduces=True):
    return _Writer(seed, reduces).program()
