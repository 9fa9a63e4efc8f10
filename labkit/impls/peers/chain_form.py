"""A user's fused chain as a peer would run it: the same steps, each in that library's own form."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from labkit.api.op import Op
from labkit.api.transcript import Earlier, Line, Transcript
from labkit.cases.case import Case
from labkit.impls.peers.forms import NumPyForms
from labkit.ops import BUILTINS

# Operators take a number on either side, which PyTorch's functions do not.
_OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "power": operator.pow,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "left_shift": operator.lshift,
    "right_shift": operator.rshift,
    "getitem": operator.getitem,
}


def chain_form(op: Op, case: Case, forms: NumPyForms) -> Callable[..., Any]:
    """A function of the case's arguments."""
    transcript = Transcript(op.definition, case.layouts, case.params)
    steps = [(_function(line, forms), line) for line in transcript.lines]
    return partial(_run, steps, transcript.results, transcript.argument_count)


def _function(line: Line, forms: NumPyForms) -> Callable[..., Any]:
    if line.name in _OPERATORS and not line.keywords:
        return _OPERATORS[line.name]
    return forms.positions if line.name == "positions" else forms.form(BUILTINS[line.name])


def _run(
    steps: Sequence[tuple[Callable[..., Any], Line]],
    results: Sequence[Any],
    count: int,
    /,
    *args: Any,
    **_: Any,
) -> Any:
    values = list(args[:count])

    def value(x: Any) -> Any:
        return values[x.position] if isinstance(x, Earlier) else x

    for function, line in steps:
        keywords = {name: value(x) for name, x in line.keywords.items()}
        values.append(function(*map(value, line.args), **keywords))
    return value(results[0]) if len(results) == 1 else tuple(map(value, results))
