"""Ops that have a graph, which tells their results."""

from abc import abstractmethod
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

from labkit import dtypes
from labkit.api.definition import OpDefinition
from labkit.api.fp8_casts import with_own_casts
from labkit.dtypes import DType
from labkit.layout import aligned
from labkit.spec.call import Call, CallOperand, CallOutput, Params, Separable
from labkit.spec.contract import Contract, Output, Parameters
from labkit.spec.signature import Operand, Signature
from labkit.trace.exact import exact
from labkit.trace.formula import Applied, Formula, steps_in_order
from labkit.trace.nodes import NOWHERE, Argument, Positions, Scalar, Traced, stand_ins, without_new_axes
from labkit.trace.views import moves_elements
from labkit.trace.walks import placed_nodes

# While a chain is resolved: the parameters of each op that it calls, and the values that it gives them.
steps_called: ContextVar[list[tuple[Parameters, Params]] | None] = ContextVar("steps", default=None)
# While a gradient is traced for a check of its derivatives: each op that it calls, by its signature.
ops_called: ContextVar[dict[Signature, OpDefinition] | None] = ContextVar("ops_called", default=None)


class TracedDefinition(OpDefinition):
    def _note(self, params: Params) -> None:
        if (ops := ops_called.get()) is not None:
            ops[self.signature] = self
        if (steps := steps_called.get()) is not None:
            steps.append((self.parameters, params))

    def _infer(self, resolved: Sequence[Operand], operands: Sequence[Any], params: Params) -> Call:
        inputs, all_params = self.signature.complete(operands, params)
        traced = stand_ins(inputs)
        roots = self.trace(traced, all_params)
        roles, axes = {x.name: x.role for x in resolved}, _axes_of_arguments(roots)

        def describe(spec: Operand) -> CallOperand:
            node, role = traced[self.signature.input_names.index(spec.name)], roles.get(spec.name, spec.role)
            if not isinstance(node, Argument):
                return CallOperand(spec.name, role, None)
            strict = [domain for domain in node.domains if domain.strict]
            domain = min(strict) if strict else max(node.domains, default=None)
            return CallOperand(spec.name, role, node.layout, axes.get(node.position), domain, role != "like")

        described = tuple(map(describe, self.signature.supplied(params)[: len(operands)]))
        promoted = self._promoted(roots[0])
        outputs = outputs_of(self.outputs[0], roots, promoted)
        call = Call(described, outputs, promoted, self._apply_reference, separable=_separable(roots))
        call = self._refined(call, resolved, traced, roots, params)
        if call.reference and any(step.dtype in dtypes.FP8 for step in steps_in_order(roots)):
            return call._replace(reference=partial(with_own_casts, call.reference))
        return call

    def _promoted(self, root: Traced) -> DType:
        return dtypes.as_dtype(root.dtype)

    @abstractmethod
    def _refined(
        self,
        call: Call,
        resolved: Sequence[Operand],
        traced: Sequence[Traced],
        roots: Sequence[Traced],
        params: Params,
    ) -> Call:
        """With what only this kind of definition knows."""


def outputs_of(each: Output, roots: Sequence[Traced], promoted: DType) -> tuple[CallOutput, ...]:
    """Only a trace tells how many there are, so they share one declaration."""
    outputs = [each.in_call(dtypes.as_dtype(root.dtype), root.shape, promoted) for root in roots]
    return tuple(x._replace(name=f"result {i}" if len(roots) > 1 else "") for i, x in enumerate(outputs))


def _axes_of_arguments(roots: Sequence[Traced]) -> dict[int, tuple[int, ...] | None]:
    """Where each array's dimensions lie in the results, by its position. None unless in just one way."""
    found: dict[int, tuple[int, ...] | None] = {}
    for node, axes in placed_nodes([root for root in roots if root.shape == roots[0].shape]):
        if isinstance(node, Argument):
            found[node.position] = None if node.position in found or NOWHERE in axes else axes
    return found


def _separable(roots: Sequence[Traced]) -> Separable:
    """All axes but those along which the graph counts."""
    steps = steps_in_order(roots)
    applied = [step for step in steps if isinstance(step, Applied)]
    is_uniform = len({x.shape for x in roots}) == 1 and None not in _axes_of_arguments(roots).values()
    if len(applied) < len(steps) or not is_uniform or moves_elements(roots):
        return Separable()
    counted = {axis for node, axes in placed_nodes(roots) if isinstance(node, Positions) for axis in axes}
    # A function may put a size into a number, as in x / x.shape[0], or choose its steps by one.
    operands = (without_new_axes(x) for step in applied for x in step.operands)
    numbers = [exact(x.sample) if isinstance(x, Scalar) else getattr(x, "position", None) for x in operands]
    axes = tuple(axis for axis in range(roots[0].ndim) if axis not in counted)
    return Separable(axes, ([(step.formula.expression, step.dtype) for step in applied], numbers))


@dataclass(frozen=True, eq=False)
class FormulaDefinition(TracedDefinition):
    """By one C++ expression."""

    formula: Formula

    def resolve(self, params: Params) -> Contract:
        operands = self._supplied(params)
        return self._contract(operands, partial(self._infer, operands), pointwise=True)

    def trace(self, inputs: Sequence[Traced], params: Params) -> tuple[Traced, ...]:
        self._note(params)
        return (self.formula(*inputs, **params),)

    def _promoted(self, root: Traced) -> DType:
        assert isinstance(root, Applied)
        return root.promoted

    def _refined(self, call: Call, *_: Any) -> Call:
        return call._replace(converts=True)

    def _traced_with(self) -> tuple[Any, ...]:
        return self.formula.promote, self.formula.out_dtype, self.formula.derivative

    def _apply_reference(self, inputs: Sequence[Any], params: Params) -> tuple[Any, ...]:
        """The reference takes the operands alone."""
        return (self.formula.reference(*aligned(inputs, params.get(self.parameters.start))),)
