"""The node that a call leaves in autograd's graph."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import compress, count
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from labkit.api.gradient import gradient_of
from labkit.api.op import Op
from labkit.api.pytorch.variant import Forward, Variant
from labkit.spec.signature import ABSENT

_dynamo_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback


def is_under_dynamo() -> bool:
    """Whether torch.compile is tracing this code, or would trace the next function that it calls."""
    return torch.compiler.is_dynamo_compiling() or bool(_dynamo_callback())


class Saved(NamedTuple):
    """Of a forward pass, beside its tensors."""

    variant: Variant
    numbers: Sequence[Any]
    holds: Callable[[], bool] | None  # as a Program's
    traced: Callable[[], Forward]
    call: Callable[..., Sequence[torch.Tensor]]  # of an op, its inputs and its parameters: for the gradient


class Differentiated(torch.autograd.Function):
    """In place of `register_autograd`, which is slow for an operator that takes lists."""

    @staticmethod
    def forward(ctx: Any, run: Callable[[], Any], saved: Saved, *tensors: torch.Tensor) -> tuple[Any, ...]:
        ctx.saved = saved
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        return tuple(run())

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return (_untraced_backward if is_under_dynamo() else _backward)(ctx, cotangents)


def _backward(ctx: Any, cotangents: Sequence[torch.Tensor | None]) -> tuple[torch.Tensor | None, ...]:
    """As another op's call, so that it can be compiled and differentiated in its turn."""
    variant, numbers, holds, traced, call = ctx.saved
    needed = ctx.needs_input_grad
    given = [ABSENT if x is None else x for x in cotangents]
    if all(x is None for x in cotangents):
        return (None,) * len(needed)
    if holds and not holds():
        variant.require_unchanged(traced(), "the forward pass, so the gradient would be of another function")
    gradient, in_order = _gradient(variant, needed, len(cotangents))
    inputs = variant.inputs(ctx.saved_tensors, numbers) if numbers else ctx.saved_tensors
    return in_order([*call(gradient, [*given, *inputs], variant.params), None])


@lru_cache(maxsize=1024)
def _gradient(variant: Variant, needed: tuple[bool, ...], results: int) -> tuple[Op, Callable[..., Any]]:
    """The op, and from its results and a None to one for each argument of `forward`."""
    wrt = tuple(compress(variant.tensor_names, needed[-len(variant.tensor_names) :]))
    numbers = count()
    return gradient_of(variant.op, wrt, results), itemgetter(
        *(next(numbers) if each else -1 for each in needed)
    )


_untraced_backward = torch._disable_dynamo(_backward)
