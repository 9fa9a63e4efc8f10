"""An op's help: what it does, its arguments and its accuracy. All but the first come from its definition."""

from collections.abc import Mapping, Sequence

from labkit import dtypes
from labkit.api.definition import OpDefinition
from labkit.spec.contract import AUTO, Output
from labkit.spec.signature import Operand

_ROLES = {
    "mask": "Bools or integers, where nonzero is true",
    "index": "Integers",
    "fill": "One number, which must fit the result's dtype",
    "like": "An array whose shape, dtype and memory order the result takes",
    "truth": "Of any dtype, where nonzero is true",
}
_ARRAY, _OPERAND = "An array", "An array or a number"
_START = "Where the shorter operand's dimensions start in the other's. The default is NumPy's alignment"
_LAUNCHING = {
    "out": "The array to write the result to. It may be an input",
    "backend": '`"cuda"` or `"host"`, to assert where the arrays are',
    "tuning": "An `lk.Tuning`, which overrides the plan that `.explain(...)` shows",
}
COMMON = (_ARRAY, _OPERAND, _START, *_LAUNCHING.values())  # Op's docstring says these once for all ops
_GROUPS = {"integers": dtypes.INTEGERS, "floats": dtypes.FLOATS_BUT_FP8, "complex": dtypes.COMPLEX}


def help_text(definition: OpDefinition, summary: str | None, meanings: Mapping[str, str] = {}) -> str:
    """A docstring in Google's style. `meanings` are those of the op's parameters."""
    signature = definition.signature
    if definition.parameters.start:
        meanings = {definition.parameters.start: _START, **meanings}
    arguments = {x.name: _operand(definition, x) for x in signature.inputs}
    arguments |= {name: meanings[name] for name in signature.params if name in meanings}
    arguments |= _LAUNCHING if definition.has_kernel else {}
    table = "".join(f"\n    {name}: {text}." for name, text in arguments.items())
    facts = [] if definition.dtypes == dtypes.ALL_BUT_FP8 else [f"Dtypes: {_grouped(definition.dtypes)}."]
    if definition.reference:
        facts += [_accuracy(output) for output in definition.outputs]
    return "\n\n".join(filter(None, [summary, table and f"Args:{table}", "\n".join(facts)]))


def _operand(definition: OpDefinition, x: Operand) -> str:
    if x.is_offsets:
        return f"Integers that ascend from 0 to {x.domain}"
    if x.is_unique:
        return "Integers, none of which repeats"
    if x.role in _ROLES:
        return _ROLES[x.role]
    return _OPERAND if definition.has_kernel and x.dims is None else _ARRAY


def _grouped(taken: Sequence[dtypes.DType]) -> str:
    """Their names, with one word for each whole group."""
    words = {each: word for word, group in _GROUPS.items() if set(group) <= set(taken) for each in group}
    return ", ".join(dict.fromkeys(words.get(each, each.name) for each in taken))


def _accuracy(output: Output) -> str:
    by_budget: dict[int | str, list[str]] = {}
    for dtype in dtypes.ALL:
        by_budget.setdefault(output.budget(dtype), []).append(dtype.name)
    parts = [f"{_within(budget)} in {', '.join(names)}" for budget, names in by_budget.items() if budget]
    if len(by_budget) == 1:
        parts = [_within(next(iter(by_budget)))]
    elif 0 in by_budget:
        parts.append(f"else {_within(0)}")
    allowance = ", or within its atol" if output.atol else ""
    return f"Accuracy{f' of {output.name}' if output.name else ''}: {'; '.join(parts)}{allowance}."


def _within(budget: int | str) -> str:
    if budget == AUTO:
        return "within the derived bound"
    return f"within {budget} ULP" if budget else "exact, or correctly rounded"
