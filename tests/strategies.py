"""Hypothesis strategies for shapes and views."""

import os
from math import prod

import numpy as np
from hypothesis import HealthCheck, Phase, given, settings, strategies as st

from tests.numpy_rules import random_values

GPU_FACTOR = 5  # there the tests run in many processes
MORE = int(os.environ.get("LABKIT_TEST_EXAMPLES", "1"))  # times as many, for a longer search


def for_examples(backend, count):
    """A decorator that runs a function of `draw` at once, on the same examples every time."""

    def decorate(function):
        @settings(
            max_examples=count * MORE * (GPU_FACTOR if backend.name == "cuda" else 1),
            derandomize=True,
            database=None,
            deadline=None,
            phases=[Phase.generate],  # every step of shrinking would compile a kernel
            suppress_health_check=list(HealthCheck),
        )
        @given(st.data())
        def test(data):
            function(data.draw)

        with np.printoptions(threshold=8, edgeitems=1):  # a failure lists every array that was drawn
            test()

    return decorate


@st.composite
def shapes(draw, most=6000):
    shape = []
    for _ in range(draw(st.sampled_from([2, 1, 3, 2, 3, 4, 5, 6, 0]))):
        size = draw(st.sampled_from([5, 16, 3, 2, 1, 8, 7, 33, 64, 4, 129, 1031]))
        shape.append(size if prod(shape) * size <= most else 1)
    if shape and draw(st.sampled_from([False] * 19 + [True])):
        shape[draw(st.integers(0, len(shape) - 1))] = 0
    return tuple(shape)


@st.composite
def parts_of(draw, shape):
    """A shape that broadcasts to `shape`."""
    if draw(st.booleans()):
        return shape
    return tuple(1 if draw(st.booleans()) else n for n in shape[draw(st.integers(0, len(shape))) :])


@st.composite
def views(draw, shape, dtype, writable=False):
    """Random values at any offset, with axes permuted, stepped, reversed, cropped or repeated."""
    rank = len(shape)
    order = draw(st.permutations(range(rank))) if draw(st.booleans()) else list(range(rank))
    choices = [1, 1, 1, -1, 2, -3] + ([] if writable else [0])
    rough = draw(st.booleans())
    steps = [draw(st.sampled_from(choices)) if rough else 1 for _ in shape]
    strides, length = [0] * rank, 1
    for axis in reversed(order):
        strides[axis] = length * steps[axis]
        length *= max(1, shape[axis] * abs(steps[axis])) + (draw(st.sampled_from([0, 1, 8])) if rough else 0)
        length = min(length, 1 + sum(abs(s) * max(n, 1) for s, n in zip(strides, shape, strict=True)) + 8)
    skip = draw(st.sampled_from([0, 0, 1, 3, 4]))
    first = skip - sum(s * max(n - 1, 0) for s, n in zip(strides, shape, strict=True) if s < 0)
    buffer = random_values(draw(st.integers(0, 2**16)), skip + length + 1, dtype)
    size = dtype.itemsize
    return np.ndarray(shape, dtype, buffer.view(np.uint8), first * size, [s * size for s in strides])


@st.composite
def axes_of(draw, rank, several=True):
    """An `axis` argument."""
    kind = draw(st.sampled_from(["one", "one", "all", *["several"] * several]))
    if kind == "all" or not rank:
        return None
    axes = draw(st.permutations(range(-rank, 0)))
    return axes[0] if kind == "one" else tuple(axis + rank for axis in axes[: draw(st.integers(0, rank))])
