"""The fused chains that the suites name. They are no public ops: a user would write them like this."""

from labkit.api.declare import fuse
from labkit.api.op import Op
from labkit.ops import reductions
from labkit.ops.rows import rms_norm, softmax
from labkit.ops.selection import masked_fill
from labkit.trace.nodes import Traced


def _count_less(x: Traced, y: Traced) -> Traced:
    return reductions.sum(x < y)


def _masked_softmax(x: Traced, mask: Traced) -> Traced:
    return softmax(masked_fill(x * 0.125, mask, -1e4))


def _add_rms_norm(x: Traced, residual: Traced, weight: Traced) -> tuple[Traced, Traced]:
    total = x + residual
    return rms_norm(total, weight), total


CHAINS: list[Op] = [
    fuse(each, name=each.__name__[1:]) for each in (_count_less, _masked_softmax, _add_rms_norm)
]
