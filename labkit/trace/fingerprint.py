"""A graph as a value, which is equal for two traces that compute the same."""

from collections.abc import Sequence
from typing import Any

from labkit.trace.exact import exact
from labkit.trace.formula import Formula
from labkit.trace.nodes import Scalar, Traced


def fingerprint(inputs: Sequence[Traced], roots: Sequence[Traced]) -> object:
    numbers = {id(x): number for number, x in enumerate(inputs)}
    steps: list[object] = []

    def describe(part: Any) -> object:
        if isinstance(part, Traced):
            if id(part) not in numbers:
                steps.append((type(part), *map(describe, _parts(part))))
                numbers[id(part)] = len(numbers)
            return numbers[id(part)]
        if isinstance(part, Formula):  # which the function may declare anew at each trace
            return part.expression, part.header
        return tuple(map(describe, part)) if type(part) is tuple else exact(part)

    return describe(tuple(roots)), tuple(steps)


def _parts(node: Traced) -> list[Any]:
    if isinstance(node, Scalar):
        return [node.function, node.sources] if node.sources else [node.given]
    return [part for name, part in vars(node).items() if name != "step"]
