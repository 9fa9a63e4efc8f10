"""An op from a PyTorch function or module. Importing the modules of this package needs PyTorch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from labkit.api.op import Op


def from_torch(
    reference: Callable[..., Any],
    *examples: Any,
    params: Mapping[str, Any] | None = None,
    inputs: str | Sequence[str] | None = None,
    **more: Any,
) -> Op:
    """Make an op from a PyTorch function or module, which serves unchanged as its reference.

    An impl of the op gets tensors. `print(op)` shows the dimensions and dtypes that labkit inferred, and
    whether labkit has a kernel of its own for the op. See docs/reference/pytorch.md for what is inferred.

    Args:
        reference: Returns a tensor, a tuple or list of tensors, or nothing. A `None` among the results is
            ignored. It may loop, branch on its inputs' values, and write to its inputs, whose new values are
            then results too. `torch.compile` inside it does not change the expected result.
        *examples: The arguments of one call. The tensors give the ranks, the dtype to check, and the shapes
            and strides to time. They may be on any device, including `"meta"`, and are never written. Other
            values become parameters of the op, which `lk.check` also tries at other values.
        params: Arguments by name, which keep these values in a check. A list gives several values.
        inputs: Declarations for any of the tensors, which replace the inferred ones, as in
            `"ids[n]:index(rows)"`. They are written as for `lk.declare`.
        **more: Other arguments of `lk.declare`, such as `name`, `sizes`, `values`, `canonical`, `dtypes` and
            `ulp`. Use the names of dimensions and inputs that `print(op)` shows.

    Raises:
        TraceError: The reference is random, leaves PyTorch, or calls an op for which labkit cannot derive a
            bound. The message names the cause.

    A module as the reference:
        - The module's parameters, and then the buffers of its `state_dict`, become inputs after the examples.
          `linear.weight` is named `linear_weight`.
        - Each case draws new values for them. Masks and integer buffers keep their values.
        - The weights keep their shapes, unless they have more than 2^22 elements in all. Then their sizes
          vary as far as `forward` allows.
        - The module runs in the mode that it is in, training or evaluation.
        - An impl is a function of all those tensors, or another module, which gets the same weights by name.
          If that module's names, shapes or dtypes differ, labkit raises `ValueError`.
    """
    try:
        from labkit.api.from_torch.declaration import declared
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise ModuleNotFoundError("from_torch needs PyTorch, which is not installed.", name="torch") from None
    return Op(declared(reference, examples, {} if params is None else params, inputs, more))
