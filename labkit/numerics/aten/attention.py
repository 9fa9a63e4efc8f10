"""Attention as fused kernels compute it: in float32, but for the operands of its products."""

from math import inf, sqrt
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class FusedAttention(TorchFunctionMode):
    """PyTorch would choose a back end for the CPU, which rounds in other places than a GPU's."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), keywords: Any = None) -> Any:
        return _FUSED.get(function, function)(*args, **(keywords or {}))


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A run in float64 comes first, and has refused dropout."""
    wide = torch.promote_types(query.dtype, torch.float32)
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scale = 1 / sqrt(query.shape[-1]) if scale is None else scale
    scores = query.to(wide) @ key.to(wide).mT * scale
    if is_causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -inf)
    if attn_mask is not None:
        scores = (
            scores.where(attn_mask, -inf) if attn_mask.dtype == torch.bool else scores + attn_mask.to(wide)
        )
    return _WeightedSum.apply(scores, value)


def _with_fused_attention(function: Any) -> Any:
    """A mode does not see the calls within one of PyTorch's own functions."""
    names = {"scaled_dot_product_attention": _attention, "has_torch_function": lambda _: False}
    return FunctionType(function.__code__, function.__globals__ | names, argdefs=function.__defaults__)


_FUSED = {
    functional.scaled_dot_product_attention: _attention,
    functional.multi_head_attention_forward: _with_fused_attention(functional.multi_head_attention_forward),
}


def _as_operand(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounded twice, as a kernel rounds it at another scale: before or after it is normalised."""
    return x if x.dtype == dtype else x.to(dtype).to(x.dtype).to(dtype).to(x.dtype)


class _WeightedSum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, scores: Tensor, value: Tensor) -> Tensor:
        weights = torch._safe_softmax(scores, -1)
        result = (_as_operand(weights, value.dtype) @ value.to(scores.dtype)).to(value.dtype)
        context.save_for_backward(weights, value, result)
        return result

    @staticmethod
    def backward(context: Any, *cotangents: Tensor) -> tuple[Tensor, Tensor]:
        weights, value, result = context.saved_tensors
        dy, dtype = cotangents[0].to(weights.dtype), value.dtype
        along = (dy * result.to(dy.dtype)).sum(-1, keepdim=True)
        dscores = weights * (dy @ value.to(dy.dtype).mT - along)
        return _as_operand(dscores, dtype), (_as_operand(weights, dtype).mT @ dy).to(dtype)
