"""The products of a PyTorch reference, from a run on meta tensors, which have shapes and no elements."""

from collections import Counter
from collections.abc import Collection, Sequence
from fractions import Fraction
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from labkit.api.from_torch.modules import on_stand_ins
from labkit.api.from_torch.reference import TorchReference
from labkit.api.product_tally import ProductTally, Source, sizes_of_call
from labkit.frameworks.aten import (
    AtenOp,
    Interpreter,
    Keywords,
    StandIn,
    float_dtype,
    is_in_place,
    map_tensors,
    name_of,
    tensors_in,
)
from labkit.layout import Layout
from labkit.numerics.aten.plain import resize
from labkit.spec.call import Call, Params
from labkit.spec.products import UNCOUNTED, Products, format_of, scaled

# By where the two matrices are among the arguments.
_MATRIX_PRODUCTS = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "vdot", "_int_mm", "_scaled_mm", "_scaled_mm_v2"), 0),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), 1),
}
_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_NOT_COUNTED = ("addbmm", "_trilinear", "_euclidean_dist", "_grouped_mm", "_scaled_grouped_mm")
_PRODUCTS = {*_MATRIX_PRODUCTS, "convolution", _ATTENTION, *_NOT_COUNTED}


def count_products(call: Call, inputs: Sequence[Layout], params: Params, ops: Collection[str]) -> Products:
    """`ops` are those of a small call. Meta tensors take seconds to import, so they run only if need be."""
    return Products(Counter()) if _PRODUCTS.isdisjoint(ops) else _counted(call, inputs, params)


def count_backward(primal: Call, call: Call, inputs: Sequence[Layout], params: Params) -> Products:
    """A gradient's reference runs both passes. Flops that its op declares grow as the counted ones do."""
    assert primal.products
    if not (forward := primal.products()).flops:
        return forward
    both = _counted(call, inputs, params)
    if primal.flops is None or not both.flops:
        return Products(both.flops - forward.flops, both.doubt, forward=forward.flops)
    share = Fraction(primal.flops, forward.flops.total())
    return Products(scaled(both.flops - forward.flops, share), forward=scaled(forward.flops, share))


def _counted(call: Call, inputs: Sequence[Layout], params: Params) -> Products:
    reference, run = call.reference, MetaRun()
    assert isinstance(reference, TorchReference)
    try:
        run.call(reference, inputs, params)
    except Exception:  # it reads values
        return Products(Counter(), UNCOUNTED)
    return run.tally.summed(call, *sizes_of_call(call))


class _AsOneOp(TorchFunctionMode):
    """For some shapes PyTorch would write attention out, with its causal mask."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), keywords: Any = None) -> Any:
        is_attention = function is functional.scaled_dot_product_attention
        return (_attention if is_attention else function)(*args, **(keywords or {}))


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
    if not enable_gqa:
        query = query.expand(*torch.broadcast_shapes(query.shape[:-2], key.shape[:-2]), *query.shape[-2:])
    return getattr(torch.ops.aten, _ATTENTION)(query, key, value, 0.0, is_causal)[0]


class MetaRun(Interpreter):
    """A stand-in holds a meta tensor and its source."""

    def __init__(self) -> None:
        super().__init__()
        self.tally = ProductTally()

    def call(self, reference: TorchReference, inputs: Sequence[Layout], params: Params) -> Any:
        with torch.inference_mode(False), on_stand_ins(reference.forward or reference.function), _AsOneOp():
            given = list(map(self.input, inputs))
            return self.run(reference.function, *reference.signature.arrange(given, params))

    def input(self, layout: Layout) -> StandIn:
        tensor = _empty(layout.shape, getattr(torch, layout.dtype.name))
        return self._holding(tensor, Source(format_of(layout.dtype.name), layout.size))

    def constant(self, tensor: Tensor) -> StandIn:
        self.tally.constant((tensor.float() if tensor.is_floating_point() else tensor).cpu().numpy())
        return self._holding(_empty(tensor.shape, tensor.dtype), None)

    def values_of(self, x: StandIn) -> Tensor:
        return x.content[0]

    def apply(self, op: AtenOp, args: Sequence[Any], keywords: Keywords) -> Any:
        name = name_of(op)
        if name in _NOT_COUNTED:
            raise NotImplementedError
        result, format = self._product(op, args, keywords) or (self._on_meta(op, args, keywords), None)
        sources = [x.content[1] for x in tensors_in(*args, *keywords.values())]

        def holding(made: Tensor) -> StandIn:
            own = [Source(format, made.numel())] if format else sources
            dtype = str(made.dtype).removeprefix("torch.")
            return self._holding(made, self.tally.step(name, own, dtype, made.numel()))

        if is_in_place(op) and isinstance(args[0], StandIn):
            args[0].content = holding(result).content
            resize(args[0], result.shape, result.stride())
        return map_tensors(holding, result)

    def _on_meta(self, op: AtenOp, args: Sequence[Any], keywords: Keywords) -> Any:
        args, keywords = map_tensors(self.values_of, (args, keywords))
        if any(x.name == "device" for x in op._schema.arguments):
            keywords = {**keywords, "device": torch.device("meta")}
        return op(*args, **{name: x for name, x in keywords.items() if name != "pin_memory"})

    def _product(self, op: AtenOp, args: Sequence[Any], keywords: Keywords) -> tuple[Any, str | None] | None:
        """Its results and its format, if it is one."""
        name, sizes = name_of(op), None
        if name in _MATRIX_PRODUCTS:
            a, b = factors = args[_MATRIX_PRODUCTS[name] :][:2]
            is_float = a.is_floating_point()
            dtype = (
                float_dtype(op, args, keywords) if is_float else torch.int32 if name == "_int_mm" else a.dtype
            )
            result: Any = _empty((*a.shape[:-1], *b.shape[1:][-1:]), dtype)
            terms, sizes = result.numel() * a.shape[-1], [a.numel(), b.numel(), result.numel()]
        elif name == "convolution":
            x, weight = factors = args[:2]
            result, is_transposed = self._on_meta(op, args, keywords), args[6]
            terms = (x if is_transposed else result).numel() * prod(weight.shape[1:])
        elif name == "convolution_backward":
            dy, x, weight = factors = args[:3]
            result, is_transposed, wanted = self._on_meta(op, args, keywords), args[7], args[10]
            terms = (x if is_transposed else dy).numel() * prod(weight.shape[1:]) * sum(wanted[:2])
        elif name == _ATTENTION:
            q, k, v = factors = args[:3]
            result = _empty((*q.shape[:-1], v.shape[-1]), q.dtype), _empty(q.shape[:-1], torch.float32)
            terms = _scores(q, k, any(args[4:5])) * (q.shape[-1] + v.shape[-1])
            sizes = [x.numel() for x in (*factors, result[0])]
        elif name == f"{_ATTENTION}_backward":  # it computes the scores again
            q, k, v = factors = args[1:4]
            result = tuple(_empty(x.shape, x.dtype) for x in factors)
            terms = _scores(q, k, args[7]) * (3 * q.shape[-1] + 2 * v.shape[-1])
        else:
            return None
        return result, self.tally.product(round(2 * terms), (x.content[1] for x in factors), sizes or [])

    def _holding(self, tensor: Tensor, source: Source | None) -> StandIn:
        return self.stand_in((tensor, source), tensor.dtype, tensor.shape, tensor.stride())


def _scores(query: Tensor, key: Tensor, is_causal: bool) -> float:
    """A causal mask leaves half of a square, as FlashAttention's authors count."""
    rows, columns = query.shape[-2], key.shape[-2]
    square = min(rows, columns)
    each = square**2 / 2 + (rows - square) * columns if is_causal else rows * columns
    return prod(query.shape[:-2]) * each


def _empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")
