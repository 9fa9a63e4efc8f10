"""A case from shapes and dtypes, as a sweep lists them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from labkit import dtypes
from labkit.cases.calls import with_cotangents
from labkit.cases.case import ArraySpec, Case
from labkit.cases.layouts import arrange
from labkit.cases.own_data import name_of_layout
from labkit.dtypes import BOOL, FLOAT32, INT64, DType
from labkit.layout import Shape
from labkit.spec.call import Params
from labkit.spec.contract import Contract
from labkit.spec.dimensions import LEADING, Dims, Sizes, names_of, open_names, shape_of, sizes_of
from labkit.spec.signature import PROMOTED, Operand, dims_in_cases
from labkit.spec.size_rules import SizeRules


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
        is_whole = len(shapes) > 1 or (count == 1 and self.contract.parameters.sizes)
        each_shape = list(shapes) if is_whole else self._shapes_for(shapes[0])
        placed = arrange(layout, each_shape)
        specs = (ArraySpec(dtype, *place) for dtype, place in zip(each_dtype, placed, strict=True))
        is_roomy = dtypes.kind(chosen[0]) in "fc" and chosen[0] not in dtypes.FP8
        fill = self.contract.parameters.fill if is_roomy else 3
        operands = [fill if x.role == "fill" else next(specs) for x in self.operands]
        return Case(operands, {**self._usual_params(chosen[0]), **self.params}, **details)

    def small(self, rank: int, chosen: Sequence[DType]) -> Case:
        """With sizes of 3, or the nearest that the op's dimensions allow."""
        if (primal := self.contract.primal) and len(chosen) < len(self.arrays):
            return with_cotangents(self.contract, CaseMaker(primal, self.params).small(rank, chosen))
        if primal or not self.contract.by_rows:
            return self.make([(3,) * rank], chosen)
        dims = dims_in_cases(self.arrays)
        rules = SizeRules(self.arrays, dims, [], {}, limits=self.contract.limits)
        sizes = {name: (size,) for name, size in rules.fit(dict.fromkeys(rules.names, 3)).items()}
        return self.make([shape_of(each, {**sizes, LEADING: (3,) * (rank - 1)}) for each in dims], chosen)

    def example(self, chosen: Sequence[DType], **details: Any) -> Case:
        """With the shapes and strides of the op's examples. An expanded one is made dense."""
        if primal := self.contract.primal:
            return with_cotangents(self.contract, CaseMaker(primal, self.params).example(chosen, **details))
        assert self.contract.origin
        layouts = self.contract.origin.examples
        case = self.make([x.shape for x in layouts], chosen, **details)
        names = ["dense" if x.overlaps_itself() else name_of_layout(x) for x in layouts]
        specs = [x._replace(layout=name) for x, name in zip(case.arrays, names, strict=True)]
        return replace(case, operands=specs)

    def sizes_in(self, case: Case) -> Sizes:
        """Raises ValueError if its shapes do not fit the op's dimensions."""
        each = zip(self.arrays, dims_in_cases(self.arrays), case.arrays, strict=True)
        shapes = [(x.name, dims, spec.shape) for x, dims, spec in each]
        return sizes_of(shapes, self._given(case.params), self.contract.sizes)

    def with_sizes(self, case: Case) -> Case:
        """With the parameters that are sizes and were not given: as its shapes show them, or as listed."""
        contract = self.contract
        if not (
            missing := [x for x in contract.parameters.sizes if x not in contract.given_sizes(case.params)]
        ):
            return case
        shown = [
            (x.name, x.dims, spec.shape) for x, spec in zip(self.arrays, case.arrays, strict=True) if x.dims
        ]
        sizes = self._settled(shown, case.params)
        defaults = contract.signature.param_defaults
        found = {name: sizes[name][0] if name in sizes else defaults.get(name) for name in missing}
        if unknown := [name for name, size in found.items() if size is None]:
            raise ValueError(f"{contract.name}: the shapes leave {unknown[0]} open. Give it in `params`.")
        return replace(case, params={**case.params, **found})

    def _given(self, params: Params) -> dict[str, Shape]:
        only = {name: sizes[0] for name, sizes in self.contract.sizes.items() if len(sizes) == 1}
        return {name: (size,) for name, size in (only | self.contract.given_sizes(params)).items()}

    def _settled(self, shown: Sequence[tuple[str, Dims, Shape]], params: Params) -> Sizes:
        """A parameter that the shapes leave open has its default. It is never picked from several sizes."""
        contract, given = self.contract, self._given(params)
        defaults = contract.signature.param_defaults
        for name in open_names([dims for _, dims, _ in shown], given):
            if name in contract.parameters.sizes and name in defaults:
                given[name] = (defaults[name],)
        listed = {
            name: sizes for name, sizes in contract.sizes.items() if name not in contract.parameters.sizes
        }
        try:
            return sizes_of(shown, given, listed)
        except ValueError as error:
            raise ValueError(f"{contract.name}: {error}") from None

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
        sizes = {} if first.dims is None else self._settled([(first.name, first.dims, shape)], self.params)
        if unknown := [dim for dim in names_of(x.dims for x in self.arrays) if dim not in sizes]:
            raise ValueError(
                f"{name}: the size of {unknown[0]!r} is open. Give each operand's shape, as in '64x32; 32x8'."
            )
        return [shape if x.dims is None else shape_of(x.dims, sizes) for x in self.arrays]
