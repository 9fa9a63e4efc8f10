"""A PyTorch function on values that carry a bound. Each step that PyTorch would round to 16 bits may round.

A value is rounded where a later step reads it. So the last step's rounding is the judge's to allow, once.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch._decomp import decomposition_table

from labkit import dtypes
from labkit.errors import TraceError
from labkit.frameworks.aten import (
    PLACEMENT,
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
from labkit.numerics.aten import elementwise, losses, moves, norms, ordering, products, sums  # noqa: F401
from labkit.numerics.aten.attention import FusedAttention
from labkit.numerics.aten.plain import as_tensor, in_float64, is_fp8, resize, rewritten
from labkit.numerics.aten.quantising import MAKING_POWERS, reinterpreted
from labkit.numerics.aten.table import MOVES, RULES
from labkit.numerics.bounds.bounded import Arithmetic, Bounded
from labkit.numerics.bounds.exact_steps import are_held
from labkit.numerics.bounds.formats import to_fp8
from labkit.numerics.bounds.rounding import maybe_rounded, rounded
from labkit.numerics.device import strides_of
from labkit.numerics.device.array import DeviceArray

_SORTING = ("sort",)
_COMPARING = (*elementwise.COMPARISONS, "bucketize", "searchsorted")
_NOT_FOR_RULES = ("dtype", *PLACEMENT)
_FACTORIES = ("empty", "zeros", "ones", "full")


class BoundedRun(Interpreter):
    """A stand-in holds a Bounded. Views share its memory, as they do in PyTorch."""

    def __init__(self, arithmetic: Arithmetic, device: torch.device | None = None) -> None:
        super().__init__()
        self._arithmetic, self._device = arithmetic, device
        self._decomposing: list[AtenOp] = []
        self._is_double = arithmetic.operands == dtypes.FLOAT64

    def input(self, x: Bounded, dtype: torch.dtype) -> StandIn:
        return self._holding(_dense(x), dtype, is_given=True)

    def constant(self, tensor: torch.Tensor) -> StandIn:
        wide = tensor.to("cpu", torch.float64 if tensor.is_floating_point() else None, copy=True)
        return self.input(self._arithmetic.wrap(self._as_array(wide)), tensor.dtype)

    def values_of(self, x: StandIn) -> torch.Tensor:
        return as_tensor(x.content.value).to("cpu", x.dtype)

    def run(self, function: Callable[..., Any], args: Sequence[Any], keywords: Keywords) -> Any:
        try:
            with FusedAttention():
                return super().run(function, args, keywords)
        finally:
            self._arithmetic.compute_for(self._arithmetic.operands)

    def apply(self, op: AtenOp, args: Sequence[Any], keywords: Keywords) -> Any:
        if torch.Tag.inplace_view in op.tags:
            view = getattr(torch.ops.aten, {"resize": "reshape"}.get(name_of(op), name_of(op)))
            return self._rebound(args[0], moves.moved(view, args[0].content, *args[1:]))
        if outs := outs_of(op, keywords):
            others = {name: x for name, x in keywords.items() if not any(x is out for out in outs)}
            with self:
                results = tensors_in(op.overloadpacket(*args, **others))
            written = [self._written(*pair) for pair in zip(outs, results, strict=True)]
            return written[0] if len(written) == 1 else tuple(written)
        result = self._step(op, args, keywords)
        for x in () if op.is_view else tensors_in(result):
            if is_fp8(x.dtype):
                x.content[...] = to_fp8(x.content, dtypes.as_dtype(x.dtype))
        return self._written(args[0], result) if is_in_place(op) and result is not args[0] else result

    def _step(self, op: AtenOp, args: Sequence[Any], keywords: Keywords) -> Any:
        name, operands = name_of(op), list(tensors_in(*args, *keywords.values()))
        dtype = float_dtype(op, args, keywords)
        if op is torch.ops.aten.view.dtype:
            return self._holding(reinterpreted(args[0].content, args[0].dtype, args[1]), args[1])
        if op.is_view:
            view = torch.ops.aten.reshape if name == "view" else op  # these strides may not be PyTorch's
            made = moves.moved(view, args[0].content, *args[1:], **keywords)
            return map_tensors(lambda x: self._holding(x, dtype, args[0].is_given), made, Bounded)
        self._arithmetic.compute_for(dtypes.as_dtype(dtype))
        if function := rewritten(op):
            with self:
                return function(*args, **keywords)
        if name.removeprefix("new_").removesuffix("_like").removesuffix("_strided") in _FACTORIES:
            return self._as_pytorch(op, args, keywords, dtype)
        are_integers = all(not x.content.is_float and x.content.labels is None for x in operands)
        makes_power = name in MAKING_POWERS and (name != "pow" or isinstance(args[0], float))
        has_own_rule = makes_power or name in (*MOVES, *_SORTING)
        if are_integers and not has_own_rule and all(x.content.is_exact for x in operands):
            if name in _COMPARING:
                a, b = map_tensors(lambda x: x.content, args[:2])
                self._arithmetic.at_comparison(self._arithmetic.wrap(a), self._arithmetic.wrap(b))
            return self._as_pytorch(op, args, keywords, dtype)
        if name in RULES and (made := self._by_rule(name, args, keywords, dtype)) is not NotImplemented:
            return made
        return self._without_rule(op, args, keywords, dtype)

    def _by_rule(self, name: str, args: Sequence[Any], keywords: Keywords, dtype: torch.dtype) -> Any:
        @cache  # so that a rule can tell one tensor from two
        def operand(x: StandIn) -> Bounded:
            if name in MOVES:
                is_cast = x.dtype != dtype or wanted not in (None, dtype)
                return self._read_for(x, wanted or dtype) if is_cast else x.content
            is_narrowed = not x.ndim and x.content.is_float and x.itemsize > dtype.itemsize
            return rounded(self._read(x)) if is_narrowed else self._read(x)  # as a tensor's one scale is

        wanted = keywords.get("dtype")
        own_args = map_tensors(operand, list(args))
        own = {key: map_tensors(operand, x) for key, x in keywords.items() if key not in _NOT_FOR_RULES}
        if wanted is not None and not (wanted.is_floating_point and own_args[0].is_float):
            own_args[0] = _converted(own_args[0], wanted)
        memory = [x.content.value for x in tensors_in(*args)]
        result = RULES[name](*own_args, **own)
        return map_tensors(lambda x: self._holding(_dense(x, memory), dtype), result, Bounded)

    def _without_rule(self, op: AtenOp, args: Sequence[Any], keywords: Keywords, dtype: torch.dtype) -> Any:
        if op not in self._decomposing and (decompose := _decomposition(op)):
            self._decomposing.append(op)  # a primitive goes back to the ATen op of its name
            with self:
                made = decompose(*args, **keywords)
            self._decomposing.pop()
            if made is not NotImplemented:
                return made
        name = name_of(op)
        if name not in moves.READING:
            raise TraceError(
                f"No bound can be derived for {op.overloadpacket}, which the reference calls. "
                "Write that step with other ops, or give `ulp` a number."
            )
        if not all(self._read(x).is_exact for x in tensors_in(*args, *keywords.values())):
            what = (
                "A tensor's item(), or an `if` on it," if name == "_local_scalar_dense" else op.overloadpacket
            )
            raise TraceError(
                f"{what} reads computed values that a kernel may round differently, so no bound can be "
                "derived. Keep them as tensors, and choose with torch.where."
            )
        return self._as_pytorch(op, args, keywords, dtype)

    def _as_pytorch(self, op: AtenOp, args: Sequence[Any], keywords: Keywords, dtype: torch.dtype) -> Any:
        """For an op on exact values, or on none."""

        def bounded(made: torch.Tensor) -> StandIn:
            if not made.is_floating_point():
                return self._holding(_dense(self._arithmetic.exact(self._as_array(made))), dtype)
            values = self._as_array(made.double())
            is_computed = torch.Tag.pointwise in op.tags
            x = self._arithmetic.step(values, 0) if is_computed else self._arithmetic.wrap(values)
            return self._holding(_dense(x), dtype)

        made = in_float64(op, args, keywords, lambda x: as_tensor(x.content.value), self._device)
        return map_tensors(bounded, made)

    def _as_array(self, tensor: torch.Tensor) -> Any:
        """Single numbers stay on the host, where a step on them is far quicker."""
        return DeviceArray(tensor.to(self._device)) if self._device and tensor.ndim else tensor.cpu().numpy()

    def _read(self, x: StandIn) -> Bounded:
        is_narrow = x.dtype.is_floating_point and x.dtype.itemsize < (8 if self._is_double else 4)
        if not is_narrow or is_fp8(x.dtype) or (x.is_given and x.content.is_exact):
            return x.content
        return maybe_rounded(x.content, dtypes.as_dtype(x.dtype))

    def _read_for(self, x: StandIn, dtype: torch.dtype) -> Bounded:
        """For a cast. PyTorch takes float64 to 16 bits by way of float32. Fp8 keeps labkit's rule."""
        rounds_twice = x.dtype == torch.float64 and dtype in (torch.float16, torch.bfloat16)
        return maybe_rounded(x.content, dtypes.FLOAT32) if rounds_twice else self._read(x)

    def _written(self, target: StandIn, source: StandIn) -> StandIn:
        if not target.numel():  # an `out` that the op resizes
            return self._rebound(target, source.content)
        is_cast = source.dtype != target.dtype
        target.content[...] = self._read_for(source, target.dtype) if is_cast else source.content
        return target

    def _rebound(self, target: StandIn, content: Bounded) -> StandIn:
        target.content = content
        resize(target, content.shape, strides_of(content.value))
        return target

    def _holding(self, x: Bounded, dtype: torch.dtype, is_given: bool = False) -> StandIn:
        made = self.stand_in(
            x, dtype if x.is_float else getattr(torch, x.dtype.name), x.shape, strides_of(x.value)
        )
        made.is_given = is_given
        return made


def _converted(x: Bounded, dtype: torch.dtype) -> Bounded:
    """To an integer, or from one. PyTorch makes a narrow float of it by way of float32."""
    if not dtype.is_floating_point:
        return x.astype(dtypes.as_dtype(dtype))
    rounds_twice = dtype.itemsize < 4 and not are_held(x.value)
    return maybe_rounded(x.astype(float), dtypes.FLOAT32) if rounds_twice else x.astype(float)


def _decomposition(op: AtenOp) -> Callable[..., Any] | None:
    if op.namespace == "prims":
        return op.impl_aten  # type: ignore[attr-defined]
    return op.decompose if op._can_decompose() else decomposition_table.get(op)


def _dense(x: Bounded, others: Sequence[np.ndarray] = ()) -> Bounded:
    """In memory of its own, so that a view or a write does the same to its values and its bound."""
    parts = [x.value, x.bound, *([] if x.labels is None else [x.labels])]
    is_own = not any(np.may_share_memory(x.value, other) for other in others)
    return x if is_own and all(each.flags.carray for each in parts) else x.copy()
