"""`torch.ops.labkit.call`: the one operator that runs every op, with its fake form and its autograd."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from labkit import dtypes
from labkit.api.gradient import gradient_of
from labkit.api.op import Op
from labkit.api.pytorch.symbolic import SYMBOLS, example_call, fixed, symbolic_results
from labkit.api.pytorch.variant import Variant, variant_named, variant_of
from labkit.compiler.arguments import number_types
from labkit.spec.signature import ABSENT
from labkit.trace.nodes import as_number

_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)

_library = torch.library.Library("labkit", "DEF")
# `results` is empty in an eager call. It is in the key of Inductor's cache, which outlives an edit of the op.
_library.define(
    "call(str variant, Tensor[] tensors, Scalar[] numbers, str results) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_operator = torch.ops.labkit.call.default


def call(op: Op, inputs: Sequence[Any], params: Mapping[str, Any]) -> Sequence[torch.Tensor]:
    tensors, numbers = [], []
    kinds: list[type] = []
    for name, value in zip(op.definition.signature.input_names, inputs, strict=True):
        if isinstance(value, torch.Tensor):
            tensors.append(value)
            kinds.append(torch.Tensor)
        else:
            number, kind = _number(op, name, value)
            numbers.append(number)
            kinds.append(kind)
    if not tensors:
        raise TypeError(f"to_torch({op.name}) needs a tensor among its inputs, to tell the device.")
    _require_reverse_mode(op, tensors)
    variant = variant_of(op, tuple(kinds), {name: _parameter(op, name, x) for name, x in params.items()})
    if all(type(x) in _PLAIN_TENSORS for x in tensors):  # spares one of two trips through the dispatcher
        return _run_with_autograd(variant.name, tensors, numbers, "")
    results = _describe_results(variant, tensors, numbers)
    variant.compiled[results] = variant.outcome(*example_call(tensors, numbers))
    return _operator(variant.name, tensors, numbers, results)


def _number(op: Op, name: str, given: Any) -> tuple[Any, type]:
    """As the operator takes it, and its type."""
    if type(given) in SYMBOLS:
        return given, SYMBOLS[type(given)]
    if type(given) not in number_types and not isinstance(given, dtypes.WEAK_TYPES):
        kind = f"{type(given).__module__}.{type(given).__name__}".removeprefix("builtins.")
        raise TypeError(
            f"to_torch({op.name}): {name} must be a tensor or a number, not {kind}. Use torch.as_tensor."
        )
    return given if type(given) in dtypes.WEAK_TYPES else as_number(given), type(given)


def _parameter(op: Op, name: str, value: Any) -> Any:
    if hasattr(value, "__dlpack__"):
        raise TypeError(
            f"to_torch({op.name}): {name} is a parameter, which is fixed at tracing and gets no gradient. "
            "Pass a Python value, not an array."
        )
    return fixed(value)


def _require_reverse_mode(op: Op, tensors: Sequence[torch.Tensor]) -> None:
    """PyTorch would drop a tangent without a word."""
    if torch._C._are_functorch_transforms_active():
        raise NotImplementedError(
            f"to_torch({op.name}) does not work under torch.func or torch.vmap. Use torch.autograd."
        )
    if forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        raise NotImplementedError(f"to_torch({op.name}) has no forward-mode derivative. Use a backward pass.")


def _describe_results(variant: Variant, tensors: Sequence[torch.Tensor], numbers: Sequence[Any]) -> str:
    return ", ".join(f"{x.dtype}{list(x.shape)}" for x in symbolic_results(variant, tensors, numbers))


def _specs(tensors: Sequence[torch.Tensor]) -> tuple[tuple[Any, ...], ...]:
    return tuple([(x.dtype, x.shape, x.device) for x in tensors])


def _run(name: str, tensors: Sequence[torch.Tensor], numbers: Sequence[Any], text: str) -> list[torch.Tensor]:
    variant = variant_named(name)
    if text in variant.compiled:
        variant.require_unchanged(variant.compiled[text], "it was compiled. Call torch.compiler.reset()")
    results = variant.outcome(_specs(tensors), numbers).results
    outs = [torch.empty(shape, dtype=dtype, device=device) for dtype, shape, device in results]
    inputs = variant.inputs([x.detach() if x.requires_grad else x for x in tensors], numbers)
    args, keywords = variant.op.definition.signature.arrange(inputs, variant.params)
    variant.op(*args, out=outs[0] if len(outs) == 1 else tuple(outs), **keywords)
    return outs


def _fake(name: str, tensors: Sequence[torch.Tensor], numbers: Sequence[Any], _: str) -> list[torch.Tensor]:
    results = symbolic_results(variant_named(name), tensors, numbers)
    return [tensors[0].new_empty(x.shape, dtype=x.dtype) for x in results]


def _run_with_autograd(
    name: str, tensors: Sequence[torch.Tensor], numbers: Sequence[Any], results: str
) -> Sequence[torch.Tensor]:
    """In place of `register_autograd`, which is slow for an operator that takes lists."""
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        return list(_Differentiated.apply((name, numbers, results), *tensors))
    with torch._C._AutoDispatchBelowAutograd():
        return _operator(name, tensors, numbers, results)


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, others: tuple[Any, ...], *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        name, numbers, results = others
        ctx.variant, ctx.numbers = variant_named(name), numbers
        is_eager = all(type(x) in _PLAIN_TENSORS for x in tensors)
        specs, examples = (_specs(tensors), numbers) if is_eager else example_call(tensors, numbers)
        ctx.traced = ctx.variant.outcome(specs, examples)
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        with torch._C._AutoDispatchBelowAutograd():
            return tuple(_operator(name, tensors, numbers, results))

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        """Through the operator again, so that it can be compiled and differentiated in its turn."""
        variant: Variant = ctx.variant
        if all(x is None for x in cotangents):
            return (None,) * len(ctx.needs_input_grad)
        variant.require_unchanged(
            ctx.traced, "the forward pass, so the gradient would be of another function"
        )
        needed = zip(variant.tensor_names, ctx.needs_input_grad[1:], strict=True)
        wrt = tuple(name for name, is_needed in needed if is_needed)
        given = [ABSENT if x is None else x for x in cotangents]
        inputs = [*given, *variant.inputs(ctx.saved_tensors, ctx.numbers)]
        gradients = call(gradient_of(variant.op, wrt, len(cotangents)), inputs, variant.params)
        return None, *map(dict(zip(wrt, gradients, strict=True)).get, variant.tensor_names)


_library.impl("call", _run, "CPU")
_library.impl("call", _run, "CUDA")
_library.impl("call", _run_with_autograd, "Autograd")
torch.library.register_fake("labkit::call", _fake, lib=_library)
