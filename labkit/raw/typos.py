"""Errors in a kernel template that no arguments would fix. NVRTC reads a template only at its first use."""

import re

from labkit.backends.includes import Unit
from labkit.errors import BackendError, CompileError
from labkit.raw.declarations import Declaration
from labkit.raw.source import compile_for_gpu
from labkit.raw.templates import instance_name, spell_arguments

# A 16-bit type brings its header, which a source may count on.
_TRIED_TYPES = ("float32", "float16", "bfloat16")
_FIRST_ERROR = re.compile(r"^(\S+)\(\d+\): error: (.*)(?:\n .*)*", re.MULTILINE)


def require_no_typo(unit: Unit, kernel: Declaration, origin: str) -> None:
    """Instantiate it with guessed arguments, and raise only what is not the guess's fault."""
    first = ""
    for dtype in _TRIED_TYPES:
        guess = {each.name: dtype if each.is_type else "1" for each in kernel.template}
        try:
            compile_for_gpu(unit, instance_name(kernel, spell_arguments(kernel, guess)), None)
            return
        except BackendError:  # no NVRTC, and a C++ compiler reads a template where it stands
            return
        except CompileError as error:
            found = _FIRST_ERROR.search(str(error))
            if not found or found[1] != origin or not _holds_for_any_arguments(found, unit):
                return
            first = (
                first or f"{str(error).splitlines()[0]}\n{found[0].partition('detected during')[0].rstrip()}"
            )
    raise CompileError(first)


def _holds_for_any_arguments(error: re.Match[str], unit: Unit) -> bool:
    if "detected during" not in error[0]:
        return True
    # A call is looked up late, as the arguments' namespaces may declare the function.
    undefined = re.fullmatch(r'identifier "(\w+)" is undefined', error[2])
    if not undefined:
        return False
    declaration = re.compile(rf"__device__[^;{{}}()]*\b{undefined[1]}\s*\(")
    return not any(map(declaration.search, unit.texts))
