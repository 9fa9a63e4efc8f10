"""A user's compiler options, spelt as for nvcc or NVRTC, and what they mean on the host."""

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping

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
# nvcc's own options whose value may be the next word.
_WITH_VALUES = (
    "-ccbin -diag-suppress -include -rdc -Werror -Xcicc -Xcompiler -Xcudafe -Xlinker -prec-div -prec-sqrt"
)
_FOR_NVCC = _CANONICAL | {name: f"{name}=" for name in _WITH_VALUES.split()}
# Headers under -isystem would count as the system's, whose edits labkit does not watch.
_FOR_NVCC |= {"-isystem": "-I", "--system-include": "-I", "-l": "-l", "-L": "-L"}
_REFUSED_BY_NVCC = {
    "-gencode --generate-code -code --gpu-code": "A kernel is built for one target: name it with -arch.",
    "-rdc=true --relocatable-device-code=true -dc --device-c -dlto": "Device code is not linked.",
    "-optf --options-file": "Give the options themselves.",
    "-c --compile -o --output-file -E -ptx --ptx -cubin --cubin -fatbin -run": "labkit chooses the output.",
}


def normalize(options: str | Iterable[str]) -> tuple[str, ...]:
    """One word for each option, in one spelling: `-D N=4` becomes `-DN=4`."""
    normal = []
    for name, option in _respell(options, _CANONICAL):
        if name in ("-include", "--pre-include"):
            raise ValueError(f"{name} is not supported. Put an #include in the source.")
        normal.append(option)
    return tuple(normal)


def normalize_for_nvcc(options: str | Iterable[str]) -> tuple[str, ...]:
    normal = []
    for name, option in _respell(options, _FOR_NVCC):
        for names, reason in _REFUSED_BY_NVCC.items():
            if {name, option} & set(names.split()):
                raise ValueError(f"The option {option} is not supported. {reason}")
        if option != f"{_ARCH}native":  # the default
            normal.append(option)
    return tuple(normal)


def _respell(options: str | Iterable[str], prefixes: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Each option's name, and the option as one word."""
    listed = shlex.split(options) if isinstance(options, str) else list(options)
    if not all(isinstance(option, str) for option in listed):
        raise TypeError(f"Compiler options are strings, such as '-DN=4', not {options!r}.")
    words = iter(listed)
    for word in words:
        name, value = (*re.split(r"[=\s]+", word.strip(), maxsplit=1), "")[:2]
        if not name.startswith("-"):
            raise ValueError(f"{word!r} is not a compiler option: those start with a dash.")
        if name in prefixes:
            if not (value := value or next(words, "")):
                raise ValueError(f"The compiler option {name} needs a value.")
            yield name, prefixes[name] + value
        elif name not in ("-O2", "-O3"):  # device code is always optimised, and NVRTC refuses these
            yield name, "--use_fast_math" if name == "-use_fast_math" else word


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
