"""Runs a PyTorch function on stand-ins for its tensors, one ATen op at a time. It needs PyTorch."""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cache, partial, reduce
from typing import Any, Self

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from labkit.errors import TraceError

AtenOp = torch._ops.OpOverload
Keywords = Mapping[str, Any]

PLACEMENT = ("layout", "device", "pin_memory", "memory_format", "non_blocking")  # they change no value
NO_REDUCTION, MEAN = 0, 1  # of a loss. The third is the sum

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_SEQUENCES = tuple, list
_SEEDED_BUT_NOT_RANDOM = ("_scaled_dot_product_flash_attention_for_cpu",)


class RandomOpError(TraceError):
    """Its results depend on a generator."""


class StandIn(torch.Tensor):
    """It has the shape and the dtype that PyTorch would give it. Its elements are in `content`."""

    content: Any
    interpreter: "Interpreter"
    is_given = False  # an input or a view of one, whose values its dtype holds
    # Within a view as another dtype, which is a copy here: the tensor that is viewed, and that whole view.
    reinterprets: "tuple[StandIn, StandIn] | None" = None
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, op: AtenOp, types: Any, args: Any = (), keywords: Any = None) -> Any:  # type: ignore[override]
        """After its run, as when a function has cached a table, it acts as a tensor of its values."""
        args, keywords = map_tensors(_as_real, (args, keywords or {}))
        return op(*args, **keywords)

    @property
    def data(self) -> torch.Tensor:
        return super().data

    @data.setter
    def data(self, new: torch.Tensor) -> None:
        """No ATen op tells of it. A module's `to` that moves nothing assigns the tensor itself."""
        if new is not self:
            raise TraceError("labkit cannot follow an assignment to `.data`. Write x.data.copy_(y).")

    @property
    def requires_grad(self) -> bool:
        self.interpreter.on_requires_grad()
        return super().requires_grad

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self.requires_grad_(value)

    def tolist(self) -> Any:
        return [x.tolist() for x in self] if self.ndim else self.item()

    def numpy(self, *, force: bool = False) -> Any:
        raise TraceError("labkit cannot follow a tensor into NumPy. Keep to PyTorch, or use lk.declare.")

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"StandIn({self.dtype}, {tuple(self.shape)})"


def _as_real(x: torch.Tensor) -> torch.Tensor:
    return x.interpreter.values_of(x) if isinstance(x, StandIn) else x


class _Uncompiled:
    """Within it torch.compile does nothing. Dynamo would trace labkit, and give up on the function for good.

    That setting is global, so the last thread to leave restores it.
    """

    def __init__(self) -> None:
        self._lock, self._runs, self._settings = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._runs and "torch._dynamo" in sys.modules:
                self._settings.enter_context(torch.compiler.set_stance("force_eager"))
            self._runs += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._runs -= 1
            if not self._runs:
                self._settings.close()


_UNCOMPILED = _Uncompiled()


class Interpreter(TorchDispatchMode):
    """One run. A subclass says what a stand-in holds, and what each op makes of that."""

    def __init__(self) -> None:
        super().__init__()
        self._constants: dict[int, tuple[torch.Tensor, StandIn]] = {}
        self._error: TraceError | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or PyTorch would import Dynamo, which takes seconds."""
        return False

    def __enter__(self) -> Self:
        """PyTorch's own also saves and restores global flags, which threads would leave set for good."""
        _push_mode(self)
        return self

    def __exit__(self, *_: object) -> None:
        _pop_mode()

    def apply(self, op: AtenOp, args: Sequence[Any], keywords: Keywords) -> Any:
        """Every tensor among the arguments is a stand-in of this run."""
        raise NotImplementedError

    def on_requires_grad(self) -> None:
        """Python code is about to read that flag of a stand-in."""

    def constant(self, tensor: torch.Tensor) -> StandIn:
        """For a tensor that is no argument of the function. Writes must not reach it."""
        raise NotImplementedError

    def values_of(self, x: StandIn) -> torch.Tensor:
        raise NotImplementedError

    def run(self, function: Callable[..., Any], args: Sequence[Any], keywords: Keywords) -> Any:
        try:
            with _UNCOMPILED, torch.no_grad(), self:
                result = function(*args, **keywords)
        finally:
            if self._error:  # an operator turns a TypeError into NotImplemented
                raise self._error
        return map_tensors(self._own, result)

    def stand_in(
        self, content: Any, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int] | None = None
    ) -> StandIn:
        with torch._C._InferenceMode(False):  # in which PyTorch would refuse it as a view of an input
            made: Any = torch.Tensor._make_wrapper_subclass(StandIn, shape, strides=strides, dtype=dtype)
        vars(made).update(content=content, interpreter=self)
        return made

    def __torch_dispatch__(self, op: AtenOp, types: Any, args: Any = (), keywords: Any = None) -> Any:
        try:
            if _is_composite(op):  # as in inference mode, or within a rule
                with self:
                    return op._op_dk(_COMPOSITE, *args, **(keywords or {}))
            if is_random(op):
                raise RandomOpError(
                    f"The reference is random: it calls {op.overloadpacket}. "
                    "Pass the random numbers, or the mask, as an input."
                )
            own_args, own_keywords = map_tensors(self._own, (args, keywords or {}))
            result = self.apply(op, own_args, own_keywords)
            self._keep_aliases(op, own_args, result)
        except TraceError as error:
            self._error = self._error or error
            raise
        if is_in_place(op):
            return args[0] if op._schema.returns else None
        return result

    def _keep_aliases(self, op: AtenOp, args: Sequence[Any], result: Any) -> None:
        """fp8 lacks many ops, so a reference may write to a cache through its view(torch.uint8)."""
        if op is torch.ops.aten.view.dtype:
            result.reinterprets = args[0], result
        elif op.is_view:
            for x in tensors_in(result):
                x.reinterprets = args[0].reinterprets
        elif is_in_place(op) and (pair := getattr(args[0], "reinterprets", None)):
            viewed, whole = pair
            with self:
                viewed.copy_(whole.view(viewed.dtype).reshape(viewed.shape))

    def _own(self, x: torch.Tensor) -> StandIn:
        if isinstance(x, StandIn) and x.interpreter is self:
            return x
        if id(x) not in self._constants:
            self._constants[id(x)] = x, self.constant(_as_real(x).detach())
        return self._constants[id(x)][1]


def map_tensors(function: Callable[[Any], Any], value: Any, kind: Any = torch.Tensor) -> Any:
    """Through tuples, lists and dicts. A named tuple comes back as a plain one."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, _SEQUENCES):
        members = [map_tensors(function, x, kind) for x in value]
        return members if isinstance(value, list) else tuple(members)
    if type(value) is dict:
        return {name: map_tensors(function, x, kind) for name, x in value.items()}
    return value


def tensors_in(*values: Any) -> Iterator[Any]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from tensors_in(*value)


def outs_of(op: AtenOp, keywords: Keywords) -> list[Any]:
    return [keywords[x.name] for x in op._schema.arguments if x.is_out] if keywords else []


@cache
def name_of(op: AtenOp) -> str:
    """The same for all its overloads, and for its form that works in place."""
    name = op.overloadpacket.__name__.replace("__i", "__", is_in_place(op))
    return name.strip("_") if name.startswith("__") else name.removesuffix("_")


@cache
def is_in_place(op: AtenOp) -> bool:
    arguments = op._schema.arguments
    return bool(arguments and arguments[0].is_write and not arguments[0].kwarg_only)


@cache
def _is_composite(op: AtenOp) -> bool:
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return op.namespace != "prim" and has_kernel(_COMPOSITE) and not has_kernel(torch._C.DispatchKey.CPU)


@cache
def is_random(op: AtenOp) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags and name_of(op) not in _SEEDED_BUT_NOT_RANDOM


def float_dtype(op: AtenOp, args: Sequence[Any], keywords: Keywords) -> torch.dtype:
    """That of the op's results, if they are floats."""
    given = (*args, *keywords.values())
    if named := [x for x in given if isinstance(x, torch.dtype) and x.is_floating_point]:
        return named[-1]
    floats = [x for x in tensors_in(*given) if x.dtype.is_floating_point]
    if floats and (is_in_place(op) or "_norm" in name_of(op)):  # a norm may have wider weights
        return floats[0].dtype
    deciding = [x.dtype for x in floats if x.ndim] or [x.dtype for x in floats]
    return reduce(torch.promote_types, set(deciding)) if deciding else torch.get_default_dtype()


def scaled(x: Any, factor: float) -> Any:
    """ATen spells out an `alpha` of 1, which is no step."""
    return x if factor == 1 else x * factor


def affine(x: Any, weight: Any, bias: Any) -> Any:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias
