"""`%load_ext labkit`, and the `%%cuda` cell that it brings."""

import argparse
import keyword
import re
import shlex
import sys
from functools import cache
from typing import TYPE_CHECKING, Any

from labkit.backends.includes import line_directive
from labkit.errors import CompileError, show_as_message
from labkit.raw import source as sources
from labkit.raw.cells import Cells
from labkit.raw.declarations import possible_kernel_names
from labkit.raw.kernel import Kernel, of_unit
from labkit.raw.lookup import own_kernels
from labkit.raw.typos import require_no_typo

if TYPE_CHECKING:
    from IPython.core.interactiveshell import ExecutionInfo, InteractiveShell

_ORIGIN = "<cell>"
_MAGIC_LINE = re.compile(r"^[ \t]*%%cuda(?!\S).*", re.MULTILINE)
_LONG_STRING = re.compile(r"(\"{3}|'{3}).*?\1", re.DOTALL)


def load_ipython_extension(shell: "InteractiveShell") -> None:
    """Add the `%%cuda` cell magic to IPython. `%load_ext labkit` calls this.

    A `%%cuda` cell defines each of its `__global__` functions as an `lk.Kernel`, in a variable of the same
    name. `%%cuda` must be the cell's first line, with not even a comment above it.

    The cell is compiled at once, and an error such as `<cell>(2)` counts `%%cuda` as line 1. A template is
    compiled with guessed arguments to find typos. Errors that depend on the real arguments appear at the
    launch.

    Args:
        shell: The IPython shell.

    Options on the first line:
        - `--compiler nvcc` takes a whole .cu file, with host code.
        - `--host-timeout SECONDS` sets the kernels' `host_timeout`.
        - Any other option goes to the compiler, as in `%%cuda --use_fast_math -DTILE={tile}`. `{tile}` is
          replaced by the Python variable.
    """
    cells = _follow_cells(shell)

    def cuda(line: str, cell: str) -> None:
        """%%cuda [--compiler nvcc] [--host-timeout SECONDS] [the compiler's options]

        Compile the cell, and define each of its __global__ functions as a labkit Kernel of the same name.
        --compiler nvcc takes a whole .cu file, with host code, and gives kernels that run on a GPU only.
        --host-timeout is the CPU time after which one block on the host counts as an endless loop.
        """
        try:
            kernels = _compile(cell, line)
        except BaseException as error:
            # The earlier kernels must not stand in for those of an edited cell that fails, or is interrupted.
            cells.replace(possible_kernel_names(cell))
            if isinstance(error, CompileError):
                # The compiler's message says it all; labkit's frames would bury it.
                show_as_message(error)
            raise
        cells.define(kernels)

    shell.register_magic_function(cuda, "cell")


@cache  # %reload_ext must not forget the kernels so far
def _follow_cells(shell: "InteractiveShell") -> Cells:
    cells = Cells(shell.user_ns)

    def before(info: "ExecutionInfo") -> None:
        if info.cell_id:  # a cell that another runs, as %%capture does, has none of its own
            cells.begin(info.cell_id)
        if (body := _under_misplaced_magic(info.raw_cell or "")) is not None:
            cells.replace(possible_kernel_names(body))

    def after(result: object) -> None:
        cells.end()

    shell.events.register("pre_run_cell", before)
    shell.events.register("post_run_cell", after)
    shell.input_transformers_cleanup.append(_require_magic_first)
    return cells


def _under_misplaced_magic(cell: str) -> str | None:
    """The text under a `%%cuda` that is not the cell's first line, if there is one."""
    if cell.lstrip().startswith("%%"):  # the rest is that magic's to read
        return None
    outside_strings = _LONG_STRING.sub('""', cell)
    magic = _MAGIC_LINE.search(outside_strings)
    return outside_strings[magic.end() :] if magic else None


def _require_magic_first(lines: list[str]) -> list[str]:
    from IPython.core.error import UsageError

    if _under_misplaced_magic("".join(lines)) is not None:
        raise UsageError("%%cuda must be the first line of its cell. Move what is above it, comments too.")
    return lines


# Or a terminal would also call it, and be raised at, while the cell is being typed.
_require_magic_first.has_side_effects = True  # type: ignore[attr-defined]


def _read_line(line: str) -> tuple[dict[str, Any], list[str]]:
    """A Kernel's own settings, and the compiler's options."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--host-timeout", "--host_timeout", type=float, default=argparse.SUPPRESS)
    parser.add_argument("--compiler", default="nvrtc")
    try:
        settings, options = parser.parse_known_args(shlex.split(line))
    except argparse.ArgumentError as error:
        advice = "Write --compiler nvcc"
        if error.argument_name != "--compiler":
            advice = "Give it seconds, as in --host-timeout 30"
        raise ValueError(f"%%cuda: {error}. {advice}.") from None
    return vars(settings), options


def _compile(cell: str, line: str) -> dict[str, Kernel]:
    settings, options = _read_line(line)
    source = line_directive(_ORIGIN, 2) + cell  # line 1 is %%cuda
    compiler = settings.pop("compiler")
    unit = sources.read(source, options, compiler)
    if warnings := sources.check(unit):  # first: only sound text can be read below
        print(warnings, file=sys.stderr)
    declared = own_kernels(unit)
    names = [kernel.short_name for kernel in declared]
    if not names:
        raise ValueError("The cell defines no __global__ function.")
    for name in names:
        if keyword.iskeyword(name) or names.count(name) > 1:
            raise ValueError(f"Each kernel becomes a Python variable, so {name!r} needs another name.")
    for each in declared:
        if each.template and compiler == "nvrtc":  # each guess would take nvcc seconds
            require_no_typo(unit, each, _ORIGIN)
    return {each.short_name: of_unit(unit, each.name, **settings) for each in declared}
