"""The function that users call."""

import inspect
from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

from labkit.api.op import Op
from labkit.api.pytorch.autograd import is_under_dynamo
from labkit.api.pytorch.eager import bind_and_call, ops


@cache
def function_of(op: Op) -> Callable[..., Any]:
    label = f"{op.name} {id(op)}"
    ops[label] = op

    def entry(*args: Any, **keywords: Any) -> Any:
        if is_under_dynamo():
            from labkit.api.pytorch.compiled import in_graph

            return in_graph(label, *args, **keywords)
        return bind_and_call(op, args, keywords)

    # torch.compile allows a code object only a few compilations, so each op gets its own.
    name = op.name.replace(".", "_")
    function: Any = FunctionType(entry.__code__.replace(co_name=name), globals(), closure=entry.__closure__)
    function.__qualname__, function.__doc__ = name, op.__doc__
    function.__signature__ = inspect.Signature(op.definition.signature.parameters)
    return function
