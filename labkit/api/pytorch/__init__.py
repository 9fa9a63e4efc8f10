"""An op as a function of tensors, with autograd. Importing the modules of this package needs PyTorch."""

from collections.abc import Callable
from typing import Any

from labkit.api.op import Op


def to_torch(op: Op) -> Callable[..., Any]:
    """Wrap an op as a PyTorch function, with `lk.grad` of the op as its backward pass.

    The function has the op's arguments, takes and returns tensors, and runs on their device, GPU or CPU. Make
    it once, outside any function that you compile. See docs/reference/pytorch.md for what a new size costs.

    Args:
        op: Any op that has a kernel.

    Calls:
        - Inputs are numbers, and tensors of any strides on one device. At least one must be a tensor. Other
          arrays raise `TypeError`, and so do `out=`, `tuning=` and `backend=`.
        - Parameters are Python values, and `dtype` may be a `torch.dtype`. labkit traces and caches each new
          value, so make a value that changes often an input.
        - Results are new contiguous tensors from PyTorch's allocator, in a tuple if there are several.
        - Dtypes are promoted as in NumPy, so int64 with float32 gives float64. An op from `lk.from_torch`
          keeps PyTorch's promotion. Autocast has no effect.
        - Kernels launch on PyTorch's current stream.
        - A CUDA graph can capture both passes. Run them once first, to load the kernels. Scratch memory comes
          from the graph's pool in PyTorch.

    Autograd:
        - The forward pass saves every input tensor and no result. The backward pass recomputes what it needs.
        - Only the inputs that require a gradient get one, and only from the results that were used. Integer
          and bool results have no gradient.
        - Second derivatives work, with `create_graph=True`.
        - With complex tensors, or an op that has no derivative, the forward pass works and the backward pass
          raises `TypeError`. Under `torch.compile`, the first call with an input that requires grad raises
          it.
        - Forward mode, `torch.func` and `torch.vmap` raise `NotImplementedError`.

    Compiled code:
        - An eager call launches its kernels directly. Under `torch.compile` or a dispatch mode, each call is
          one graph node, `torch.ops.labkit.call`. Inductor does not fuse it with its neighbours.
        - A dynamic size stays symbolic if the results copy it or do not depend on it. If they compute with
          it, as `lk.positions(2 * x.shape[0])` does, each value recompiles. PyTorch refuses a size that
          depends on data.
        - An integer input may be symbolic. Each new float and each new parameter value recompiles, so pass a
          float that changes as a 0-d tensor.
        - Inductor's disk cache stays valid when you edit an op. AOTAutograd's cache is not used for such a
          graph.
        - The graph refers to ops in this process, so another process cannot load it after export. The
          function cannot be pickled, so save a model's `state_dict()`.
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
