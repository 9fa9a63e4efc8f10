"""The node that a call leaves in autograd's graph."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from labkit.api.gradient import gradient_of
from labkit.api.pytorch.variant import Forward, Variant
from labkit.spec.signature import ABSENT

_dynamo_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback


def is_under_dynamo() -> bool:
    """Whether torch.compile is tracing this code, or would trace the next function that it calls."""
    return torch.compiler.is_dynamo_compiling() or bool(_dynamo_callback())


class Pass(NamedTuple):
    """A forward pass, ready to run."""

    run: Callable[[], Sequence[torch.Tensor]]
    variant: Variant
    numbers: Sequence[Any]
    traced: Forward
    call: Callable[..., Sequence[torch.Tensor]]  # of an op, its inputs and its parameters: for the gradient


class Differentiated(torch.autograd.Function):
    """In place of `register_autograd`, which is slow for an operator that takes lists."""

    @staticmethod
    def forward(ctx: Any, own: Pass, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.rest = own[1:]  # `run` would keep the inputs alive
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        return tuple(own.run())

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return (_untraced_backward if is_under_dynamo() else _backward)(ctx, cotangents)


def _backward(ctx: Any, cotangents: Sequence[torch.Tensor | None]) -> tuple[torch.Tensor | None, ...]:
    """As another op's call, so that it can be compiled and differentiated in its turn."""
    variant, numbers, traced, call = ctx.rest
    if all(x is None for x in cotangents):
        return (None,) * len(ctx.needs_input_grad)
    variant.require_unchanged(traced, "the forward pass, so the gradient would be of another function")
    needed = zip(variant.tensor_names, ctx.needs_input_grad[1:], strict=True)
    wrt = tuple([name for name, is_needed in needed if is_needed])
    inputs = [*(ABSENT if x is None else x for x in cotangents), *variant.inputs(ctx.saved_tensors, numbers)]
    gradients = call(gradient_of(variant.op, wrt, len(cotangents)), inputs, variant.params)
    return None, *map(dict(zip(wrt, gradients, strict=True)).get, variant.tensor_names)


_untraced_backward = torch._disable_dynamo(_backward)
