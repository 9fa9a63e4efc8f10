"""The backward pass of an op from PyTorch. Its reference is autograd's, and its kernel is the engine's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from labkit import dtypes
from labkit.api.definition import OpDefinition
from labkit.api.from_torch.forecast import UNKNOWN, Forecast
from labkit.api.from_torch.kernel import why_not
from labkit.api.from_torch.products import count_backward
from labkit.api.from_torch.reads import shares_needed
from labkit.api.from_torch.reference import TorchReference
from labkit.api.gradient import by_tracing, with_cotangents
from labkit.api.index_probe import are_equal
from labkit.api.op import Op
from labkit.errors import TraceError
from labkit.frameworks.torch_autograd import BothPasses
from labkit.layout import Layout, dense_strides
from labkit.spec.call import Call, CallOperand, Params
from labkit.spec.contract import AUTO, Contract, Output
from labkit.spec.dimensions import Dim
from labkit.spec.signature import Operand
from labkit.trace.nodes import Traced, stand_ins


def gradient_definition(
    forward: OpDefinition, resolve: Callable[[Params], Contract], name: str, wrt: tuple[str, ...] | None
) -> "TorchGradient":
    """`resolve` gives the forward op's contract, with the shapes of all its outputs."""
    assert forward.origin
    inputs = dict(zip(forward.signature.input_names, forward.origin.examples, strict=True))
    floats = [each for each, x in inputs.items() if x.dtype in dtypes.FLOATS]
    if others := [each for each in wrt or () if each not in floats]:
        raise TypeError(
            f"{forward.name}: only a float has a gradient, and {others[0]} is {inputs[others[0]].dtype}."
        )
    count = sum(not x.mutated for x in forward.outputs)
    if not floats or not count:
        raise TypeError(
            f"{forward.name} has no derivative: it {'returns nothing' if floats else 'takes no floats'}."
        )
    dims = {x.name: x.dims for x in forward.signature.inputs}
    outputs = tuple(Output(ulp=AUTO, name=f"d{each}", dims=dims[each]) for each in wrt or floats)
    return TorchGradient(
        name,
        with_cotangents(name, forward.signature, count),
        outputs,
        forward.dtypes,
        forward.reference,
        forward.parameters,
        usual_dtypes=forward.usual_dtypes,
        forward=forward,
        resolve_forward=resolve,
        wrt=wrt,
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class TorchGradient(OpDefinition):
    forward: OpDefinition
    resolve_forward: Callable[[Params], Contract]
    wrt: tuple[str, ...] | None

    origin = property(lambda self: self.forward.origin)

    @property
    def _count(self) -> int:
        """Of the cotangents."""
        return len(self.signature.inputs) - len(self.forward.signature.inputs)

    @cached_property
    def _traced(self) -> OpDefinition:
        return by_tracing(Op(self.forward), self.name, self.wrt, self._count)

    def trace(self, inputs: Sequence[Traced], params: Params) -> tuple[Traced, ...]:
        return self._traced.trace(inputs, params)

    @cached_property
    def why_no_kernel(self) -> str:  # type: ignore[override]
        if reason := self.forward.why_no_kernel:
            return reason
        params = {**self.signature.param_defaults, **self.parameters.usual}
        roots = self.forward.trace(stand_ins(self.origin.examples), params)
        cotangents = [Layout(dtypes.as_dtype(x.dtype), x.shape, dense_strides(x.shape)) for x in roots]
        return why_not(self, [*cotangents, *self.origin.examples], params)

    def _traced_with(self) -> tuple[Any, ...]:
        return (self.forward,)

    def resolve(self, params: Params) -> Contract:
        primal = self.resolve_forward(params)
        if not isinstance(forecast := primal.cost, Forecast):
            raise ValueError(
                f"{self.forward.name}: the reference raises on every small input with {dict(params)}."
            )
        cotangents = [_with_dims(*pair) for pair in zip(self.signature.inputs, forecast.dims, strict=False)]
        unread = cache(partial(self._unread, forecast))
        infer = partial(self._infer, primal, cotangents, unread)
        operands = [*cotangents, *primal.operands]
        return self._contract(
            operands, infer, broadcasts=False, by_rows=True, sizes=primal.sizes, primal=primal
        )

    def _reference(self, taken: Sequence[dtypes.DType]) -> TorchReference:
        assert self.reference
        places = [self.forward.signature.names.index(name) for name in self.wrt or ()]
        backward = partial(BothPasses(self.reference), _wrt=places)
        return TorchReference(backward, self.signature, taken, forward=self.reference)

    def _infer(
        self,
        primal: Contract,
        declared: Sequence[Operand],
        unread: Callable[[], Sequence[str]],
        operands: Sequence[Any],
        params: Params,
    ) -> Call:
        call = primal.infer(operands[self._count :], params)
        if not any(x.dtype in dtypes.FLOATS for x in call.returned):
            raise TraceError(f"{self.forward.name} has no derivative: it gives no floats.")
        cotangents = []
        for x, given, result in zip(declared, operands, call.returned, strict=False):
            if not isinstance(given, Layout) or given.shape != result.shape:
                raise ValueError(f"{self.name}: a cotangent must have its result's shape, {result.shape}.")
            own = x if given.dtype == call.promoted else x._replace(dtype=given.dtype)
            share = result.dtype in dtypes.FLOATS
            cotangents.append(
                CallOperand(x.name, x.role, given, None, None, share, False, own, call.operands[0].known)
            )
        layouts = {x.name: x.layout for x in call.operands if x.layout}
        inputs = [layouts[x.name.removeprefix("d")] for x in self.outputs]
        reference = self._reference([x.dtype for x in operands])
        backward = call._replace(
            operands=(
                *cotangents,
                *(x._replace(share_read=0) if x.name in unread() else x for x in call.operands),
            ),
            outputs=tuple(
                x.in_call(y.dtype, y.shape, call.promoted) for x, y in zip(self.outputs, inputs, strict=True)
            ),
            reference=reference,
            largest_step=max(call.largest_step, *(x.size for x in inputs)),
            flops=None,
            declared_bytes=None,
            canonical=None,
        )
        given, all_params = self.signature.complete(operands, {**self.parameters.usual, **params})
        return backward._replace(
            products=partial(count_backward, call, backward, given, all_params),
            shares_needed=cache(partial(shares_needed, self, reference, given, all_params)),
        )

    def _unread(self, forecast: Forecast) -> list[str]:
        """The floats on which no gradient depends, such as a bias. A kernel need not read them."""
        probe, rng = forecast.probe, np.random.default_rng(0)
        cotangents, arrays = [rng.standard_normal(x.shape) for x in probe.run().results], probe.arrays()
        reference = self._reference([*[dtypes.FLOAT32] * len(cotangents), *probe.reference.dtypes])

        def gradients(changed: int | None, factor: float = 1) -> Any:
            inputs = [
                x * (factor + rng.random(x.shape)) if i == changed else x.copy() for i, x in enumerate(arrays)
            ]
            try:
                return reference([*cotangents, *inputs], probe.params)
            except Exception:  # out of its domain
                return None

        usual = gradients(None)
        floats = [i for i, x in enumerate(arrays) if x.dtype == dtypes.FLOAT64]
        return [
            probe.operands[i].name
            for i in floats
            if all(are_equal(usual, gradients(i, k)) for k in (-100, 100))
        ]


def _with_dims(cotangent: Operand, dims: Sequence[Dim]) -> Operand:
    own = (Dim(f"{cotangent.name}_{axis}") if dim == UNKNOWN else dim for axis, dim in enumerate(dims))
    return cotangent._replace(dims=tuple(own))
