"""The built-in ops, in a file for each family."""

from labkit.api.op import Op
from labkit.ops import (
    activations,
    arithmetic,
    bits,
    chains,
    comparisons,
    extremes,
    functions,
    one_hot,
    reductions,
    rows,
    selection,
)
from labkit.ops.help import describe

_ELEMENTWISE = (arithmetic, comparisons, selection, one_hot, extremes, functions, activations, bits)
BUILTINS: dict[str, Op] = {
    op.name: op
    for family in (*_ELEMENTWISE, reductions, rows)
    for name, op in vars(family).items()
    if isinstance(op, Op) and not name.startswith("_")
}
for op in BUILTINS.values():
    describe(op)
# All that a case may name.
NAMED = BUILTINS | {op.name: op for op in chains.CHAINS}
