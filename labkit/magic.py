"""`%load_ext labkit`, and the `%%cuda` cell that it brings."""

import keyword
import sys
from typing import TYPE_CHECKING, Any

from labkit.backends.includes import line_directive
from labkit.errors import CompileError
from labkit.raw import source as sources
from labkit.raw.declarations import find_kernels, possible_kernel_names
from labkit.raw.kernel import Kernel

if TYPE_CHECKING:
    from IPython import InteractiveShell


def load_ipython_extension(shell: "InteractiveShell") -> None:
    def cuda(line: str, cell: str) -> None:
        """%%cuda [NVRTC options]

        Compile the cell, and define each of its __global__ functions as a labkit Kernel of the same name.
        """
        try:
            define_kernels(shell.user_ns, cell, options=line)
        except CompileError as error:
            # The compiler's message says it all; labkit's frames would bury it.
            message = str(error)
            error._render_traceback_ = lambda: [f"CompileError: {message}"]  # type: ignore[attr-defined]
            raise

    shell.register_magic_function(cuda, "cell")


def define_kernels(namespace: dict[str, Any], cell: str, options: str) -> None:
    try:
        namespace.update(_compile(cell, options))
    except BaseException:
        # The earlier kernels must not stand in for those of an edited cell that fails, or is interrupted.
        for name in possible_kernel_names(cell):
            if isinstance(namespace.get(name), Kernel):
                del namespace[name]
        raise


def _compile(cell: str, options: str) -> dict[str, Kernel]:
    source = line_directive("<cell>", 2) + cell  # line 1 is %%cuda
    if warnings := sources.check(sources.read(source, options)):  # first: only sound text can be read below
        print(warnings, file=sys.stderr)
    declared = list(find_kernels(cell).values())
    names = [kernel.short_name for kernel in declared]
    if not names:
        raise ValueError("The cell defines no __global__ function.")
    for name in names:
        if keyword.iskeyword(name) or names.count(name) > 1:
            raise ValueError(f"Each kernel becomes a Python variable, so {name!r} needs another name.")
    return {each.short_name: Kernel(source, each.name, options=options) for each in declared}
