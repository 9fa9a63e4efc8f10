"""From an op's declaration to the calls that it takes."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import product
from math import prod
from typing import Any

import numpy as np

from labkit import dtypes, limits
from labkit.cases.case import ArraySpec, Case
from labkit.cases.layouts import arrange
from labkit.cases.spelling import parse_value
from labkit.dtypes import BOOL, FLOAT32, INT64, DType
from labkit.errors import TraceError, unknown_name
from labkit.graph.formula import Formula
from labkit.graph.nodes import Traced
from labkit.graph.op import Op, is_builtin, stand_in
from labkit.graph.signature import PROMOTED, Input
from labkit.layout import Shape
from labkit.ops import BUILTINS

# What an op raises for operands that it does not take. A chain may index a shape that is too short.
REFUSALS = (TypeError, ValueError, OverflowError, IndexError)


def as_op(op: Op | str) -> Op:
    if isinstance(op, Op):
        return op
    if not isinstance(op, str):
        raise TypeError(f"Expected an op, such as lk.add, or a built-in's name, not {type(op).__name__}.")
    if op.strip().lower() not in BUILTINS:
        raise unknown_name("op", op, BUILTINS)
    return BUILTINS[op.strip().lower()]


def trace(op: Op, case: Case) -> Traced:
    """The case's result, as a dtype and a shape. Raises if the op does not take the case."""
    inputs, params = op.signature.bind(*op.signature.arrange(case.operands, case.params))
    layouts = [x.as_layout() if isinstance(x, ArraySpec) else None for x in inputs]
    return op.trace(
        [stand_in(x, layout, i) for i, (x, layout) in enumerate(zip(inputs, layouts, strict=True))], params
    )


def argument_names(op: Op) -> list[str]:
    return [*op.signature.params, *op.signature.input_names]


def param_grid(op: Op, params: Any, of_others: Collection[str] = ()) -> list[dict[str, Any]]:
    """Every combination of the values in `params`. Names in `of_others`, for other ops, are skipped."""
    given = parse_value(params) or {}
    if not isinstance(given, Mapping):
        raise TypeError(
            f"params maps the op's other arguments to values, as in {{'depth': [10, 1000]}}, not {params!r}."
        )
    known, lists = argument_names(op), {}
    for name, values in given.items():
        if name in known:
            lists[name] = _values_of(op, name, values)
        elif name not in of_others:
            raise unknown_name("argument", name, dict.fromkeys([*known, *of_others]))
    limits.require_within(prod(map(len, lists.values())), limits.CASES, "combinations of params")
    return [dict(zip(lists, values, strict=True)) for values in product(*lists.values())]


def _values_of(op: Op, name: str, given: Any) -> list[Any]:
    if isinstance(given, np.ndarray):
        given = given.tolist()
    # A user's own parameter may itself be a tuple, as in axis=(0, 1).
    is_one_number = is_builtin(op) or isinstance(op.body, Formula) or name in op.signature.input_names
    several = isinstance(given, list | range | Iterator) or (isinstance(given, tuple) and is_one_number)
    values = list(given) if several else [given]
    if not values:
        raise ValueError(f"params lists no value for {name!r}.")
    return [x if x is None or name != "dtype" else dtypes.as_dtype(x).name for x in values]


def operands_of(op: Op, params: Mapping[str, Any]) -> list[Input]:
    """The inputs that a case must supply. A fused function's roles are found by trying them."""
    inputs = [x for x in op.signature.inputs if x.name not in op.signature.defaults and x.name not in params]
    if op.body is None or isinstance(op.body, Formula) or any(x.role != "value" for x in op.signature.inputs):
        return inputs
    samples = {
        "value": ArraySpec(FLOAT32, (3,)),
        "index": ArraySpec(INT64, (3,)),
        "mask": ArraySpec(BOOL, (3,)),
        "fill": 3,
    }
    errors = []
    for roles in sorted(
        product(samples, repeat=min(len(inputs), 6)), key=lambda roles: -roles.count("value")
    ):
        roles += ("value",) * (len(inputs) - len(roles))
        try:
            trace(op, Case([samples[role] for role in roles], params))
        except REFUSALS as error:
            errors.append(error)
        else:
            return [x._replace(role=role) for x, role in zip(inputs, roles, strict=True)]
    if isinstance(errors[0], TraceError):
        raise errors[0]
    return inputs


def default_params(op: Op, inputs: Sequence[Input], dtype: DType) -> dict[str, Any]:
    """The arguments that the op cannot do without, and the result's dtype where only that can be `dtype`."""
    params: dict[str, Any] = {"depth": 10} if "depth" in op.signature.params else {}
    roles = {x.role for x in inputs}
    if "dtype" in op.signature.params and "like" not in roles:
        if roles & set(PROMOTED):
            params["dtype"] = "float16" if dtype == FLOAT32 else "float32"
        elif dtype.kind not in "iu":
            params["dtype"] = dtype.name
    return params


def make_case(
    op: Op,
    inputs: Sequence[Input],
    shapes: Sequence[Shape],
    chosen: Sequence[DType],
    layout: str = "dense",
    params: Mapping[str, Any] | None = None,
    **details: Any,
) -> Case:
    """A case from one shape and one dtype for all arrays, or one for each."""
    arrays = [x for x in inputs if x.role != "fill"]
    for what, given in (("shapes", shapes), ("dtypes", chosen)):
        if len(given) not in (1, len(arrays)):
            raise ValueError(
                f"{op.name} takes {len(arrays)} arrays, but {len(given)} {what} were given together."
            )
    each_dtype = chosen if len(chosen) > 1 else [_dtype_for(x, arrays, chosen[0]) for x in arrays]
    each_shape = list(shapes) if len(shapes) > 1 else _shapes_for(op, arrays, shapes[0])
    specs = (
        ArraySpec(dtype, *placed)
        for dtype, placed in zip(each_dtype, arrange(layout, each_shape), strict=True)
    )
    fill = -1e4 if dtypes.kind(chosen[0]) in "fc" and isinstance(op.body, Formula) else 3
    operands = [fill if x.role == "fill" else next(specs) for x in inputs]
    return Case(operands, default_params(op, inputs, chosen[0]) | dict(params or {}), **details)


def _dtype_for(operand: Input, arrays: Sequence[Input], dtype: DType) -> DType:
    if operand.role == "mask":
        return BOOL
    if operand.role == "index":
        alone = all(x.role not in PROMOTED for x in arrays)
        return dtype if alone and dtype.kind in "iu" else INT64
    return np.dtype(dtype)


def _shapes_for(op: Op, arrays: Sequence[Input], shape: Shape) -> list[Shape]:
    """The first operand has `shape`; the others' named dimensions follow from it."""
    first = arrays[0].dims
    if first is not None and len(first) != len(shape):
        raise ValueError(
            f"{op.name}: {arrays[0].name} has the dimensions {', '.join(first)}, but the shape is {shape}."
        )
    sizes = dict(zip(first or (), shape, strict=False))
    if unknown := [dim for x in arrays for dim in x.dims or () if dim not in sizes and not dim.isdecimal()]:
        raise ValueError(
            f"{op.name}: the size of {unknown[0]!r} is open. Give each operand's shape, as in '64x32; 32x8'."
        )
    return [
        shape
        if x.dims is None
        else tuple(sizes.get(dim) or (int(dim) if dim.isdecimal() else 0) for dim in x.dims)
        for x in arrays
    ]
