"""A graph as a value, which is equal for two traces that compute the same."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any

from labkit.trace.exact import exact
from labkit.trace.formula import Formula
from labkit.trace.nodes import Scalar, Traced


def fingerprint(
    inputs: Sequence[Traced], roots: Sequence[Traced], resized: Callable[[int], int] = int
) -> object:
    """`resized` is applied to every size and stride."""
    numbers = {id(x): number for number, x in enumerate(inputs)}
    steps: list[object] = []

    def describe(part: Any) -> object:
        if isinstance(part, Traced):
            if id(part) not in numbers:
                steps.append((type(part), *map(describe, _parts(part, resized))))
                numbers[id(part)] = len(numbers)
            return numbers[id(part)]
        if isinstance(part, Formula):  # which the function may declare anew at each trace
            return part.expression, part.header
        return tuple(map(describe, part)) if type(part) is tuple else exact(part)

    return describe(tuple(roots)), tuple(steps)


def _parts(node: Traced, resized: Callable[[int], int]) -> list[Any]:
    if isinstance(node, Scalar):
        return [node.function, node.sources] if node.sources else [node.given]
    parts = {
        field.name: getattr(node, field.name) for field in fields(node) if field.name not in ("step", "call")
    }
    return [tuple(map(resized, x)) if name in ("shape", "strides") else x for name, x in parts.items()]
