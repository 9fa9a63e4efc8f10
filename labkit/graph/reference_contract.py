"""The contract of an op that is declared by its dimensions and its reference."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NoReturn

import numpy as np

from labkit import dtypes
from labkit.graph.contract import Call, CallOperand, Contract, Params
from labkit.graph.nodes import Domain, Traced
from labkit.graph.signature import PROMOTED, Operand
from labkit.layout import Layout

_FEW = 8  # the domain of an index that nothing bounds


@dataclass(frozen=True, eq=False)
class ReferenceContract(Contract):
    has_kernel = False
    broadcasts = False

    def trace(self, inputs: Sequence[Traced], params: Params) -> NoReturn:
        raise TypeError(f"{self.name} is declared by its reference alone. Give check or sweep an impl of it.")

    def infer(self, operands: Sequence[Any], params: Params) -> Call:
        inputs, all_params = self.bind(operands, params)
        specs = self.signature.inputs
        arrays = {i: x for i, x in enumerate(inputs) if isinstance(x, Layout)}
        meeting = [x.dtype for i, x in arrays.items() if specs[i].role in PROMOTED]
        promoted = dtypes.promote(*(meeting or [x.dtype for x in arrays.values()][:1]))
        described = [
            CallOperand(x.name, x.role, arrays.get(i), share_read=x.role != "like")
            for i, x in enumerate(specs)
        ]
        for i in (i for i in arrays if specs[i].role == "index"):
            domain, shares = _SmallCall(self, inputs, all_params).follow_index(i)
            described[i] = described[i]._replace(domain=domain)
            for j, share in shares.items():
                described[j] = described[j]._replace(share_read=min(share, described[j].share_read))
        outputs = (x.in_call(promoted if x.dtype is None else x.dtype, None, promoted) for x in self.outputs)
        return Call(tuple(x for x in described if x.name not in params), tuple(outputs), promoted)


class _SmallCall:
    """A call with every dimension a few elements long, on which the reference shows how it uses an index."""

    def __init__(self, contract: Contract, inputs: Sequence[Any], params: Params) -> None:
        self._contract, self._params = contract, params
        self._layouts = {i: x for i, x in enumerate(inputs) if isinstance(x, Layout)}
        self._dims = {i: _dims_of(contract.signature.inputs[i], x) for i, x in self._layouts.items()}
        self._sizes = {
            dim: size
            for i, x in self._layouts.items()
            for dim, size in zip(self._dims[i], x.shape, strict=True)
        }
        # All differ, so that a size tells its dimension, and all are even, for references that halve one.
        self._small = {dim: int(dim) if dim.isdecimal() else 4 + 2 * i for i, dim in enumerate(self._sizes)}
        self._inputs = list(inputs)
        rng = np.random.default_rng(0)
        for i, layout in self._layouts.items():
            is_index = contract.signature.inputs[i].role == "index"
            values = rng.integers(1, 8, [self._small[dim] for dim in self._dims[i]]) * (not is_index)
            self._inputs[i] = values if is_index else dtypes.widen(values.astype(layout.dtype))

    def follow_index(self, index: int) -> tuple[Domain, dict[int, float]]:
        """Its domain, and by position the share that is read of each array from which it gathers."""
        counts = {name: value for name, value in self._params.items() if type(value) is int and value > 0}
        bound = self._contract.signature.inputs[index].domain
        bound = bound or next(
            (name for name, size in (self._small | counts).items() if self._ends_at(index, size)), None
        )
        if bound is None:
            return Domain(max([_FEW, *counts.values()]), strict=False), {}
        size = self._sizes[bound] if bound in self._sizes else operator.index(self._params[bound])
        if size < 1 and self._layouts[index].size:
            raise ValueError(f"{self._contract.name}: an index needs `{bound}` to be 1 or more.")
        shares = {}
        for i, dims in self._dims.items():
            if i != index and bound in dims and self._gathers(i, dims.index(bound)):
                picks = prod(self._sizes[dim] for dim in self._dims[index] if dim == bound or dim not in dims)
                shares[i] = min(1, picks / max(size, 1))
        return Domain(size, strict=True), shares

    def _ends_at(self, index: int, size: int) -> bool:
        last, past = (self._results({index: self._inputs[index] + value}) for value in (size - 1, size))
        return last is not None and past is None

    def _gathers(self, position: int, axis: int) -> bool:
        """Whether, with every index at 0, the results ignore all else along that axis."""
        before = self._results({})
        for value in (0, 100):
            changed = self._inputs[position].copy()
            np.moveaxis(changed, axis, 0)[1:] = value
            after = self._results({position: changed})
            if before is None or after is None or not all(map(np.array_equal, before, after)):
                return False
        return True

    def _results(self, changes: Mapping[int, np.ndarray]) -> tuple[Any, ...] | None:
        """None if the reference raises. Where that is its own bug, the real call shows it."""
        inputs = [changes.get(position, x) for position, x in enumerate(self._inputs)]
        try:
            with np.errstate(all="ignore"):
                return self._contract.apply_reference(inputs, self._params)
        except Exception:
            return None


def _dims_of(operand: Operand, layout: Layout) -> tuple[str, ...]:
    """Dimensions with no name are told apart by their sizes."""
    if operand.dims is not None and len(operand.dims) == len(layout.shape):
        return operand.dims
    return tuple(f"size {size}" for size in layout.shape)
