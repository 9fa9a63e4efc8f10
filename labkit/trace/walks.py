"""Walks over a traced graph."""

from collections.abc import Container, Iterator, Sequence

from labkit.layout import Shape
from labkit.trace.nodes import Traced


def nodes_under(roots: Sequence[Traced], ends: Container[int] = ()) -> list[Traced]:
    """The roots and all that they are made of, each once. Nodes whose ids are in `ends` are left out."""
    found: dict[int, Traced] = {}
    waiting = list(roots)
    while waiting:
        node = waiting.pop()
        if id(node) not in found and id(node) not in ends:
            found[id(node)] = node
            waiting += node.made_of()
    return list(found.values())


def placed_nodes(roots: Sequence[Traced]) -> Iterator[tuple[Traced, Shape]]:
    """The nodes as far as any reduction, each once for every way in which its axes lie in the results."""
    waiting, seen = [(root, tuple(range(root.ndim))) for root in roots], set()
    while waiting:
        node, axes = waiting.pop()
        if (id(node), axes) not in seen:
            seen.add((id(node), axes))
            waiting += node.placements(axes)
            yield node, axes
