"""From an op's contract to the calls that it takes."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from itertools import product
from math import prod
from typing import Any

import numpy as np

from labkit import dtypes, limits
from labkit.api.gradient import PREFIX, grad
from labkit.api.op import Op
from labkit.cases import layers
from labkit.cases.case import IN_PLACE, ArraySpec, Case
from labkit.cases.spelling import parse_value
from labkit.dtypes import FLOAT32
from labkit.errors import unknown_name
from labkit.ops import NAMED
from labkit.spec.call import Call
from labkit.spec.contract import REFUSALS, Contract


def as_op(op: Op | str) -> Op:
    if isinstance(op, Op):
        return op
    if not isinstance(op, str):
        raise TypeError(f"Expected an op, such as lk.add, or a built-in's name, not {type(op).__name__}.")
    name = op.strip().lower()
    if name.startswith(PREFIX + layers.PREFIX):  # its name ends with the inputs that get a gradient
        _, _, layer, *wrt = name.split(".")
        return grad(layers.layer(layer), wrt or None)
    if name.startswith(layers.PREFIX):
        return layers.layer(name.removeprefix(layers.PREFIX))
    if name.startswith(PREFIX):
        return grad(as_op(name.removeprefix(PREFIX)))
    if name not in NAMED:
        raise unknown_name("op", op, NAMED)
    return NAMED[name]


def with_example_params(op: Op, case: Case) -> Case:
    """A user's case. The reference gets the examples' values for what it leaves out, so an impl must too."""
    usual = op.definition.parameters.usual if op.definition.origin else {}
    return replace(case, params={**usual, **case.params}) if usual.keys() - case.params.keys() else case


def infer(op: Op, case: Case) -> Call:
    """Raises if the op does not take the case."""
    call = op.contract(case.params).infer(case.layouts, case.params)
    return _in_place(call, case.out) if case.out.startswith(IN_PLACE) else call


def _in_place(call: Call, out: str) -> Call:
    names, outputs = [x.name for x in call.arrays], list(call.outputs)
    chosen = out.removeprefix(IN_PLACE).split(",")
    if len(chosen) > len(call.returned):
        raise ValueError(f"out={out!r} names more inputs than the op has outputs.")
    for number, name in enumerate(chosen):
        if name and name not in names:
            raise unknown_name("input array", name, names)
        if name:
            output, position = outputs[number], names.index(name)
            layout = call.arrays[position].layout
            is_free = all(x.written_to != position for x in outputs)
            if not (
                layout
                and is_free
                and output.dtype == layout.dtype
                and (output.is_open or output.shape == layout.shape)
            ):
                raise ValueError(
                    f"out={out!r}: {name} must have its output's dtype and shape, and no other use."
                )
            outputs[number] = output._replace(shape=layout.shape, written_to=position)
    return call._replace(outputs=tuple(outputs))


def with_cotangents(contract: Contract, case: Case) -> Case:
    """A gradient's case, from one of the op that it belongs to."""
    assert contract.primal
    first = next((x for x in case.arrays if x.dtype in dtypes.FLOATS), ArraySpec(FLOAT32, ()))
    try:
        results = contract.primal.infer(case.layouts, case.params).returned
        specs = [
            ArraySpec(x.dtype if x.dtype in dtypes.FLOATS else first.dtype, x.shape or ()) for x in results
        ]
    except REFUSALS:  # and so will the gradient, in the same words
        specs = [first] * len(contract.cotangents)
    return replace(case, operands=[*specs, *case.operands])


def param_grid(op: Op, params: Any, of_others: Collection[str] = ()) -> list[dict[str, Any]]:
    """Every combination of the values in `params`. Names in `of_others`, for other ops, are skipped."""
    given = parse_value(params) or {}
    if not isinstance(given, Mapping):
        raise TypeError(
            f"params maps the op's other arguments to values, as in {{'depth': [10, 1000]}}, not {params!r}."
        )
    known, lists = op.definition.signature.names, {}
    for name, values in {**op.definition.parameters.given, **given}.items():
        if name in known:
            lists[name] = _values_of(op, name, values)
        elif name not in of_others:
            raise unknown_name("argument", name, dict.fromkeys([*known, *of_others]))
    limits.require_within(prod(map(len, lists.values())), limits.CASES, "combinations of params")
    return [dict(zip(lists, values, strict=True)) for values in product(*lists.values())]


def _values_of(op: Op, name: str, given: Any) -> list[Any]:
    if isinstance(given, np.ndarray):
        given = (given[: limits.CASES + 1] if given.ndim else given).tolist()
    # A reduction's axis, or a user's own parameter, may itself be a tuple.
    parameters = op.definition.parameters
    is_one_value = parameters.are_tried(name) or name in op.definition.signature.input_names
    is_one_value &= name != parameters.axis
    several = isinstance(given, list | range | Iterator) or (isinstance(given, tuple) and is_one_value)
    values = limits.listed(given, f"values of {name}") if several else [given]
    if not values:
        raise ValueError(f"params lists no value for {name!r}.")
    return [x if x is None or name != parameters.dtype else dtypes.as_dtype(x).name for x in values]
