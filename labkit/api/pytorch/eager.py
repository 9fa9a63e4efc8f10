"""A call that nothing in PyTorch watches goes straight to its kernels, and not through the dispatcher."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.autograd import forward_ad

from labkit.api.op import Op
from labkit.api.pytorch import operator
from labkit.api.pytorch.autograd import Differentiated, Saved
from labkit.api.pytorch.launches import find
from labkit.api.pytorch.variant import PLAIN_TENSORS
from labkit.spec.signature import RESERVED

_dispatch_modes = torch._C._len_torch_dispatch_stack
_has_function_mode = torch._C._is_torch_function_mode_enabled
_has_transforms = torch._C._are_functorch_transforms_active
_is_jit_tracing = torch._C._is_tracing
# Less the Python wrapper, which serves torch.func.
_apply = super(torch.autograd.Function, Differentiated).apply

ops: dict[str, Op] = {}  # by label: a compiled graph can hold text, and no op


def bind_and_call(op: Op, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    signature = op.definition.signature
    if not keywords and len(args) == signature.plain_count:
        results = call(op, args, keywords)
    elif refused := [name for name in RESERVED if name in keywords]:
        raise TypeError(
            f"to_torch({op.name}) takes no `{refused[0]}`: PyTorch allocates its results, and autograd calls "
            "its gradient. Call the op itself."
        )
    else:
        results = call(op, *signature.bind(args, keywords))
    return results[0] if len(results) == 1 else tuple(results)


def call(op: Op, inputs: Sequence[Any], params: Mapping[str, Any]) -> Sequence[torch.Tensor]:
    is_watched = _dispatch_modes() or _has_function_mode() or _has_transforms() or _is_jit_tracing()
    if is_watched or forward_ad._current_level >= 0 or not (found := find(op, inputs, params)):
        return operator.call(op, inputs, params)
    (kernels, run, forward), values, requires_grad = found
    if not (requires_grad and torch.is_grad_enabled()):
        return run(inputs, values)
    variant, tensors, numbers = kernels.variant, inputs, []
    if len(variant.tensor_names) < len(inputs):
        tensors = [x for x in inputs if type(x) in PLAIN_TENSORS]
        numbers = [x for x in inputs if type(x) not in PLAIN_TENSORS]
    return _apply(
        partial(run, inputs, values), Saved(variant, numbers, kernels.holds, forward, call), *tensors
    )
