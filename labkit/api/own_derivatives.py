"""The derivatives that a user has written, with the values that each meets inside a gradient."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from labkit import dtypes
from labkit.api.definition import OpDefinition
from labkit.api.op import Op
from labkit.api.traced_definition import ops_called
from labkit.dtypes import FLOAT64, DType
from labkit.layout import Layout, dense_strides
from labkit.spec.call import Params
from labkit.trace.backward import ChainCall, DerivativeUse, derivative_uses
from labkit.trace.formula import Applied, steps_in_order
from labkit.trace.nodes import Argument, Scalar, Traced, stand_ins
from labkit.trace.step_references import StepReferences
from labkit.trace.views import moves_elements

_BUILTIN_MODULES = ("labkit.ops.", "labkit.trace.")

# From a step's inputs to its results.
Forward = Callable[[Sequence[Any]], Sequence[Any]]


class Input(NamedTuple):
    """Of an op that has a user's derivative."""

    op: str
    name: str
    code: object


@dataclass(frozen=True, eq=False)
class Sample:
    """What a derivative gave for one input of its op, on one set of values. Floats are float64."""

    input: Input
    names: Sequence[str]  # of all the inputs
    inputs: Sequence[Any]
    params: Params
    position: int  # of the input
    cotangents: Sequence[np.ndarray]
    gradient: np.ndarray
    pointwise: bool  # each element of the input reaches only its own place in the results
    references: Sequence[Forward]  # the op's own if it has one, then that of its steps
    overflows: bool = False  # or underflows: a step on the way to the gradient

    @property
    def floats(self) -> list[Any]:
        return [x for x in self.inputs if np.asarray(x).dtype.kind == "f"]

    @property
    def is_in_range(self) -> bool:
        return not self.overflows and all(np.isfinite(x).all() for x in self.floats)


class OwnDerivatives:
    """Those behind one call of a gradient, at any depth. `inputs` are those whose gradients it needs."""

    def __init__(self, gradient: Op, operands: Sequence[Any], params: Params) -> None:
        """`operands`: a Layout or a number for each."""
        self._complete = partial(gradient.definition.signature.complete, params=params)
        inputs, all_params = self._complete(operands)
        uses: list[DerivativeUse] = []
        ops: dict[Any, OpDefinition] = {}
        uses_token, ops_token = derivative_uses.set(uses), ops_called.set(ops)
        try:
            gradient.definition.trace(stand_ins(inputs), all_params)
        finally:
            derivative_uses.reset(uses_token)
            ops_called.reset(ops_token)
        self._steps = [_Use(use, ops, len(inputs)) for use in uses if _is_users(use.step)]
        self.inputs = [each for step in self._steps for each in step.inputs.values()]

    def samples(self, operands: Sequence[Any]) -> list[Sample]:
        """`operands`: the call's, with floats in float64."""
        inputs = self._complete(operands)[0]
        values = _Unrounded(inputs)
        events: list[str] = []
        with np.errstate(over="call", under="call", call=lambda event, _: events.append(event)):
            samples = [sample for step in self._steps for sample in step.samples(inputs, values)]
        return [replace(each, overflows=bool(events)) for each in samples]


def _function(step: Applied | ChainCall) -> object:
    derivative = step.derivative if isinstance(step, ChainCall) else step.formula.derivative
    return derivative.func if isinstance(derivative, partial) else derivative


def _is_users(step: Applied | ChainCall) -> bool:
    return not (getattr(_function(step), "__module__", None) or "").startswith(_BUILTIN_MODULES)


class _Use:
    """It is traced again on inputs of its own, so that one can move while the others stay."""

    def __init__(self, use: DerivativeUse, ops: dict[Any, OpDefinition], first_position: int) -> None:
        step = use.step
        self._use = use
        self._sources = step.inputs if isinstance(step, ChainCall) else step.operands
        own = [_as_argument(x, i) for i, x in enumerate(self._sources, first_position)]
        self._chain: OpDefinition | None = None
        self._params: Params = {}
        if isinstance(step, ChainCall):
            self._chain = ops[step.signature]
            self._params = {**step.signature.param_defaults, **step.params}
            self._roots = self._chain.trace(own, self._params)
            name, self._operands = step.signature.op_name, step.signature.inputs
        else:
            self._roots = (replace(step, operands=tuple(own)),)
            name, self._operands = step.formula.name, step.formula.inputs
        are_applied = all(isinstance(x, Applied) for x in steps_in_order(self._roots))
        self._is_elementwise = are_applied and not moves_elements(self._roots)
        code = getattr(_function(step), "__code__", None)  # as two ops may have one name
        self.inputs = {i: Input(name, self._operands[i].name, code) for i in use.gradients}

    def samples(self, outer: Sequence[Any], values: "_Unrounded") -> Iterator[Sample]:
        inputs = [values.given(x) for x in self._sources]
        params = {name: values.given(x) for name, x in self._params.items()}
        cotangents = [values.value(x) for x in self._use.cotangents]
        references = [partial(self._by_steps, outer)]
        if self._chain and self._chain.reference:
            references.insert(0, partial(self._by_reference, params))
        names = [x.name for x in self._operands]
        for position, gradient in self._use.gradients.items():
            shape = self._sources[position].shape
            yield Sample(
                self.inputs[position],
                names,
                inputs,
                params,
                position,
                cotangents,
                np.zeros(shape) if gradient is None else values.value(gradient),
                self._is_elementwise and all(root.shape == shape for root in self._roots),
                references,
            )

    def _by_steps(self, outer: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
        values = _Unrounded([*outer, *inputs])
        return self._floats([values.value(root) for root in self._roots])

    def _by_reference(self, params: Params, inputs: Sequence[Any]) -> list[Any]:
        assert self._chain
        given = [_for_reference(x, spec.role) for x, spec in zip(inputs, self._operands, strict=True)]
        return self._floats(self._chain._apply_reference(given, params))

    def _floats(self, results: Sequence[Any]) -> list[np.ndarray]:
        """Nothing flows through a bool or an integer."""
        return [
            np.broadcast_to(np.asarray(x if root.kind == "f" else 0, FLOAT64), root.shape)
            for x, root in zip(results, self._roots, strict=True)
        ]


def _as_argument(x: Traced, position: int) -> Traced:
    if isinstance(x, Scalar):
        return x
    dtype = dtypes.as_dtype(x.dtype)
    return Argument(dtype, x.shape, position, Layout(dtype, x.shape, dense_strides(x.shape)))


def _for_reference(x: Any, role: str) -> Any:
    """It may write to its arrays."""
    if role in ("mask", "truth"):
        return np.asarray(x) != 0
    return np.array(x) if isinstance(x, np.ndarray) else x


class _Unrounded(StepReferences):
    """Every float stays in float64, as a rounding has no slope."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        super().__init__(inputs, _unrounded)

    def given(self, x: Any) -> Any:
        """As a reference takes it."""
        if isinstance(x, Scalar):
            return x.sample
        return self.value(x) if isinstance(x, Traced) else x

    def _converted(self, operand: Traced, value: Any, dtype: DType) -> Any:
        if dtype in dtypes.FLOATS:
            return np.asarray(value, FLOAT64)
        return super()._converted(operand, value, dtype)


def _unrounded(value: Any, dtype: DType, *_: Any) -> Any:
    return np.asarray(value, FLOAT64) if dtype in dtypes.FLOATS else dtypes.cast(value, dtype)
