"""An ATen op is one step to autograd. The derivatives of its parts may cancel where its own does not."""

import inspect
from collections.abc import Callable
from typing import Any

from labkit.spec.signature import Operand, Signature
from labkit.trace.backward import ChainCall, differentiating, gradients, variable
from labkit.trace.formula import Derivative
from labkit.trace.nodes import Traced, as_traced


def with_derivative(result: Traced, derivative: Derivative, *inputs: Traced) -> Traced:
    """`derivative` takes the cotangent and the inputs."""
    if not differentiating.get():
        return result
    parameters = list(inspect.signature(derivative).parameters.values())[1:]
    signature = Signature("an ATen op", parameters, tuple(Operand(each.name) for each in parameters))
    return ChainCall(signature, derivative, inputs, {}, [result]).results()[0]


def by_its_slope(activation: Callable[..., Traced]) -> Callable[..., Traced]:
    """The cotangent meets the whole slope. With terms of both signs, an infinite one would give NaN."""

    def rule(x: Traced, *args: Any, **keywords: Any) -> Traced:
        def derivative(dy: Traced, x: Traced) -> Traced:
            own = variable(x)
            return dy * gradients("", [(activation(own, *args, **keywords), as_traced(1.0))], [own])[0]

        return with_derivative(activation(x, *args, **keywords), derivative, x)

    return rule
