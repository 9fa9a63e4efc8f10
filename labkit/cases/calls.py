"""From an op's contract to the calls that it takes."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from math import prod
from typing import Any

import numpy as np

from labkit import dtypes, limits
from labkit.api.gradient import PREFIX, grad
from labkit.api.op import Op
from labkit.cases.case import IN_PLACE, ArraySpec, Case
from labkit.cases.layouts import arrange
from labkit.cases.spelling import parse_value
from labkit.dtypes import BOOL, FLOAT32, INT64, DType
from labkit.errors import unknown_name
from labkit.layout import Shape
from labkit.ops import NAMED
from labkit.spec.contract import REFUSALS, Call, Contract, Params
from labkit.spec.dimensions import names_of, shape_of, sizes_of
from labkit.spec.signature import PROMOTED, Operand


def as_op(op: Op | str) -> Op:
    if isinstance(op, Op):
        return op
    if not isinstance(op, str):
        raise TypeError(f"Expected an op, such as lk.add, or a built-in's name, not {type(op).__name__}.")
    name = op.strip().lower()
    if name.startswith(PREFIX):
        return grad(as_op(name.removeprefix(PREFIX)))
    if name not in NAMED:
        raise unknown_name("op", op, NAMED)
    return NAMED[name]


def infer(contract: Contract, case: Case) -> Call:
    """Raises if the op does not take the case."""
    operands = [x.as_layout() if isinstance(x, ArraySpec) else x for x in case.operands]
    call = contract.infer(operands, case.params)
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
                layout and is_free and output.dtype == layout.dtype and output.shape in (None, layout.shape)
            ):
                raise ValueError(
                    f"out={out!r}: {name} must have its output's dtype and shape, and no other use."
                )
            outputs[number] = output._replace(shape=layout.shape, written_to=position)
    return call._replace(outputs=tuple(outputs))


def with_cotangents(contract: Contract, case: Case) -> Case:
    """A gradient's case, from one of the op that it belongs to."""
    assert contract.forward
    first = next((x for x in case.arrays if x.dtype in dtypes.FLOATS), ArraySpec(FLOAT32, ()))
    try:
        results = infer(contract.forward, replace(case, out="dense")).outputs
        specs = [
            ArraySpec(x.dtype if x.dtype in dtypes.FLOATS else first.dtype, x.shape or ()) for x in results
        ]
    except REFUSALS:  # and so will the gradient, in the same words
        specs = [first] * contract.cotangent_count
    return replace(case, operands=[*specs, *case.operands])


def takes(contract: Contract, case: Case) -> bool:
    """`infer` cannot tell for an op that only has a reference, so that is tried on a few elements."""
    try:
        infer(contract, case)
        if not contract.has_kernel:
            small = [
                np.ones([min(size, 2) for size in x.shape], x.dtype) if isinstance(x, ArraySpec) else x
                for x in case.operands
            ]
            with np.errstate(all="ignore"):
                contract.apply_reference(*contract.bind(small, case.params))
    except Exception:  # a user's reference may raise anything
        return False
    return True


def param_grid(contract: Contract, params: Any, of_others: Collection[str] = ()) -> list[dict[str, Any]]:
    """Every combination of the values in `params`. Names in `of_others`, for other ops, are skipped."""
    given = parse_value(params) or {}
    if not isinstance(given, Mapping):
        raise TypeError(
            f"params maps the op's other arguments to values, as in {{'depth': [10, 1000]}}, not {params!r}."
        )
    known, lists = contract.signature.names, {}
    for name, values in given.items():
        if name in known:
            lists[name] = _values_of(contract, name, values)
        elif name not in of_others:
            raise unknown_name("argument", name, dict.fromkeys([*known, *of_others]))
    limits.require_within(prod(map(len, lists.values())), limits.CASES, "combinations of params")
    return [dict(zip(lists, values, strict=True)) for values in product(*lists.values())]


def _values_of(contract: Contract, name: str, given: Any) -> list[Any]:
    if isinstance(given, np.ndarray):
        given = (given[: limits.CASES + 1] if given.ndim else given).tolist()
    # A reduction's axis, or a user's own parameter, may itself be a tuple.
    is_one_value = name in contract.samples or name in contract.signature.input_names
    is_one_value &= name != contract.samples.along
    several = isinstance(given, list | range | Iterator) or (isinstance(given, tuple) and is_one_value)
    values = limits.listed(given, f"values of {name}") if several else [given]
    if not values:
        raise ValueError(f"params lists no value for {name!r}.")
    return [x if x is None or name != contract.samples.dtype else dtypes.as_dtype(x).name for x in values]


class CaseMaker:
    """Makes an op's cases for one choice of the user's params."""

    def __init__(self, contract: Contract, params: Params) -> None:
        self.contract, self.params = contract, params
        self.operands = contract.operands(params)
        self.arrays = [x for x in self.operands if x.role != "fill"]
        self.forward = CaseMaker(contract.forward, params) if contract.forward else None
        self._has_numbers = any(x.role in PROMOTED for x in self.arrays)

    def make(
        self, shapes: Sequence[Shape], chosen: Sequence[DType], layout: str = "dense", **details: Any
    ) -> Case:
        """A case from one shape and one dtype for all arrays, or one for each."""
        count = len(self.arrays)
        if self.forward and max(len(shapes), len(chosen)) < count:
            return with_cotangents(self.contract, self.forward.make(shapes, chosen, layout, **details))
        for what, given in (("shapes", shapes), ("dtypes", chosen)):
            if len(given) not in (1, count):
                raise ValueError(
                    f"{self.contract.name} takes {count} arrays, but {len(given)} {what} were given together."
                )
        each_dtype = chosen if len(chosen) > 1 else [self._dtype_for(x, chosen[0]) for x in self.arrays]
        each_shape = list(shapes) if len(shapes) > 1 else self._shapes_for(shapes[0])
        placed = arrange(layout, each_shape)
        specs = (ArraySpec(dtype, *place) for dtype, place in zip(each_dtype, placed, strict=True))
        fill = self.contract.samples.fill if dtypes.kind(chosen[0]) in "fc" else 3
        operands = [fill if x.role == "fill" else next(specs) for x in self.operands]
        return Case(operands, {**self._sample_params(chosen[0]), **self.params}, **details)

    def _sample_params(self, dtype: DType) -> Params:
        """The arguments that the op needs, and the result's dtype where only that can be `dtype`."""
        samples = self.contract.samples
        if samples.dtype and not self._has_numbers and dtype.kind not in "iu":
            return {**samples.usual, samples.dtype: dtype.name}
        if samples.dtype and samples.dtype not in self.contract.signature.defaults:
            return {**samples.usual, samples.dtype: "float16" if dtype == FLOAT32 else "float32"}
        return samples.usual

    def _dtype_for(self, operand: Operand, dtype: DType) -> DType:
        if operand.dtype is not None:
            return operand.dtype
        if operand.role == "mask":
            return BOOL
        if operand.role == "index" and (self._has_numbers or dtype.kind not in "iu"):
            return INT64
        return np.dtype(dtype)

    def _shapes_for(self, shape: Shape) -> list[Shape]:
        """The first operand has `shape`; the others' named dimensions follow from it."""
        name, first = self.contract.name, self.arrays[0]
        try:
            sizes = {} if first.dims is None else sizes_of([(first.name, first.dims, shape)])
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        if unknown := [dim for dim in names_of(x.dims for x in self.arrays) if dim not in sizes]:
            raise ValueError(
                f"{name}: the size of {unknown[0]!r} is open. Give each operand's shape, as in '64x32; 32x8'."
            )
        return [shape if x.dims is None else shape_of(x.dims, sizes) for x in self.arrays]
