"""A frame: the shape that one reduction kernel walks, and the axes that it reduces. What fits into it?"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeAlias

from labkit.layout import Shape
from labkit.trace.formula import Computed
from labkit.trace.nodes import NOWHERE, Traced
from labkit.trace.reduced import Reduced

# By a node's id, what stands for it now that a stage has computed it, or a part of it.
Stored: TypeAlias = Mapping[int, Traced]


def resolved(node: Traced, stored: Stored) -> Traced:
    while id(node) in stored:
        node = stored[id(node)]
    return node


def significant(node: Traced, axes: Shape) -> Shape:
    """A fill value has one element, and no axes in what it fills."""
    return tuple(NOWHERE if size == 1 else axes[i] for i, size in enumerate(node.shape))


class Frame(NamedTuple):
    shape: Shape
    axes: Shape

    @staticmethod
    def of(node: Reduced) -> "Frame":
        return Frame(node.full_shape, node.axes)

    def place(self, root: Traced) -> Shape | None:
        """Where a result's axes lie, if it has a value for each row or for each element."""
        every = [axis for axis, size in enumerate(self.shape) if size != 1]
        for axes in ([axis for axis in every if axis not in self.axes], every):
            if [self.shape[axis] for axis in axes] == [size for size in root.shape if size != 1]:
                places = iter(axes)
                return tuple(NOWHERE if size == 1 else next(places) for size in root.shape)
        return None

    def varies(self, axes: Shape) -> bool:
        """Whether what lies at these significant axes changes along a row."""
        return any(axis in self.axes for axis in axes)

    def holds(self, node: Reduced, axes: Shape) -> bool:
        """Whether it reduces these rows, and each row uses its own result."""
        return Frame.of(node) == self and significant(node, axes) == significant(node, node.kept)

    def operands(self, node: Reduced) -> Iterator[tuple[Traced, Shape]]:
        return ((operand, tuple(range(len(self.shape)))) for operand in node.operands)


def reductions_under(
    root: Traced, axes: Shape, stored: Stored, frame: Frame | None = None
) -> list[tuple[Reduced, Shape]]:
    """The nearest, each with where it lies. Those that `frame` holds are looked through as well."""
    found, seen, waiting = [], set(), [(root, axes)]
    while waiting:
        node, axes = waiting.pop()
        node = resolved(node, stored)
        if (key := (id(node), significant(node, axes))) in seen:
            continue
        seen.add(key)
        waiting += node.placements(key[1])
        if isinstance(node, Reduced):
            found.append((node, axes))
            waiting += frame.operands(node) if frame and frame.holds(node, axes) else ()
    return found


def row_values_under(root: Traced, frame: Frame, stored: Stored) -> list[Computed]:
    """The last steps that have one value a row and follow a reduction, such as softmax's 1 / sum."""
    found, seen, waiting = [], set(), [(root, frame.place(root) or ())]
    while waiting:
        node, axes = waiting.pop()
        node = resolved(node, stored)
        axes = significant(node, axes)
        if (key := (id(node), axes)) in seen or not reductions_under(node, axes, stored):
            continue
        seen.add(key)
        if isinstance(node, Computed) and not frame.varies(axes):
            found.append(node)
        else:
            waiting += node.placements(axes)
    return found
