"""`%load_ext labkit`, and the `%%cuda` cell that it brings."""

import argparse
import keyword
import shlex
import sys
from typing import TYPE_CHECKING, Any

from labkit.backends.includes import line_directive
from labkit.errors import CompileError
from labkit.raw import source as sources
from labkit.raw.declarations import find_kernels, possible_kernel_names
from labkit.raw.kernel import Kernel
from labkit.raw.typos import require_no_typo

if TYPE_CHECKING:
    from IPython import InteractiveShell

_ORIGIN = "<cell>"


def load_ipython_extension(shell: "InteractiveShell") -> None:
    """What `%load_ext labkit` calls, to give the IPython `shell` the `%%cuda` cell."""

    def cuda(line: str, cell: str) -> None:
        """%%cuda [--host-timeout SECONDS] [NVRTC options]

        Compile the cell, and define each of its __global__ functions as a labkit Kernel of the same name.
        --host-timeout is the CPU time after which one block on the host counts as an endless loop.
        """
        try:
            define_kernels(shell.user_ns, cell, line)
        except CompileError as error:
            # The compiler's message says it all; labkit's frames would bury it.
            message = str(error)
            error._render_traceback_ = lambda: [f"CompileError: {message}"]  # type: ignore[attr-defined]
            raise

    shell.register_magic_function(cuda, "cell")


def define_kernels(namespace: dict[str, Any], cell: str, line: str) -> None:
    try:
        namespace.update(_compile(cell, line))
    except BaseException:
        # The earlier kernels must not stand in for those of an edited cell that fails, or is interrupted.
        for name in possible_kernel_names(cell):
            if isinstance(namespace.get(name), Kernel):
                del namespace[name]
        raise


def _read_line(line: str) -> tuple[dict[str, float], list[str]]:
    """A Kernel's own settings, and the compiler's options."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--host-timeout", "--host_timeout", type=float, default=argparse.SUPPRESS)
    try:
        settings, options = parser.parse_known_args(shlex.split(line))
    except argparse.ArgumentError as error:
        raise ValueError(f"%%cuda: {error}. Give it seconds, as in --host-timeout 30.") from None
    return vars(settings), options


def _compile(cell: str, line: str) -> dict[str, Kernel]:
    settings, options = _read_line(line)
    source = line_directive(_ORIGIN, 2) + cell  # line 1 is %%cuda
    unit = sources.read(source, options)
    if warnings := sources.check(unit):  # first: only sound text can be read below
        print(warnings, file=sys.stderr)
    declared = list(find_kernels(cell).values())
    names = [kernel.short_name for kernel in declared]
    if not names:
        raise ValueError("The cell defines no __global__ function.")
    for name in names:
        if keyword.iskeyword(name) or names.count(name) > 1:
            raise ValueError(f"Each kernel becomes a Python variable, so {name!r} needs another name.")
    for each in declared:
        if each.template:
            require_no_typo(unit, each, _ORIGIN)
    return {each.short_name: Kernel(source, each.name, options=options, **settings) for each in declared}
