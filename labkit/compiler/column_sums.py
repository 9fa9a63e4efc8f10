"""Column sums: sums across rows that share a kernel with results that reduce along those rows. Pure."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from labkit import dtypes
from labkit.compiler.frame import Frame, Stored, reductions_under
from labkit.trace.formula import Computed
from labkit.trace.nodes import Traced
from labkit.trace.reduced import SUM, Reduced


class ColumnSums(NamedTuple):
    frame: Frame
    roots: list[Computed]  # the results that the frame's kernel writes whole
    sums: list[Reduced]  # across its rows


def column_sums(pending: Sequence[Computed], stored: Stored) -> Iterator[ColumnSums]:
    """One for each frame in which the pending results reduce both along the rows and across them."""

    def under(root: Traced, frame: Frame | None = None) -> list[tuple[Reduced, tuple[int, ...]]]:
        axes = frame.place(root) if frame else None
        return reductions_under(root, tuple(range(root.ndim)) if axes is None else axes, stored, frame)

    def fits(root: Traced, frame: Frame) -> bool:
        return frame.place(root) is not None and all(frame.holds(*each) for each in under(root, frame))

    nearest = list({id(node): node for root in pending for node, _ in under(root)}.values())
    inner = [node for each in nearest for node, _ in under(each.operands[0])]
    for frame in dict.fromkeys(map(Frame.of, (*nearest, *inner))):
        sums = [node for node in nearest if _is_column_sum(node, frame) and fits(node.operands[0], frame)]
        roots = [root for root in pending if fits(root, frame) and (under(root) or root.shape == frame.shape)]
        if sums and any(map(under, (*roots, *(node.operands[0] for node in sums)))):
            yield ColumnSums(frame, roots, sums)


def _is_column_sum(node: Reduced, frame: Frame) -> bool:
    """Whether it adds floats along just those axes that the frame keeps."""
    is_float_sum = node.reducer is SUM and node.accumulator in dtypes.FLOATS and len(node.operands) == 1
    if not is_float_sum or node.full_shape != frame.shape:
        return False
    longer = {axis for axis, size in enumerate(frame.shape) if size != 1}
    across, along = longer.intersection(node.axes), longer.intersection(frame.axes)
    return all(frame.shape) and bool(across and along) and across == longer - along
