"""The contract of an op that is declared by its dimensions and its reference."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from labkit import dtypes
from labkit.graph.contract import Call, CallOperand, Contract, Params
from labkit.graph.index_probe import IndexProbe
from labkit.graph.nodes import Domain, Traced
from labkit.graph.signature import PROMOTED
from labkit.layout import Layout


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
        if any(x.role == "index" and x.layout for x in described):
            described = self._with_indices(described, inputs, all_params)
        outputs = (x.in_call(promoted if x.dtype is None else x.dtype, None, promoted) for x in self.outputs)
        return Call(tuple(x for x in described if x.name not in params), tuple(outputs), promoted)

    def _with_indices(
        self, operands: list[CallOperand], inputs: Sequence[Any], params: Params
    ) -> list[CallOperand]:
        """With each index's domain, and the share that is read of each array that one gathers from."""
        probe = IndexProbe(partial(self.apply_reference, params=params), self.signature.inputs, inputs)
        counts = [value for value in params.values() if isinstance(value, int)]
        shares = probe.shares_read()
        for i, spec in enumerate(self.signature.inputs):
            operand = operands[i]
            if i in shares:
                operands[i] = operand._replace(share_read=shares[i] * operand.share_read)
            elif spec.role == "index" and operand.layout:
                if spec.domain:
                    domain = Domain(operator.index({**params, **probe.sizes}[spec.domain]), strict=True)
                else:
                    domain = probe.domain(i, counts)
                if domain.size < 1 and operand.layout.size:
                    raise ValueError(f"{self.name}: {spec.name} has nothing to index.")
                operands[i] = operand._replace(domain=domain, gathers=bool(shares))
        return operands
