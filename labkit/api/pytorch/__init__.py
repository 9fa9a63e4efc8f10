"""An op as a function of tensors, with autograd. Importing the modules of this package needs PyTorch."""

from collections.abc import Callable
from typing import Any

from labkit.api.op import Op


def to_torch(op: Op) -> Callable[..., Any]:
    """The op as a PyTorch function: the same arguments, tensors in and out, and `grad` as its backward pass.

    It runs on the CPU or the GPU, as the tensors do, and can be compiled and captured in a CUDA graph.
    """
    if not isinstance(op, Op):
        raise TypeError(
            f"to_torch takes an op, not {type(op).__name__}. Make one of a function with lk.fuse."
        )
    if not op.definition.has_kernel:
        raise TypeError(f"{op.name} has no kernel to call. {op.definition.why_no_kernel}")
    try:
        from labkit.api.pytorch.function import function_of
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise ModuleNotFoundError("to_torch needs PyTorch, which is not installed.", name="torch") from None
    return function_of(op)
