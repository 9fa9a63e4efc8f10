"""A case from shapes and dtypes, as a sweep lists them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from labkit import dtypes
from labkit.cases.calls import with_cotangents
from labkit.cases.case import ArraySpec, Case
from labkit.cases.layouts import arrange
from labkit.dtypes import BOOL, FLOAT32, INT64, DType
from labkit.layout import Shape
from labkit.spec.call import Params
from labkit.spec.contract import Contract
from labkit.spec.dimensions import names_of, shape_of, sizes_of
from labkit.spec.signature import PROMOTED, Operand


class CaseMaker:
    """Makes an op's cases for one choice of the user's params."""

    def __init__(self, contract: Contract, params: Params) -> None:
        self.contract, self.params = contract, params
        self.operands, self.arrays = contract.operands, contract.arrays
        self._has_numbers = any(x.role in PROMOTED for x in self.arrays)

    def make(
        self, shapes: Sequence[Shape], chosen: Sequence[DType], layout: str = "dense", **details: Any
    ) -> Case:
        """A case from one shape and one dtype for all arrays, or one for each."""
        count = len(self.arrays)
        if (primal := self.contract.primal) and max(len(shapes), len(chosen)) < count:
            case = CaseMaker(primal, self.params).make(shapes, chosen, layout, **details)
            return with_cotangents(self.contract, case)
        for what, given in (("shapes", shapes), ("dtypes", chosen)):
            if len(given) not in (1, count):
                raise ValueError(
                    f"{self.contract.name} takes {count} arrays, but {len(given)} {what} were given together."
                )
        each_dtype = chosen if len(chosen) > 1 else [self._dtype_for(x, chosen[0]) for x in self.arrays]
        each_shape = list(shapes) if len(shapes) > 1 else self._shapes_for(shapes[0])
        placed = arrange(layout, each_shape)
        specs = (ArraySpec(dtype, *place) for dtype, place in zip(each_dtype, placed, strict=True))
        fill = self.contract.parameters.fill if dtypes.kind(chosen[0]) in "fc" else 3
        operands = [fill if x.role == "fill" else next(specs) for x in self.operands]
        return Case(operands, {**self._usual_params(chosen[0]), **self.params}, **details)

    def _usual_params(self, dtype: DType) -> Params:
        """The arguments that the op needs, and the result's dtype where only that can be `dtype`."""
        parameters = self.contract.parameters
        if parameters.dtype and not self._has_numbers and dtype.kind not in "iu":
            return {**parameters.usual, parameters.dtype: dtype.name}
        if parameters.dtype and parameters.dtype not in self.contract.signature.defaults:
            return {**parameters.usual, parameters.dtype: "float16" if dtype == FLOAT32 else "float32"}
        return parameters.usual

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
