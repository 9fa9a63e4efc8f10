"""KernelBench's problems as ops, its solutions as impls, and the judge of many."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

from labkit.api.op import Op
from labkit.frameworks import is_installed
from labkit.impls.impl import Impl, impl
from labkit.spec.constraints import require_mapping


def kernelbench(
    problem: str | PathLike[str], solution: str | PathLike[str], *, values: Mapping[str, Any] | None = None
) -> tuple[Op, Impl]:
    """Load a KernelBench problem and a solution, as an op and an impl for `lk.check` and `lk.sweep`.

    It runs both files in this process. To judge many solutions, each in its own process, see
    docs/how-to/kernelbench.md.

    Args:
        problem: A file that defines `Model`, `get_inputs` and `get_init_inputs`.
        solution: A file that defines `ModelNew`.
        values: Constraints on inputs, as for `lk.declare`. `{"x": "finite"}` keeps infinities and NaN out of
            `x`, and the verdict says so. Use the names that `print(op)` shows. An input or a mask with a
            structure keeps it: a constraint that its values break is an error, and so is a function.

    Returns:
        The op, which comes from `lk.from_torch`, and the impl.

    What a solution must do:
        - **Weights.** Every case draws new weights, and both modules get the same ones by name. Other names,
          shapes or dtypes are an error. A solution fails if its `__init__` copies a weight, because the copy
          keeps its old values.
        - **The constructor.** Its arguments are not varied, so a solution that hard-codes them can pass.
        - **Shapes.** They vary, but are never empty. An axis is fixed if the constructor gets its variable,
          or if `Model` takes no other size. Axes that come from one variable stay equal, as in
          `torch.rand(N, N)`.
        - **The problem's own shapes.** `verdict.right_at_examples` gives the result there. It is `None` if
          they are too large for the reference, or prove too little.
        - **Values.** If `get_inputs` only draws and scales an input, the check uses signed values and hard
          rows. If it makes an input triangular, symmetric, ±1 or normalised, `get_inputs` itself draws that
          input at each case's sizes. No class index is -100.
        - **Large weights.** Above 300,000 elements, the generated cases build both modules with the
          constructor's large integers divided by one power of two. The problem's own shapes and the sweep use
          the real integers. The verdict gives both.
        - **Tensors.** They are contiguous, aligned to 16 bytes, and in the problem's dtype unless you pass
          `dtypes=`. A solution that overwrites one fails.
        - **Mode.** Modules run in training mode, as in KernelBench. Batch norm uses the batch's statistics,
          and its running statistics are not judged. Active dropout is an error.
        - **TF32.** It is off for PyTorch's calls in the solution and its baselines, while they are checked
          and timed. Triton's `tl.dot` needs `input_precision="ieee"` to pass, or in `lk.check` an
          `lk.Precision`.
        - **Side effects.** Flags that the solution's file sets, such as `allow_tf32`, apply to that solution
          alone. If a file replaces functions of PyTorch, labkit restores them after loading it.
        - **Extensions.** Each file's extensions are built in their own folder, under `extensions` in labkit's
          cache, which you may delete. Such a solution runs on the default stream, so it is timed by the
          `stream` method (see docs/method/timer.md).
    """
    values = {} if values is None else values
    require_mapping(values)
    if not is_installed("torch"):
        raise ModuleNotFoundError("kernelbench needs PyTorch, which is not installed.", name="torch")
    from labkit.batch.kernelbench.definition import defined
    from labkit.batch.kernelbench.files import File
    from labkit.batch.kernelbench.models import Solution, model_of

    model = model_of(File.at(problem))
    op, mine = Op(defined(model, values)), Solution(model, File.at(solution))
    return op, impl(mine, arrays="torch", dense=True, aligned=16, name="ModelNew")
