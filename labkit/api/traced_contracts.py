"""The contracts of ops that have a graph, which tells their results."""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from labkit import dtypes
from labkit.dtypes import DType
from labkit.layout import aligned
from labkit.spec.contract import Call, CallOperand, CallOutput, Contract, Output, Params
from labkit.spec.signature import Operand
from labkit.trace.formula import Applied, Formula
from labkit.trace.nodes import Argument, Traced, axes_of_arguments, stand_ins

# While a chain is tried out: each op that it calls, with the parameters that it gives.
steps_called: ContextVar[list[tuple[Contract, Params]] | None] = ContextVar("steps", default=None)


class TracedContract(Contract):
    def _note(self, params: Params) -> None:
        if (steps := steps_called.get()) is not None:
            steps.append((self, params))

    def infer(self, operands: Sequence[Any], params: Params) -> Call:
        inputs, all_params = self.bind(operands, params)
        traced = stand_ins(inputs)
        return self._call(traced, self.trace(traced, all_params), len(operands), params)

    def _call(self, traced: Sequence[Traced], roots: Sequence[Traced], supplied: int, params: Params) -> Call:
        first = roots[0]
        promoted = first.promoted if self.converts_operands and isinstance(first, Applied) else first.dtype
        promoted = dtypes.as_dtype(promoted)
        outputs = self._outputs(self.outputs[0], roots, promoted)
        roles, axes = {x.name: x.role for x in self.operands(params)}, axes_of_arguments(first)

        def describe(spec: Operand) -> CallOperand:
            node, role = traced[self.signature.input_names.index(spec.name)], roles.get(spec.name, spec.role)
            if not isinstance(node, Argument):
                return CallOperand(spec.name, role, None)
            strict = [domain for domain in node.domains if domain.strict]
            domain = min(strict) if strict else max(node.domains, default=None)
            return CallOperand(spec.name, role, node.layout, axes.get(node.position), domain, role != "like")

        return Call(tuple(map(describe, self.signature.supplied(params)[:supplied])), outputs, promoted)

    @staticmethod
    def _outputs(each: Output, roots: Sequence[Traced], promoted: DType) -> tuple[CallOutput, ...]:
        """Only a trace tells how many there are, so they share one declaration."""
        outputs = [each.in_call(dtypes.as_dtype(root.dtype), root.shape, promoted) for root in roots]
        return tuple(x._replace(name=f"result {i}" if len(roots) > 1 else "") for i, x in enumerate(outputs))


@dataclass(frozen=True, eq=False)
class FormulaContract(TracedContract):
    """Of one C++ expression."""

    formula: Formula
    converts_operands = True

    def _traced_with(self) -> tuple[Any, ...]:
        return self.formula.promote, self.formula.out_dtype, self.formula.derivative

    def trace(self, inputs: Sequence[Traced], params: Params) -> tuple[Traced, ...]:
        self._note(params)
        return (self.formula(*inputs, **params),)

    def apply_reference(self, inputs: Sequence[Any], params: Params) -> tuple[Any, ...]:
        """The reference takes the operands alone."""
        assert self.reference is not None
        return (self.reference(*aligned(inputs, params.get(self.samples.axis))),)
