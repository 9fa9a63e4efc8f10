"""What an input may hold: `values=`, unique indices and offsets."""

import inspect
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from labkit import dtypes
from labkit.dtypes import DType
from labkit.layout import Layout, Shape
from labkit.spec.signature import Operand

CONSTRAINTS = ("positive", "nonnegative", "finite")


def require_mapping(values: Any) -> None:
    if not isinstance(values, Mapping):
        raise TypeError(f"values maps inputs to constraints, as in {{'x': 'finite'}}, not {values!r}.")


@np.errstate(invalid="ignore")
def meets(array: np.ndarray, constraint: str) -> np.ndarray:
    """For each element."""
    in_range = array.real > 0 if constraint == "positive" else array.real >= 0
    return np.isfinite(array) & (in_range | (constraint == "finite"))


def named_by(operand: Operand) -> list[str]:
    """The sizes, parameters and inputs that its function takes after (rng, shape)."""
    with suppress(ValueError):  # compiled code has no signature
        if callable(operand.values):
            rest = list(inspect.signature(operand.values).parameters.values())[2:]
            named = (p for p in rest if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
            return [p.name for p in named if p.default is p.empty]
    return []


def is_structured(operand: Operand) -> bool:
    return operand.is_unique or operand.is_offsets or bool(named_by(operand))


def structured_inputs(operands: Iterable[Operand]) -> set[str]:
    """The names of those that cannot be changed once they are drawn, and of all that they are drawn from."""
    return {name for x in operands if is_structured(x) for name in (x.name, *named_by(x))}


def largest_value(dtype: DType | None) -> int:
    return int(np.iinfo(dtypes.INT64 if dtype is None else dtype).max)


def require_drawable(operand: Operand, layout: Layout, domain: int) -> None:
    name, largest = operand.name, largest_value(layout.dtype)
    if operand.is_offsets:
        if layout.size < 1 + bool(domain) or domain > largest:
            raise ValueError(f"{name} cannot ascend from 0 to {domain} in {layout.size} of {layout.dtype}.")
    elif domain < 1 and layout.size:
        raise ValueError(f"{name} has nothing to index.")
    elif operand.is_unique and layout.size > (count := min(domain, largest + 1)):
        raise ValueError(f"{name} has {layout.size} elements, but only {count} unique indices exist.")


def own_values(
    rng: np.random.Generator, operand: Operand, shape: Shape, known: Mapping[str, Any]
) -> np.ndarray:
    """What its function gives. `known` are the sizes, the parameters and the earlier inputs."""
    assert callable(operand.values)
    arguments = {name: _widened(known[name]) for name in named_by(operand)}
    made = np.asarray(operand.values(rng, shape, **arguments))
    if made.shape != shape:
        raise TypeError(f"The values of {operand.name} must have the shape {shape}, not {made.shape}.")
    return made


def _widened(value: Any) -> Any:
    """A copy, which the function may write to."""
    if not isinstance(value, np.ndarray):
        return value
    return value.astype(dtypes.FLOAT64 if value.dtype in dtypes.FLOATS else value.dtype)


def even_offsets(count: int, total: int) -> np.ndarray:
    return np.arange(count) * total // max(count - 1, 1)


def uneven_offsets(rng: np.random.Generator, count: int, total: int) -> np.ndarray:
    """Of three segments or more, at least one is empty."""
    if not (segments := count - 1):
        return np.zeros(1, int)
    shares = rng.lognormal(0, 1.5, segments)
    empty = max(segments // 6, segments > 2 or (segments == 2 and rng.random() < 0.25))
    shares[rng.choice(segments, int(empty), replace=False)] = 0
    return np.concatenate([[0], rng.multinomial(total, shares / shares.sum()).cumsum()])
