"""KernelBench's problems as ops, its solutions as impls, and the judge of many."""

from os import PathLike

from labkit.api.op import Op
from labkit.frameworks import is_installed
from labkit.impls.impl import Impl, impl


def kernelbench(problem: str | PathLike[str], solution: str | PathLike[str]) -> tuple[Op, Impl]:
    """An op and an impl of it, for `check` and `sweep`, from two files in KernelBench's format.

    problem:  defines Model, get_inputs and get_init_inputs.
    solution: defines ModelNew, whose weights have the names and shapes of Model's.

    It runs both files in this process. In `check` and `sweep`, PyTorch's TF32 is off for both modules.
    """
    if not is_installed("torch"):
        raise ModuleNotFoundError("kernelbench needs PyTorch, which is not installed.", name="torch")
    from labkit.batch.kernelbench.definition import defined
    from labkit.batch.kernelbench.files import File
    from labkit.batch.kernelbench.models import Solution, model_of

    model = model_of(File.at(problem))
    op, mine = Op(defined(model)), Solution(model, File.at(solution))
    return op, impl(mine, arrays="torch", dense=True, aligned=16, name="ModelNew")
