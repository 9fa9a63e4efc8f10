"""Bounds through matrix products and the like."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import permutations
from math import prod
from typing import Any

import numpy as np

from labkit.numerics.bounds.bounded import Arithmetic, Bounded, cannot_follow, rule
from labkit.numerics.bounds.elementwise import is_zero
from labkit.numerics.bounds.narrow import cut, narrowly_summed
from labkit.numerics.bounds.sums import finite_sizes, summed, unordered_loss
from labkit.numerics.device import as_array


def contracted(
    arithmetic: Arithmetic, function: Callable[..., Any], given: Sequence[Any], count: Any = None
) -> Bounded:
    """`function` sums `count` products, each of one element of every operand."""
    operands = [arithmetic.wrap(x) for x in given]
    is_float = any(x.is_float for x in operands)
    multiplies = is_float and len(operands) > 1
    if multiplies:
        operands = list(map(cut, operands))
        for _ in operands[2:]:  # each further product has an earlier one for an operand
            operands[0] = cut(operands[0])
    value = as_array(function(*(x.value for x in operands)))
    if not is_float and all(x.is_exact for x in operands):
        return arithmetic.exact(value)
    arithmetic.has_product |= arithmetic.sums > 0 or not all(x.is_exact for x in operands)
    sizes = [finite_sizes(x.value) for x in operands]
    ones = [np.broadcast_to(np.ones_like(x, shape=()), x.shape) for x in sizes]
    inherited = np.zeros(())
    reaches: list[np.ndarray] = []
    share = 0.0  # of each term, by which the inputs among its factors may be off
    for i, x in enumerate(operands):
        if _has_relative_slack(x, sizes[i]):  # which saves a product
            share += arithmetic.eps * (1 + share)
            reaches.append(sizes[i])
            continue
        slack = x.slack
        if (unknown := np.isinf(slack)).any():  # apart, since 0 times inf is NaN
            inherited = inherited + np.where(function(*ones[:i], 1.0 * unknown, *ones[i + 1 :]), np.inf, 0)
            slack = np.where(unknown, 0, slack)
        if slack.any():
            inherited = inherited + function(*reaches, slack, *sizes[i + 1 :])
        reaches.append(sizes[i] + slack)
    if np.isnan(value).any():  # a kernel may skip a term that an exact 0 weights
        for i, j in permutations(range(len(operands)), 2):
            factors = list(ones)
            factors[i], factors[j] = 1.0 * is_zero(operands[i]), 1.0 * ~np.isfinite(operands[j].value)
            inherited = inherited + np.where(function(*factors), np.inf, 0)
    if not is_float:
        return Bounded(arithmetic, value, inherited)
    size, count = function(*sizes), function(*ones) if count is None else count
    flushed = np.minimum(size, count * arithmetic.tiny)
    inherited = inherited * (1 + share) + size * share
    if multiplies:
        arithmetic.longest_product = max(arithmetic.longest_product, int(as_array(count).max(initial=0)))
        narrow = narrowly_summed(arithmetic, function, [x.value for x in operands], value, size, count)
        if narrow is not None:
            value, inherited = narrow.value, inherited + narrow.bound
    return summed(
        arithmetic, value, size, inherited, unordered_loss(arithmetic, value, size, count) + flushed
    )


def _has_relative_slack(x: Bounded, size: np.ndarray) -> bool:
    """An input, none of whose elements is so small that flushing it would matter."""
    least = x.arithmetic.tiny / x.arithmetic.eps**2
    return x.is_float and not x.has_slack and x.is_exact and not ((size < least) & (size > 0)).any()


@rule(np.matmul)
def _matmul(arithmetic: Arithmetic, a: Any, b: Any) -> Bounded:
    return contracted(arithmetic, np.matmul, [a, b], np.shape(a)[-1])


@rule("sum of products")
def _sum_of_products(arithmetic: Arithmetic, x: Bounded, axes: tuple[int, ...], keepdims: bool) -> Bounded:
    """A matrix product that is written by broadcasting."""
    count = prod(x.shape[axis] for axis in axes)
    return contracted(arithmetic, lambda a, b: (a * b).sum(axes, keepdims=keepdims), x.factors, count)


@rule(np.einsum)
def _einsum(arithmetic: Arithmetic, subscripts: Any, *operands: Any, optimize: Any = True) -> Bounded:
    if not isinstance(subscripts, str):
        cannot_follow("np.einsum with lists of subscripts", "Give them as text.")
    return contracted(arithmetic, partial(np.einsum, subscripts, optimize=True), operands)


def _bilinear(
    function: Callable[..., Any], arithmetic: Arithmetic, a: Any, b: Any, *args: Any, **keywords: Any
) -> Bounded:
    if "out" in keywords:
        cannot_follow(f"np.{function.__name__} with out=")
    return contracted(arithmetic, lambda x, y: function(x, y, *args, **keywords), [a, b])


for _function in (np.dot, np.vdot, np.vecdot, np.inner, np.outer, np.tensordot, np.convolve, np.correlate):
    rule(_function)(partial(_bilinear, _function))
