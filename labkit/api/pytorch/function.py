"""The function that users call. It hands an op's arguments to the registered operator."""

import inspect
from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

import torch

from labkit.api.op import Op
from labkit.api.pytorch.operator import call
from labkit.spec.signature import RESERVED

_ops: dict[str, Op] = {}  # a compiled graph can hold text, and no op


@cache
def function_of(op: Op) -> Callable[..., Any]:
    label = f"{op.name} {id(op)}"
    _ops[label] = op

    def entry(*args: Any, **keywords: Any) -> Any:
        return _in_graph(label, *args, **keywords)

    # torch.compile allows a code object only a few compilations, so each op gets its own.
    name = op.name.replace(".", "_")
    function: Any = FunctionType(entry.__code__.replace(co_name=name), globals(), closure=entry.__closure__)
    function.__qualname__, function.__doc__ = name, op.__doc__
    function.__signature__ = inspect.Signature(op.definition.signature.parameters)
    return function


@torch.compiler.allow_in_graph
def _in_graph(label: str, /, *args: Any, **keywords: Any) -> Any:
    """Dynamo does not look inside, and so nothing is cached on disk under an op's mere name."""
    return _bind_and_call(_ops[label], args, keywords)


@torch.compiler.disable
def _bind_and_call(op: Op, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    if refused := [name for name in keywords if name in RESERVED]:
        raise TypeError(
            f"to_torch({op.name}) takes no `{refused[0]}`: PyTorch allocates its results, and autograd calls "
            "its gradient. Call the op itself."
        )
    results = call(op, *op.definition.signature.bind(args, keywords))
    return results[0] if len(results) == 1 else tuple(results)
