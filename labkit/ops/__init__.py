"""The built-in ops, in a file for each family."""

from labkit.graph.op import Op
from labkit.ops import arithmetic, comparisons, functions, one_hot, selection

BUILTINS: dict[str, Op] = {
    op.name: op
    for family in (arithmetic, comparisons, selection, one_hot, functions)
    for op in vars(family).values()
    if isinstance(op, Op)
}
