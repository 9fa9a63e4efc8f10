"""A user's fused chain as a peer would run it: the same steps, each in that library's own form."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from labkit.api.op import Op
from labkit.api.transcript import MOVES, Earlier, Line, Transcript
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
}


def chain_form(op: Op, case: Case, forms: NumPyForms) -> Callable[..., Any]:
    """A function of the case's arguments."""
    transcript = Transcript(op.definition, case.layouts, case.params)
    steps = [(_function(line, forms), line) for line in transcript.lines]
    return partial(_run, steps, transcript.results, transcript.argument_count)


def _function(line: Line, forms: NumPyForms) -> Callable[..., Any]:
    if line.name in _OPERATORS and not line.keywords:
        return _OPERATORS[line.name]
    if line.name == "concatenate":
        return lambda *pieces, axis: forms.xp.concatenate(pieces, axis=axis)
    if line.name in MOVES:
        is_torch = forms.library.startswith("torch")
        return partial(_in_torch if is_torch else _method, line.name)
    return forms.positions if line.name == "positions" else forms.form(BUILTINS[line.name])


def _method(name: str, x: Any, args: tuple[Any, ...]) -> Any:
    return getattr(x, name)(*args)


def _in_torch(name: str, x: Any, args: tuple[Any, ...]) -> Any:
    """Its `transpose` swaps two axes, and its slices have no negative steps."""
    if name != "__getitem__":
        return _method("permute" if name == "transpose" else name, x, args)
    items, axis = list(args[0]), 0
    for number, item in enumerate(items):
        if isinstance(item, slice) and (item.step or 1) < 0:
            start, stop, step = item.indices(x.shape[axis])
            last = x.shape[axis] - 1
            x, items[number] = x.flip(axis), slice(last - start, last - stop, -step)
        axis += x.ndim - sum(each not in (None, ...) for each in items) if item is ... else item is not None
    return x[tuple(items)]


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
