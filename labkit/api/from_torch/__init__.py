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
    """Declare an op by a PyTorch function or module, as it is. `print(op)` shows the declaration.

    reference: returns a tensor or several, and may write to its inputs. A module's weights are inputs too.
    examples:  the arguments of one call. Their tensors give the ranks, the dtype to check and the sizes to
               time, and may be on any device, "meta" too.
    params:    arguments by name, which then keep these values. A list gives several.
    inputs:    as for `declare`, for any of the tensors: "ids[n]:index(rows)". Small calls find the rest.
    more:      `declare`'s other arguments, such as `name`, `sizes`, `values` or `canonical`.

    An impl of the op gets tensors. It may also be a module, which gets the same weights by name.
    """
    try:
        from labkit.api.from_torch.declaration import declared
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise ModuleNotFoundError("from_torch needs PyTorch, which is not installed.", name="torch") from None
    return Op(declared(reference, examples, {} if params is None else params, inputs, more))
