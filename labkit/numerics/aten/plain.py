"""PyTorch's own result in float64, while the function still sees the dtypes that it was called with."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import torch

from labkit import dtypes
from labkit.errors import TraceError
from labkit.frameworks.aten import (
    AtenOp,
    Interpreter,
    Keywords,
    StandIn,
    float_dtype,
    is_in_place,
    map_tensors,
    name_of,
    outs_of,
    tensors_in,
)
from labkit.numerics.aten.scaled_mm import SCALED_PRODUCTS
from labkit.numerics.device.array import DeviceArray
from labkit.numerics.device.aten import run_on
from labkit.numerics.device.memory import counted
from labkit.numerics.fp8 import nearest_fp8

_FLASH_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_MATRIX_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")
_PRODUCTS_PER_ELEMENT = 64  # that take as long as one element of another step
_STEPS_ON_SCORES = 8
_EMPTY = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")


def _topk(x: torch.Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    return tuple(each.narrow(dim, 0, k) for each in torch.sort(x, dim, largest))


def _kthvalue(x: torch.Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    picked = (each.narrow(dim, k - 1, 1) for each in torch.sort(x, dim))
    return tuple(each if keepdim else each.squeeze(dim) for each in picked)


def _median(x: torch.Tensor, dim: int, keepdim: bool = False) -> Any:
    middle, last = (_kthvalue(x, k, dim, keepdim) for k in ((x.shape[dim] + 1) // 2, x.shape[dim]))
    return tuple(torch.where(last[0].isnan(), *pair) for pair in zip(last, middle, strict=True))


# As sorts, so that ties are broken alike in every run.
BY_SORTING: dict[AtenOp, Callable[..., Any]] = {
    torch.ops.aten.topk.default: _topk,
    torch.ops.aten.kthvalue.default: _kthvalue,
    torch.ops.aten.median.dim: _median,
}


def rewritten(op: AtenOp) -> Callable[..., Any] | None:
    """The op in terms of others, where every run follows those."""
    return BY_SORTING.get(op) or SCALED_PRODUCTS.get(name_of(op))


@dataclass
class Work:
    """Of all the calls of one ATen op in a run."""

    calls: int = 0
    elements: int = 0  # that they have made
    largest: int = 0


class PlainRun(Interpreter):
    """A stand-in holds a tensor whose floats are float64. With no `device`, it is on the CPU."""

    def __init__(self, device: torch.device | None = None) -> None:
        super().__init__()
        self._device = device
        self.writes = False
        self.work: defaultdict[str, Work] = defaultdict(Work)
        self.windows: list[torch.Size] = []  # of its convolutions
        self.has_products = False

    @property
    def calls(self) -> int:
        return sum(x.calls for x in self.work.values())

    def input(self, array: np.ndarray, dtype: torch.dtype) -> StandIn:
        return self._holding(as_tensor(array.astype(float) if array.dtype == np.longdouble else array), dtype)

    def constant(self, tensor: torch.Tensor) -> StandIn:
        return self._holding(tensor.to(self._device or "cpu", copy=True), tensor.dtype)

    def values_of(self, x: StandIn) -> torch.Tensor:
        return x.content.to("cpu", x.dtype)

    def apply(self, op: AtenOp, args: Sequence[Any], keywords: Keywords) -> Any:
        if name_of(op).startswith("mkldnn_"):  # as in nn.LSTM. It has no float64
            raise TraceError(
                f"labkit cannot follow {op.overloadpacket}. Write that layer with its cell, in a loop."
            )
        if function := rewritten(op):
            with self:
                return function(*args, **keywords)
        if (
            op is torch.ops.aten.sort.default or op is torch.ops.aten.sort.stable
        ):  # for the same ties as the rule has
            keywords = {
                **dict(zip(("dim", "descending"), args[1:], strict=False)),
                **keywords,
                "stable": True,
            }
            op, args = torch.ops.aten.sort.stable, args[:1]
        if name_of(op) == "nan_to_num" and args[0].is_floating_point():
            args = _with_own_limits(*args)
        if op is _FLASH_ATTENTION and args[1].shape != args[2].shape:  # it would read past the shorter
            raise ValueError("Attention needs as many values as keys.")
        if op is _FLASH_ATTENTION and not args[1].shape[1]:  # it would end the process
            raise ValueError("Attention needs at least one head.")
        result = in_float64(op, args, keywords, lambda x: x.content, self._device)
        self._note(op, args, result)
        if written := [*args[: is_in_place(op)], *outs_of(op, keywords)]:
            for x in tensors_in(written):
                resize(x, x.content.shape, x.content.stride())
                self._round_if_fp8(x.content, x.dtype)
            return written[0] if len(written) == 1 else tuple(written)
        dtype = float_dtype(op, args, keywords)
        for made in () if op.is_view else tensors_in(result):
            self._round_if_fp8(made, dtype)
        return map_tensors(lambda made: self._holding(made, dtype), result)

    def _round_if_fp8(self, values: torch.Tensor, dtype: torch.dtype) -> None:
        """Unlike a rounding to 16 bits, it is part of what the function computes."""
        if is_fp8(dtype) and values.is_floating_point():
            array = DeviceArray(values) if self._device else values.numpy()
            values.copy_(as_tensor(nearest_fp8(array, dtypes.as_dtype(dtype))))

    def _note(self, op: AtenOp, args: Sequence[Any], result: Any) -> None:
        sizes = [] if op.is_view else [made.numel() for made in tensors_in(result)]
        if op is _FLASH_ATTENTION:  # its bound takes the scores whole
            sizes += [prod(args[0].shape[:-1]) * args[1].shape[-2]] * _STEPS_ON_SCORES
        products = 0
        if op is torch.ops.aten.convolution.default:
            self.windows.append(args[1].shape[2:])
            is_transposed = args[6]
            products = (args[0] if is_transposed else result).numel() * prod(args[1].shape[1:])
        elif name_of(op) in _MATRIX_PRODUCTS:
            products = result.numel() * args[1].shape[-1 if len(args) > 2 else -2]
        self.has_products |= products > 0
        self.writes |= is_in_place(op)
        work = self.work[name_of(op)]
        work.calls += 1
        work.elements += sum(sizes) + products // _PRODUCTS_PER_ELEMENT
        work.largest = max(work.largest, *sizes, 0)

    def _holding(self, values: torch.Tensor, dtype: torch.dtype) -> StandIn:
        values, dtype = (values.double(), dtype) if values.is_floating_point() else (values, values.dtype)
        return self.stand_in(
            counted(values) if self._device else values, dtype, values.shape, values.stride()
        )


def _with_own_limits(x: StandIn, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Sequence[Any]:
    """For nan_to_num, which would take float64's."""
    largest = torch.finfo(x.dtype).max
    return x, nan, largest if posinf is None else posinf, -largest if neginf is None else neginf


def is_fp8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def in_float64(
    op: AtenOp,
    args: Sequence[Any],
    keywords: Keywords,
    values_of: Callable[[StandIn], torch.Tensor],
    device: torch.device | None,
) -> Any:
    """The op itself."""
    if op is torch.ops.aten.view.dtype:
        return values_of(args[0]).to(args[0].dtype).view(args[1])
    args, keywords = map_tensors(values_of, (args, keywords))
    keywords = {name: _widened(x) for name, x in keywords.items() if name != "pin_memory"}
    args = list(map(_widened, args))
    result = run_on(device, op, args, keywords) if device else op(*args, **keywords)
    return result.zero_() if name_of(op) in _EMPTY else result


def _widened(argument: Any) -> Any:
    if isinstance(argument, torch.dtype) and argument.is_floating_point:
        return torch.float64
    return torch.device("cpu") if isinstance(argument, torch.device) else argument


def resize(x: StandIn, shape: Sequence[int], strides: Sequence[int]) -> None:
    """After an op such as squeeze_, or one with an empty `out`."""
    if x.shape != tuple(shape) or x.stride() != tuple(strides):
        with torch._C._DisableTorchDispatch():
            span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
            x.set_(torch.empty(span, dtype=x.dtype).untyped_storage(), 0, shape, strides)


def device_of(*arrays: Any) -> torch.device | None:
    return next((x.tensor.device for x in arrays if isinstance(x, DeviceArray)), None)


def as_tensor(array: np.ndarray) -> torch.Tensor:
    """Over the same memory, unless PyTorch cannot take that."""
    if isinstance(array, DeviceArray):
        return array.tensor
    array = np.asarray(array)
    is_taken = array.flags.writeable and min(array.strides, default=0) >= 0
    return torch.from_numpy(array if is_taken else array.copy())
