"""labkit's own kernel for a PyTorch reference, where the engine reaches."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from labkit.api.definition import OpDefinition
from labkit.api.from_torch.modules import WithWeights, on_stand_ins
from labkit.backends.base import Capacity
from labkit.compiler.cutting import Cutter
from labkit.engine.tuning import AUTOMATIC
from labkit.errors import NoKernelError, TraceError
from labkit.layout import Layout
from labkit.spec.call import Params
from labkit.spec.signature import Signature
from labkit.trace.aten.tracing import trace_torch
from labkit.trace.aten.watch import TorchReader
from labkit.trace.nodes import Traced, stand_ins

_ANY_DEVICE = Capacity(multiprocessors=1, shared_bytes=64 << 10, cluster=1)
_is_tracing: ContextVar[bool] = ContextVar("is_tracing", default=False)


def traced(
    function: Callable[..., Any], signature: Signature, inputs: Sequence[Traced], params: Params
) -> tuple[Traced, ...]:
    """Raises NoKernelError, which names the step that is in the way."""
    if _is_tracing.get():  # it would wait for the module that the outer trace holds
        raise NoKernelError(f"A reference with a kernel cannot call to_torch({signature.op_name}).")
    if isinstance(function, WithWeights):  # a new one copies the module's other tensors as they are now
        function = WithWeights(function.module, function.count, function.weights)
    token = _is_tracing.set(True)
    try:
        with on_stand_ins(function):
            return trace_torch(function, *signature.arrange(inputs, params))
    except TraceError as error:
        raise NoKernelError(str(error)) from None
    finally:
        _is_tracing.reset(token)


def why_not(definition: OpDefinition, examples: Sequence[Layout], params: Params) -> str:
    """Empty if this call has a kernel. It is also planned, as a kernel's arguments may be too many."""
    try:
        roots = definition.trace(stand_ins(examples), params)
        Cutter(definition.signature.input_names, _ANY_DEVICE, AUTOMATIC).cut(roots, None, fused=True)
    except Exception as error:  # a user's function may raise anything, and can still be checked
        return str(error) if isinstance(error, TraceError) else f"{type(error).__name__}: {error}"
    return ""


def watched(function: Callable[..., Any]) -> tuple[Any, ...]:
    """What a Watch is to follow."""
    if isinstance(function, WithWeights):
        return TorchReader(function.module), function.module
    return TorchReader(), function
