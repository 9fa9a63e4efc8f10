"""The built-in ops, in a file for each family."""

from labkit.graph.op import Op
from labkit.ops import arithmetic, chains, comparisons, functions, one_hot, reductions, rows, selection

BUILTINS: dict[str, Op] = {
    op.name: op
    for family in (arithmetic, comparisons, selection, one_hot, functions, reductions, rows)
    for op in vars(family).values()
    if isinstance(op, Op)
}
# All that a case may name.
NAMED = BUILTINS | {op.name: op for op in chains.CHAINS}
