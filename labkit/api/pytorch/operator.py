"""`torch.ops.labkit.call`: the one operator that runs every op where PyTorch must see the call."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from labkit.api.op import Op
from labkit.api.pytorch.autograd import Differentiated, Saved
from labkit.api.pytorch.launches import find
from labkit.api.pytorch.symbolic import example_call, symbolic_results
from labkit.api.pytorch.variant import PLAIN_TENSORS, Variant, split_call, variant_named
from labkit.frameworks.torch import require_memory

_library = torch.library.Library("labkit", "DEF")
# `results` is empty in an eager call. It is in the key of Inductor's cache, which outlives an edit of the op.
_library.define(
    "call(str variant, Tensor[] tensors, Scalar[] numbers, str results) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_operator = torch.ops.labkit.call.default


def call(op: Op, inputs: Sequence[Any], params: Mapping[str, Any]) -> Sequence[torch.Tensor]:
    variant, tensors, numbers = split_call(op, inputs, params)
    _require_reverse_mode(op, tensors)
    if all(type(x) in PLAIN_TENSORS for x in tensors):  # spares one of two trips through the dispatcher
        return _run_with_autograd(variant.name, tensors, numbers, "")
    results = _describe_results(variant, tensors, numbers)
    variant.compiled[results] = variant.outcome(*example_call(tensors, numbers))
    return _operator(variant.name, tensors, numbers, results)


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
    if (compiled := variant.compiled.get(text)) and compiled.holds and not compiled.holds():
        variant.require_unchanged(compiled, "it was compiled. Call torch.compiler.reset()")
    inputs = variant.inputs(tensors, numbers)
    if not (found := find(variant.op, inputs, variant.params)):  # a subclass that only adds to a tensor
        for x in tensors:
            require_memory(x)
        inputs = variant.inputs([x.as_subclass(torch.Tensor) for x in tensors], numbers)
        found = find(variant.op, inputs, variant.params)
    assert found
    (_, run, _), values, _ = found
    return list(run(inputs, values))


def _fake(name: str, tensors: Sequence[torch.Tensor], numbers: Sequence[Any], _: str) -> list[torch.Tensor]:
    results = symbolic_results(variant_named(name), tensors, numbers)
    return [tensors[0].new_empty(x.shape, dtype=x.dtype) for x in results]


def _run_with_autograd(
    name: str, tensors: Sequence[torch.Tensor], numbers: Sequence[Any], results: str
) -> Sequence[torch.Tensor]:
    def run() -> Sequence[torch.Tensor]:
        with torch._C._AutoDispatchBelowAutograd():
            return _operator(name, tensors, numbers, results)

    if not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)):
        return run()
    variant, is_plain = variant_named(name), all(type(x) in PLAIN_TENSORS for x in tensors)
    traced = variant.outcome(*((_specs(tensors), numbers) if is_plain else example_call(tensors, numbers)))
    return list(
        Differentiated.apply(run, Saved(variant, numbers, traced.holds, lambda: traced, call), *tensors)
    )


_library.impl("call", _run, "CPU")
_library.impl("call", _run, "CUDA")
_library.impl("call", _run_with_autograd, "Autograd")
torch.library.register_fake("labkit::call", _fake, lib=_library)
