"""Runs a PyTorch function on traced values. 16-bit floats stay in float32, unless it casts to them."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from contextvars import copy_context
from functools import partial, reduce
from typing import Any, NoReturn

import torch

from labkit import scalars
from labkit.dtypes import DType, as_dtype
from labkit.errors import TraceError
from labkit.frameworks.aten import (
    PLACEMENT,
    AtenOp,
    Interpreter,
    Keywords,
    StandIn,
    is_in_place,
    map_tensors,
    name_of,
    tensors_in,
)
from labkit.layout import Layout, dense_strides
from labkit.trace.aten.memory import Link, Memory
from labkit.trace.aten.sizes import HiddenSizes, require_few_views
from labkit.trace.aten.table import RULES, Rule, RuleKind
from labkit.trace.aten.values import cast, converted, detached, full
from labkit.trace.backward import differentiating
from labkit.trace.formula import keep_wide
from labkit.trace.nodes import Argument, Scalar, Traced, without_new_axes
from labkit.trace.sizes import size_watch

_MASKS = ("condition", "mask")


def trace_torch(function: Callable[..., Any], args: Sequence[Any], keywords: Keywords) -> tuple[Traced, ...]:
    """A root for each result. `args` and `keywords` have a Traced in place of each tensor.

    TraceError names the step for which no kernel can be generated.
    """
    # A new thread has none of the caller's PyTorch state: autocast, inference mode, torch.compile's modes.
    with ThreadPoolExecutor(1) as thread:
        roots = thread.submit(copy_context().run, _Tracer().trace, function, args, keywords).result()
    return roots if keep_wide.get() else tuple(x.as_rounded() for x in roots)


class _Tracer(Interpreter):
    def __init__(self) -> None:
        super().__init__()
        self._memory = Memory()

    def trace(
        self, function: Callable[..., Any], args: Sequence[Any], keywords: Keywords
    ) -> tuple[Traced, ...]:
        keep_wide.set(True)
        args, keywords = map_tensors(self._input, (args, dict(keywords)), Traced)
        watch = size_watch.get()

        def call() -> Any:
            # With gradients on, a part that the function runs under no_grad can be told.
            with torch.enable_grad(), HiddenSizes(watch) if watch else nullcontext():
                return function(*args, **keywords)

        result = self.run(call, (), {})
        results = result if isinstance(result, tuple | list) else [result]
        if not results or not all(isinstance(x, StandIn) for x in results):
            raise TraceError(
                "For a kernel, the function must return a tensor, or a tuple or a list of tensors."
            )
        return tuple(x.content for x in results)

    def _input(self, x: Traced) -> Any:
        if isinstance(x, Scalar):
            return x.pin()
        array = without_new_axes(x)
        if not isinstance(array, Argument) or array.shape != x.shape:
            return self._holding(x)
        # Its strides decide whether `reshape` and `contiguous` copy, and so what a later write reaches.
        return self._holding(x, _torch_strides(array.layout))

    def _holding(self, x: Traced, strides: Sequence[int] | None = None) -> StandIn:
        if x.kind == "c":
            raise TraceError("labkit makes no kernel for a PyTorch function of complex tensors.")
        return self.stand_in(x, getattr(torch, as_dtype(x.dtype).name), x.shape, strides)

    def _own(self, x: torch.Tensor) -> StandIn:
        if not isinstance(x, StandIn) and x.requires_grad:
            raise TraceError(
                "The function uses a tensor that requires grad but is not an argument, so it would get no "
                "gradient. Pass it as an argument."
            )
        return super()._own(x)

    def on_requires_grad(self) -> None:
        if differentiating.get():  # it is False here, so the trace would be of the branch for inference
            raise TraceError("The function reads requires_grad, so labkit cannot derive its backward pass.")

    def constant(self, tensor: torch.Tensor) -> StandIn:
        if tensor.numel() != 1:
            raise TraceError(
                f"The function uses a tensor of shape {tuple(tensor.shape)} that is not an argument. For a "
                "kernel, pass it as an argument."
            )
        return self._holding(full(tensor.shape, tensor.item(), as_dtype(tensor.dtype)))

    def values_of(self, x: StandIn) -> NoReturn:
        raise TraceError(
            "The function has kept a tensor from an earlier trace, which has no values. Do not cache tensors."
        )

    def apply(self, op: AtenOp, args: Sequence[Any], keywords: Keywords) -> Any:
        try:
            return self._apply(op, _rule_for(op), args, keywords)
        except (TypeError, OverflowError) as error:
            reason = str(error).rstrip(".")
            raise TraceError(f"labkit cannot generate a kernel for {op.overloadpacket}: {reason}.") from None

    def _apply(self, op: AtenOp, rule: Rule, args: Sequence[Any], keywords: Keywords) -> Any:
        if differentiating.get() and not torch._C._is_fwd_grad_enabled():
            raise TraceError("it is inside an autograd.Function, whose own backward pass is not traced")
        if rule.kind is RuleKind.VIEW:
            return self._view(op, args, keywords)
        results, order = _step(op, rule, args, keywords)
        if not torch.is_grad_enabled():
            results = map_tensors(detached, results, Traced)
        if is_in_place(op):
            self._memory.write(args[0], results)
            return args[0]
        return map_tensors(partial(self._temporary, order=order), results, Traced)

    def _temporary(self, x: Traced, order: Sequence[int]) -> StandIn:
        """It has the strides that PyTorch would give it, as those decide whether a later `reshape` copies."""
        strides = dense_strides(x.shape, order) if len(order) == x.ndim else None
        return self._memory.allocate(self._holding(x, strides))

    def _view(self, op: AtenOp, args: Sequence[Any], keywords: Keywords) -> Any:
        """PyTorch works out where the elements lie: in the base's memory, and in its C order."""
        require_few_views(op, args)
        base, *rest = args
        blank = torch.empty(base.shape, dtype=base.dtype, device="meta")
        in_order = op(blank, *rest, **keywords)
        try:
            in_memory = op(blank.new_empty_strided(base.shape, base.stride()), *rest, **keywords)
        except RuntimeError:  # `view` refuses these strides, but a kernel takes any
            in_memory = in_order
        is_detached = name_of(op) == "detach" or not torch.is_grad_enabled()

        def stand_in(part: torch.Tensor, strided: torch.Tensor) -> StandIn:
            if part.dtype != base.dtype:
                raise TraceError("it reads the bits as another dtype")
            link = Link(base, tuple(part.shape), part.stride(), int(part.storage_offset()), is_detached)
            view = self._holding(link.view_of(base.content), strided.stride())
            if name_of(op) == "lift_fresh":  # of torch.tensor(...), which is a temporary
                return self._memory.allocate(view)
            return self._memory.share(view, link)

        if isinstance(in_order, torch.Tensor):
            return stand_in(in_order, in_memory)
        return list(map(stand_in, in_order, in_memory))


def _torch_strides(layout: Layout) -> list[int]:
    """A layout gives an axis of one element no stride, but PyTorch tells channels-last by that stride too."""
    strides, span = [], 1
    for size, stride in reversed(list(zip(layout.shape, layout.strides, strict=True))):
        strides.append(span if size == 1 else abs(stride))
        span = max(span, size * strides[-1])
    return strides[::-1]


def _rule_for(op: AtenOp) -> Rule:
    if name_of(op) == "_local_scalar_dense":
        raise TraceError("item(), or an `if` on a tensor, reads a value before the kernel has run")
    if op.namespace != "aten" or name_of(op) not in RULES:
        raise TraceError("this op is not supported")
    if torch.Tag.inplace_view in op.tags or any(x.is_out for x in op._schema.arguments):
        raise TraceError("`out` and in-place changes of shape are not supported")
    return RULES[name_of(op)]


def _step(op: AtenOp, rule: Rule, args: Sequence[Any], keywords: Keywords) -> tuple[Any, Sequence[int]]:
    """The results, and the order of the first one's axes in memory if that may not be C's."""
    memory_format = {name: x for name, x in keywords.items() if name == "memory_format"}
    keywords = {name: x for name, x in keywords.items() if name not in PLACEMENT}
    if rule.kind is RuleKind.OWN:
        return _call(op, rule, args, keywords, lambda x: x), _own_order(op, args, memory_format)
    small_args, small_keywords = map_tensors(_small, (args, keywords))
    small_results = list(tensors_in(op(*small_args, **small_keywords, **memory_format)))
    wanted, order = [as_dtype(x.dtype) for x in small_results], _order(small_results[0])
    if rule.kind is RuleKind.UNCONVERTED:
        results = _call(op, rule, args, keywords, lambda x: x)
    else:
        dtype = _meeting_dtype(op, rule, small_args, small_results[0].dtype)
        if torch.Tag.pointwise in op.tags and dtype.kind in "iu":
            args = [scalars.convert(x, dtype) if type(x) is int else x for x in args]  # PyTorch would wrap it
        convert = cast if rule.kind is RuleKind.COMPARED else converted
        results = _call(op, rule, args, keywords, partial(convert, dtype=dtype))
    if isinstance(results, tuple):
        return tuple(map(cast, results, wanted)), order
    if not isinstance(results, Traced):  # of numbers alone
        return full((), results, wanted[0]), order
    return cast(results, wanted[0]), order


def _own_order(op: AtenOp, args: Sequence[Any], memory_format: Keywords) -> Sequence[int]:
    if name_of(op) == "constant_pad_nd":
        return _order(op(_small(args[0]), [1] * len(args[1])))
    follows = name_of(op).endswith(("_like", "_norm")) and name_of(op) != "native_layer_norm"
    return _order(torch.empty_like(_small(args[0]), **memory_format)) if follows else ()


def _call(
    op: AtenOp, rule: Rule, args: Sequence[Any], keywords: Keywords, convert: Callable[[Traced], Traced]
) -> Any:
    def operand(name: str, value: Any) -> Any:
        return map_tensors(lambda x: x.content if name in _MASKS else convert(x.content), value)

    operands = (operand(spec.name, x) for spec, x in zip(op._schema.arguments, args, strict=False))
    return rule.function(*operands, **{name: operand(name, x) for name, x in keywords.items()})


def _small(x: torch.Tensor) -> torch.Tensor:
    """For PyTorch's own kernel. Its meta functions would import Dynamo and SymPy, which takes seconds."""
    shape = tuple(min(size, 2) for size in x.shape)
    pairs = zip(dense_strides(shape, _order(x)), x.stride(), strict=True)
    strides = [stride if own else 0 for stride, own in pairs]
    return torch.ones(shape, dtype=x.dtype).as_strided(shape, strides)


def _order(x: torch.Tensor) -> list[int]:
    """Its axes from the innermost."""
    return sorted(range(x.ndim), key=lambda axis: (x.stride(axis), x.shape[axis] > 1, -axis))


def _meeting_dtype(op: AtenOp, rule: Rule, args: Sequence[Any], result: torch.dtype) -> DType:
    if rule.kind is RuleKind.COMPARED:
        return as_dtype(torch.result_type(*args))
    wider = [x.dtype for x in tensors_in(*args) if x.ndim] if is_in_place(op) else []
    return as_dtype(reduce(torch.promote_types, wider, result))
