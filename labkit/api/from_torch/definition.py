"""An op that is declared by a PyTorch function."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from math import prod
from typing import Any

import numpy as np
from torch import nn

from labkit import dtypes
from labkit.api.definition import OpDefinition
from labkit.api.from_torch.arguments import with_keywords
from labkit.api.from_torch.dimensions import shrunk
from labkit.api.from_torch.domains import is_length
from labkit.api.from_torch.forecast import Forecast
from labkit.api.from_torch.gradient import gradient_definition
from labkit.api.from_torch.kernel import traced, watched, why_not
from labkit.api.from_torch.limits import LimitSearch
from labkit.api.from_torch.modules import WithWeights, require_same_weights, weights_of
from labkit.api.from_torch.printing import as_lines, spelled_sizes, spelled_values
from labkit.api.from_torch.probe import Probe
from labkit.api.from_torch.products import count_products
from labkit.api.from_torch.reads import shares_needed
from labkit.api.from_torch.reference import TorchReference
from labkit.api.from_torch.strides import require_strides
from labkit.api.gathers import find_gathers
from labkit.api.reference_definition import ReferenceDefinition
from labkit.api.roundings import History
from labkit.layout import Layout
from labkit.numerics.bounds.bounded import Arithmetic
from labkit.spec.call import Call, CallOperand, CallOutput, Params
from labkit.spec.contract import Contract, Origin
from labkit.spec.dimensions import spelled
from labkit.spec.signature import spelled_operand
from labkit.trace.exact import exact
from labkit.trace.nodes import Traced


@dataclass(frozen=True, eq=False, kw_only=True)
class TorchDefinition(ReferenceDefinition):
    reference: Callable[..., Any]
    examples: Sequence[Layout]
    probe: Probe  # a small call that it takes
    limits: Mapping[str, range] = field(default_factory=dict)
    untried: Sequence[str] = ()

    @cached_property
    def origin(self) -> Origin:  # type: ignore[override]
        return Origin("torch", with_keywords(self.reference), self.examples, self._as_function, self.untried)

    @cached_property
    def lengths(self) -> list[str]:
        return [x.name for i, x in enumerate(self.probe.operands) if is_length(self.probe, i)]

    def trace(self, inputs: Sequence[Traced], params: Params) -> tuple[Traced, ...]:  # type: ignore[override]
        return traced(self.reference, self.signature, inputs, {**self.signature.param_defaults, **params})

    @cached_property
    def why_no_kernel(self) -> str:  # type: ignore[override]
        reason = why_not(self, self.examples, self.probe.params)
        if not reason and self.probe.depends_on_grad_mode():
            return "Its results depend on whether gradients are enabled, and one kernel serves both."
        return reason

    def _traced_with(self) -> tuple[Any, ...]:
        return watched(self.reference)

    def resolve(self, params: Params, has_shapes: bool = False) -> Contract:
        """`has_shapes`: measure the outputs' shapes where no formula gives them."""
        calls = _Calls(self, has_shapes)
        forecast = calls.forecast({**self.probe.params, **params})
        limits = self.limits
        if forecast and forecast.probe.sizes != self.probe.sizes:  # these parameters ask for other sizes
            limits = LimitSearch(forecast.probe).limits(
                [name for name in self.probe.sizes if name not in self.sizes]
            )
        return self._contract(
            self._supplied(params),
            calls.infer,
            broadcasts=False,
            by_rows=True,
            has_run=bool(forecast),
            sizes=self.sizes,
            limits=limits,
            cost=forecast,
        )

    def gradient(self, name: str, wrt: tuple[str, ...] | None) -> OpDefinition:
        return gradient_definition(self, partial(self.resolve, has_shapes=True), name, wrt)

    def _as_function(self, impl: Callable[..., Any]) -> Callable[..., Any]:
        if not isinstance(impl, nn.Module):
            return with_keywords(impl)
        if isinstance(self.reference, WithWeights):
            return self.reference.alike(impl)
        require_same_weights(self.name, {}, impl, weights_of(impl))
        return WithWeights(
            impl, sum(name in self.signature.input_names for name in self.signature.positional), ()
        )

    def declaration(self) -> str:
        returned = zip(self.outputs, Forecast(self.probe, self.limits).dims, strict=False)
        facts = {
            "inputs": " ".join(map(spelled_operand, self.signature.inputs)),
            "outputs": " ".join(f"{x.name}[{spelled(dims)}]" for x, dims in returned),
            "mutates": " ".join(x.name for x in self.outputs if x.mutated),
            "params": " ".join(f"{name}={value!r}" for name, value in self.probe.params.items()),
            "sizes": spelled_sizes(self.sizes, self.limits),
            "values": spelled_values(self.signature.inputs),
            "examples": "; ".join(f"{x.dtype}[{'x'.join(map(str, x.shape))}]" for x in self.examples),
            "kernel": "labkit's own" if self.has_kernel else f"none. {self.why_no_kernel}",
        }
        return as_lines(f"{self.name}, from PyTorch", facts)


class _Calls:
    """What one contract has learnt of the function, by parameters and dtypes."""

    def __init__(self, definition: TorchDefinition, has_shapes: bool) -> None:
        self._definition, self._has_shapes = definition, has_shapes
        self._forecasts: dict[object, Forecast | None] = {}
        self._histories: dict[object, list[tuple[dtypes.DType, History]]] = {}
        self._gathers: Any = None

    def forecast(self, params: Params) -> Forecast | None:
        """None if the function takes no small call with these."""
        if (key := exact(dict(params))) not in self._forecasts:
            own = self._definition
            probe = replace(own.probe, params=params).at(
                {name: params[name] for name in own.parameters.sizes}
            )
            larger = probe.at(
                {name: 32 * n for name, n in probe.sizes.items() if name not in own.sizes and n < 32}
            )
            self._forecasts[key] = None
            with suppress(Exception):  # a user's reference may raise anything
                probe = probe if probe.attempt() else shrunk(larger, [*own.sizes, *own.parameters.sizes])
                # One such as inplace=True makes it another op.
                if set(probe.mutated()) <= {x.name for x in own.outputs if x.mutated}:
                    self._forecasts[key] = Forecast(probe, own.limits)
        return self._forecasts[key]

    def infer(self, operands: Sequence[Any], params: Params) -> Call:
        own = self._definition
        params = {**own.parameters.usual, **params}
        inputs, all_params = own.signature.complete(operands, params)
        for name, x in zip(own.signature.input_names, inputs, strict=True):
            if not isinstance(x, Layout):
                raise TypeError(f"{own.name}: {name} must be an array, as its example is.")
        if not (forecast := self.forecast(all_params)):
            raise ValueError(
                f"{own.name}: with {all_params}, the reference raises, or writes to an input that it did not "
                "write to before."
            )
        call = own.described(operands, params, partial(self._with_indices, forecast))
        mutated = [x.written_to for x in call.outputs if x.written_to is not None]
        reference = TorchReference(own.reference, own.signature, [x.dtype for x in inputs], mutated)
        require_strides(reference, inputs, all_params, forecast.writes)
        made = self._histories_of(replace(forecast.probe, reference=reference))
        if (count := len(made) - len(mutated)) != len(call.returned):
            raise ValueError(f"{own.name}: the reference gives {count} results, not {len(call.returned)}.")

        def output(number: int, described: CallOutput) -> CallOutput:
            x, (dtype, history) = described, made[number]
            if x.returned:
                is_declared = own.outputs[number].dtype is not None
                x = own.outputs[number].in_call(x.dtype if is_declared else dtype, x.shape, call.promoted)
            if described.is_open:
                shape_at = forecast.measured_shape if self._has_shapes else forecast.shape
                x = x._replace(shape=shape_at(number, call.sizes), is_open=True)
            is_exact = x.dtype == dtype and dtype in dtypes.FLOATS and history.is_exact(dtype, call.numbers)
            return x.as_exact(history.picks_zeros) if is_exact and not x.atol else x

        call = call._replace(
            outputs=tuple(output(*each) for each in enumerate(call.outputs)),
            reference=reference,
            largest_step=forecast.largest_step({name: prod(size) for name, size in call.sizes.items()}),
            is_translated=True,
            is_exact_on=partial(_is_exact_on, reference, call),
            shares_needed=cache(partial(shares_needed, own, reference, inputs, all_params)),
        )
        return call._replace(products=partial(count_products, call, inputs, all_params, forecast.ops))

    def _histories_of(self, probe: Probe) -> list[tuple[dtypes.DType, History]]:
        if (key := (exact(dict(probe.params)), *probe.reference.dtypes)) not in self._histories:
            self._histories[key] = probe.reference.histories(probe.arrays(), probe.params)
        return self._histories[key]

    def _with_indices(self, forecast: Forecast, operands: list[CallOperand], *call: Any) -> list[CallOperand]:
        own, probe = self._definition, forecast.probe
        if self._gathers is None:
            self._gathers = {}
            with suppress(Exception):  # it counts on what the arrays hold
                mutated = [own.signature.input_names.index(x.name) for x in own.outputs if x.mutated]
                reference = partial(replace(probe.reference, mutated=mutated), params=probe.params)
                self._gathers = find_gathers(reference, probe.arrays(), own.signature.inputs, probe.sizes)
        return [
            x._replace(is_length=x.name in own.lengths)
            for x in own.with_domains(operands, call[-1], self._gathers)
        ]


@np.errstate(all="ignore")
def _is_exact_on(
    reference: TorchReference, call: Call, inputs: Sequence[Any], params: Params, number: int
) -> bool:
    """Not if two values are stored in one place, which leaves a result open."""
    dtype, history = reference.histories([x.copy() for x in inputs], params)[number]
    if not history.is_exact(dtype, call.numbers):
        return False
    arithmetic = Arithmetic(call.promoted)
    bounded = reference(list(map(arithmetic.exact, inputs)), params)[number]
    return not (arithmetic.has_collision and np.isinf(bounded.bound).any())
