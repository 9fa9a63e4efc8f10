"""A user's compiler options, spelt as for nvcc or NVRTC, and what they mean on the host."""

import re
import shlex
from collections.abc import Iterable

_LONG_NAMES = {
    "--define-macro": "-D",
    "--undefine-macro": "-U",
    "--include-path": "-I",
    "-Xptxas": "--ptxas-options=",
    "-maxrregcount": "--maxrregcount=",
    "-ftz": "--ftz=",
    "-fmad": "--fmad=",
    "-std": "--std=",
    "-arch": "--gpu-architecture=",
}
_CANONICAL = _LONG_NAMES | {prefix.rstrip("="): prefix for prefix in _LONG_NAMES.values()}
_ARCH = "--gpu-architecture="


def normalize(options: str | Iterable[str]) -> tuple[str, ...]:
    """One word for each option, in one spelling: `-D N=4` becomes `-DN=4`."""
    listed = shlex.split(options) if isinstance(options, str) else list(options)
    if not all(isinstance(option, str) for option in listed):
        raise TypeError(f"Compiler options are strings, such as '-DN=4', not {options!r}.")
    words, normal = iter(listed), []
    for word in words:
        name, value = (*re.split(r"[=\s]+", word.strip(), maxsplit=1), "")[:2]
        if not name.startswith("-"):
            raise ValueError(f"{word!r} is not a compiler option: those start with a dash.")
        if name in ("-include", "--pre-include"):
            raise ValueError(f"{name} is not supported. Put an #include in the source.")
        if name in _CANONICAL:
            if not (value := value or next(words, "")):
                raise ValueError(f"The compiler option {name} needs a value.")
            normal.append(_CANONICAL[name] + value)
        elif name not in ("-O2", "-O3"):  # an nvcc habit; NVRTC always optimises, and refuses these
            normal.append("--use_fast_math" if name == "-use_fast_math" else word)
    return tuple(normal)


def split_arch(options: tuple[str, ...]) -> tuple[str | None, tuple[str, ...]]:
    """The architecture that the options ask for, if any, and the other options."""
    asked = [option.removeprefix(_ARCH) for option in options if option.startswith(_ARCH)]
    return asked[-1] if asked else None, tuple(option for option in options if not option.startswith(_ARCH))


def for_host(options: tuple[str, ...]) -> tuple[str, ...]:
    """The options that a C++ compiler shares. The others steer code generation for a GPU."""
    standards = [option[1:] for option in options if option.startswith("--std=")]
    return (*(option for option in options if option.startswith(("-D", "-U"))), *standards)


def flushes_subnormals(options: tuple[str, ...]) -> bool:
    stated = [option == "--ftz=true" for option in options if option.startswith("--ftz=")]
    return stated[-1] if stated else "--use_fast_math" in options
