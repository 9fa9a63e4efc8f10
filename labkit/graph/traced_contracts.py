"""The contracts of ops that have a graph, which tells their results."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from traceback import extract_tb
from typing import Any

from labkit import dtypes
from labkit.errors import TraceError
from labkit.graph.contract import RANKS, REFUSALS, Call, CallOperand, Contract, Params, Samples
from labkit.graph.formula import Applied, Formula, check_role, keep_wide
from labkit.graph.nodes import Argument, Expanded, Traced, axes_of_arguments, name_line, stand_ins
from labkit.graph.signature import Operand
from labkit.layout import Layout, aligned, dense_strides

_SAMPLE_DTYPES = {"mask": dtypes.BOOL, "index": dtypes.INT64}
# While a chain is tried out: each op that it calls, with the parameters that it gives.
_steps: ContextVar[list[tuple[Contract, Params]] | None] = ContextVar("steps", default=None)


class _TracedContract(Contract):
    def _note(self, params: Params) -> None:
        if (steps := _steps.get()) is not None:
            steps.append((self, params))

    def infer(self, operands: Sequence[Any], params: Params) -> Call:
        inputs, all_params = self.bind(operands, params)
        traced = stand_ins(inputs)
        roots = self.trace(traced, all_params)
        first = roots[0]
        promoted = first.promoted if self.converts_operands and isinstance(first, Applied) else first.dtype
        promoted = dtypes.as_dtype(promoted)
        outputs = tuple(
            output.in_call(dtypes.as_dtype(root.dtype), root.shape, promoted)
            for output, root in zip(self.outputs, roots, strict=True)
        )
        roles, axes = {x.name: x.role for x in self.operands(params)}, axes_of_arguments(first)

        def describe(spec: Operand) -> CallOperand:
            node, role = traced[self.signature.input_names.index(spec.name)], roles.get(spec.name, spec.role)
            if not isinstance(node, Argument):
                return CallOperand(spec.name, role, None)
            strict = [domain for domain in node.domains if domain.strict]
            domain = min(strict) if strict else max(node.domains, default=None)
            return CallOperand(spec.name, role, node.layout, axes.get(node.position), domain, role != "like")

        return Call(tuple(map(describe, self.signature.supplied(params)[: len(operands)])), outputs, promoted)


@dataclass(frozen=True, eq=False)
class FormulaContract(_TracedContract):
    """Of one C++ expression."""

    formula: Formula
    converts_operands = True

    def trace(self, inputs: Sequence[Traced], params: Params) -> tuple[Traced, ...]:
        self._note(params)
        return (self.formula(*inputs, **params),)

    def apply_reference(self, inputs: Sequence[Any], params: Params) -> tuple[Any, ...]:
        """The reference takes the operands alone."""
        assert self.reference is not None
        return (self.reference(*aligned(inputs, params.get(self.samples.axis))),)


@dataclass(frozen=True, eq=False)
class ChainContract(_TracedContract):
    """Of a function made of other ops."""

    function: Callable[..., Any]
    wide: bool

    def operands(self, params: Params) -> list[Operand]:
        """An operand that was given no role takes the one that its steps ask for."""
        operands, errors = super().operands(params), []
        for rank in RANKS:
            while True:
                error, asked = self._try(operands, {**self.samples.usual, **params}, rank)
                if not error:
                    return operands
                revised = [
                    x._replace(role=asked.get(x.name) or x.role) if x.role == "value" else x for x in operands
                ]
                if revised == operands:
                    break
                operands = revised
            errors.append(error)
        if all(isinstance(error, TraceError) for error in errors):
            raise errors[-1]
        return operands

    def samples_for(self, params: Params) -> Samples:
        """A parameter that it hands on to a step is tried at that step's samples."""
        given, operands = (
            {**self.signature.param_defaults, **self.samples.usual, **params},
            self.operands(params),
        )
        steps: list[tuple[Contract, Params]] = []
        token = _steps.set(steps)
        try:
            for rank in RANKS:
                self._try(operands, given, rank)
        finally:
            _steps.reset(token)
        samples = self.samples
        for step, passed in steps:
            handed_on = {name for name in passed if name in given and passed[name] is given[name]}
            varied = [x for x in step.samples.varied if x.keys() <= handed_on and x not in samples.varied]
            samples = replace(samples, varied=[*samples.varied, *varied])
            if step.samples.axis in handed_on:
                samples = replace(samples, axis=step.samples.axis)
            if step.samples.huge.keys() & handed_on:
                samples = replace(samples, huge=step.samples.huge)
        return samples

    def _try(
        self, operands: Sequence[Operand], params: Params, rank: int
    ) -> tuple[Exception | None, dict[str, str]]:
        """What a small call raises, and the roles that were asked for."""
        shape = (3,) * rank
        samples = [
            3
            if x.role == "fill"
            else Layout(_SAMPLE_DTYPES.get(x.role, dtypes.FLOAT32), shape, dense_strides(shape))
            for x in operands
        ]
        if self.samples.dtype:
            params = {self.samples.dtype: "float32", **params}
        traced: list[Traced] = []
        try:
            inputs, params = self.bind(samples, params)
            traced = stand_ins(inputs)
            self.trace(traced, params)
        except REFUSALS as error:
            named = zip(self.signature.input_names, traced, strict=False)
            return error, {name: x.asked_role for name, x in named if isinstance(x, Argument)}
        return None, {}

    def trace(self, inputs: Sequence[Traced], params: Params) -> tuple[Traced, ...]:
        self._note(params)
        for spec, operand in zip(self.signature.inputs, inputs, strict=True):
            check_role(self.name, spec, operand)
        args, keywords = self.signature.arrange(inputs, params)
        already_wide = keep_wide.get()
        token = keep_wide.set(self.wide or already_wide)
        try:
            result = self.function(*args, **keywords)
        except (TypeError, AttributeError) as error:
            raise _with_line(error) from error.__cause__
        finally:
            keep_wide.reset(token)
        roots = (result,) if len(self.outputs) == 1 else tuple(result)
        if not all(isinstance(root, Traced) for root in roots):
            raise TraceError(f"{self.name} must return one traced value, not {type(result).__name__}.")
        return roots if already_wide else tuple(map(_rounded, roots))


def _with_line(error: Exception) -> Exception:
    """Other libraries refuse a traced value in their own words, which name its class and not the line."""
    classes = ("Argument", "Applied", "Scalar", "Expanded", "Positions")
    if isinstance(error, TraceError) or not any(f"{name}'" in str(error) for name in classes):
        return error
    own, *inner = extract_tb(error.__traceback__)
    last = [frame for frame in inner if frame.filename == inner[0].filename][-1] if inner else own
    line = name_line(last.filename, last.lineno or 0)
    return TraceError(f"Only labkit's ops and operators can be traced, and this is neither ({error}).{line}")


def _rounded(result: Traced) -> Traced:
    if isinstance(result, Expanded):
        return replace(result, source=_rounded(result.source))
    return replace(result, rounds=True) if isinstance(result, Applied) else result
