"""The signature of an op, from its PyTorch function and the arguments of one call."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from labkit.frameworks.aten import tensors_in
from labkit.spec.signature import RESERVED

_Parameter = inspect.Parameter
_TAKEN = (*RESERVED, "T", "Stored")
_DEPRECATED = ("size_average", "reduce")  # of PyTorch's losses, which warn of any value


class Arguments(NamedTuple):
    parameters: list[inspect.Parameter]
    tensors: dict[str, torch.Tensor]  # in the order of the parameters
    others: dict[str, Any]


def parameters_of(function: Callable[..., Any], count: int) -> list[inspect.Parameter]:
    """With a name for each of `count` positional arguments, and none for *args and **keywords."""
    try:
        own = list(inspect.signature(function).parameters.values())
    except ValueError:  # compiled code, as most of torch's functions are
        own = []
    positional = [p for p in own if p.kind <= p.POSITIONAL_OR_KEYWORD]
    if count > len(positional) and own and not any(p.kind == p.VAR_POSITIONAL for p in own):
        raise TypeError(
            f"The reference takes {len(positional)} arguments by position, but {count} are given."
        )
    unnamed = [_Parameter(f"x{i}", _Parameter.POSITIONAL_OR_KEYWORD) for i in range(len(positional), count)]
    return [*positional, *unnamed, *(p for p in own if p.kind == p.KEYWORD_ONLY)]


def with_keywords(function: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch's compiled functions show no signature, and would be taken to have no parameters."""
    if not inspect.isbuiltin(function) or (function.__module__ or "").partition(".")[0] != "torch":
        return function
    return lambda *args, **keywords: function(*args, **keywords)


def bound(
    name: str, function: Callable[..., Any], examples: Sequence[Any], named: Mapping[str, Any]
) -> Arguments:
    """The values that are given become the defaults, where Python's order allows that."""
    own = parameters_of(function, len(examples))
    first = [p.replace(name=f"{p.name}_") if p.name in _TAKEN else p for p in own[: len(examples)]]
    rest = [p for p in own[len(examples) :] if p.name in named or not _is_hidden(p)]
    has_gaps = len(examples) + len(rest) < len(own)
    given = {p.name: x for p, x in zip(first, examples, strict=True)}
    if twice := given.keys() & named.keys():
        raise TypeError(f"{name}: {min(twice)} is given both as an example and in `params`.")
    rest += [_Parameter(each, _Parameter.KEYWORD_ONLY) for each in named if each not in [p.name for p in own]]
    given |= named
    if missing := [p.name for p in rest if p.name not in given and p.default is p.empty]:
        raise TypeError(f"{name} also takes {missing[0]}. Give it among the examples, or in `params`.")
    tensors = {p.name: given[p.name] for p in (*first, *rest) if isinstance(given.get(p.name), torch.Tensor)}
    others = {each: x for each, x in given.items() if each not in tensors}
    _require_tensors(name, tensors, others)
    if has_gaps or tensors.keys() & named.keys():
        rest = [p.replace(kind=p.KEYWORD_ONLY) for p in rest]
    last = max((i for i, p in enumerate(first) if p.name in tensors), default=-1)
    parameters = [
        p.replace(default=p.empty if i <= last or p.name in tensors else given.get(p.name, p.default))
        for i, p in enumerate((*first, *rest))
    ]
    return Arguments(parameters, tensors, others)


def _is_hidden(p: inspect.Parameter) -> bool:
    return p.name in _TAKEN or (p.name in _DEPRECATED and p.default is None)


def _require_tensors(name: str, tensors: Mapping[str, torch.Tensor], others: Mapping[str, Any]) -> None:
    for each, value in others.items():
        if next(tensors_in(*value.values() if isinstance(value, Mapping) else [value]), None) is not None:
            raise TypeError(
                f"{name}: {each} is a {type(value).__name__} of tensors. "
                "Wrap the reference in a function that takes each tensor as an argument."
            )
        if hasattr(value, "__dlpack__"):
            raise TypeError(f"{name}: the examples must be tensors, and {each} is {type(value).__name__}.")
    if not tensors:
        raise TypeError(
            f"{name} needs a tensor among its examples, as in lk.from_torch(f, torch.randn(8, 64))."
        )
    for each, x in tensors.items():
        if not x.numel() or x.is_complex() or x.layout != torch.strided:
            what = "empty" if not x.numel() else "complex" if x.is_complex() else str(x.layout)
            raise TypeError(f"{name}: the example of {each} is {what}. Give a dense tensor of real numbers.")
