"""A user's source, made ready for each compiler."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from labkit import dtypes
from labkit.backends.cuda import nvcc, nvrtc
from labkit.backends.cuda.devices import gpu_arch
from labkit.backends.cuda.inspection import REPORT_OPTION
from labkit.backends.host import compiler as host_compiler
from labkit.backends.includes import Unit, gather, line_directive, read_source
from labkit.errors import BackendError, CompileError, unknown_name
from labkit.raw import options as compiler_options, templates, whole_file
from labkit.raw.declarations import Declaration, has_host_code
from labkit.raw.whole_file import WholeFile

_INCLUDE = Path(__file__).parent / "include"
_C_LIBRARY = ("assert", "float", "limits", "math", "stddef", "stdint", "stdio", "string")
_C_HEADERS = (*(f"{name}.h" for name in _C_LIBRARY), "cuda.h", "cuda_runtime.h", "device_launch_parameters.h")
# These are replaced in the user's text. Headers of the same names would hide libcu++'s own, in early CUDA 12.
_CPP_INCLUDE = re.compile(rf'(#[ \t]*include[ \t]*)[<"](?:type_traits|c(?:{"|".join(_C_LIBRARY)}))[>"]')
_HOST_FLAGS = ("-fsanitize=alignment", "-fno-finite-loops", "-DLABKIT_INLINE_EVERY_CALL")
_INLINE_PTX = re.compile(
    r'\b(?:asm|__asm__|__asm)(?:[ \t]+(?:volatile|__volatile__))?(?=\s*\((?!\s*""\s*[:)]))'
)
_BEYOND_NVRTC = re.compile(r"host (?:function|variable)|open source file.*\n.*#\s*include\s*<")
_USE_NVCC = (
    "NVRTC takes device code alone, and has no system headers. For a whole .cu file, pass "
    'compiler="nvcc" to lk.Kernel, or write %%cuda --compiler nvcc.'
)


def read(source: str | os.PathLike[str], options: str | Iterable[str], compiler: str = "nvrtc") -> Unit:
    """A snapshot of CUDA text or of a file, with its headers."""
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"A kernel's source is CUDA text or the path of a file, not {type(source).__name__}.")
    if compiler not in ("nvrtc", "nvcc"):
        raise unknown_name("compiler", compiler, ["nvrtc", "nvcc"])
    path = None if is_text(source) else Path(source).expanduser()
    if path and not path.is_file():
        raise FileNotFoundError(f"There is no CUDA source file {path.absolute()}.")
    text = read_source(path) if path else str(source)
    named = line_directive(str(path or "<kernel>")) + text
    if compiler == "nvcc":
        return whole_file.read(named, path and path.absolute(), options)
    options = compiler_options.normalize(options)
    if path is None:
        return gather(named, options, Path.cwd())
    unit = gather(named, options, path.parent)
    return replace(unit, files=((path.absolute(), text), *unit.files))


def is_text(source: str | os.PathLike[str]) -> bool:
    """Whether it is CUDA text, and not a path."""
    return isinstance(source, str) and (not source.strip() or bool(re.search(r"[\n;{#]|__global__", source)))


def without_origin(text: str) -> str:
    """One of the texts that `read` returned, less the line that says where it came from."""
    return text.partition("\n")[2]


def for_gpu(unit: Unit, entry: str, describe: bool = True) -> Unit:
    """All that NVRTC needs, but for the architecture. Without `describe`, nothing follows the source."""
    options = compiler_options.split_arch(unit.options)[1]
    unit = _replace(unit, _CPP_INCLUDE, r"\1<standard.cuh>")
    return Unit(_surround(unit.text, entry, describe), (*unit.headers, *_own_headers("gpu")), options)


def target(unit: Unit, gpu: int | None = None) -> str:
    """The architecture among the options, else that of the GPU, else the default."""
    return compiler_options.split_arch(unit.options)[0] or gpu_arch(gpu) or nvrtc.DEFAULT_ARCH


def compile_instance(
    unit: Unit, kernel: Declaration, template: Mapping[str, str], arch: str, report: bool = False
) -> nvrtc.Cubin:
    """By the compiler that the source was read for. With `report`, the log tells the kernel's resources."""
    if isinstance(unit, WholeFile):
        return unit.compile(arch, *templates.address(kernel, template))
    entry = templates.instance_name(kernel, template)
    return _compile_with_nvrtc(unit, entry, arch, (REPORT_OPTION,) if report else ())


def compile_for_gpu(unit: Unit, entry: str, arch: str | None) -> nvrtc.Cubin:
    """`arch` gives way to an architecture among the options."""
    asked = compiler_options.split_arch(unit.options)[0]
    return _compile_with_nvrtc(unit, entry, asked or arch or nvrtc.DEFAULT_ARCH)


def compile_for_host(unit: Unit, entry: str, watch_races: bool = False) -> Path:
    adapted = _replace(unit, _CPP_INCLUDE, r"\1<standard.cuh>")
    adapted = _replace(adapted, _INLINE_PTX, "LABKIT_INLINE_PTX")
    flags = (*_HOST_FLAGS, "-I.", *compiler_options.for_host(unit.options))
    whole = Unit(_surround(adapted.text, entry), (*adapted.headers, *_own_headers("host")), flags)
    try:
        return host_compiler.build_kernel(whole, entry, watch_races)
    except CompileError as error:
        raise CompileError(_explain(error, unit, entry)) from None


def check(unit: Unit) -> str:
    """Compile the source without instantiating its templates, and return the warnings."""
    if isinstance(unit, WholeFile):
        return nvcc.warnings(unit.compile(target(unit)))
    try:
        return compile_for_gpu(unit, "", gpu_arch()).log
    except BackendError:
        probe = Unit(f"{unit.text}\n\n__global__ void labkit_probe() {{}}", unit.headers, unit.options)
        compile_for_host(probe, "labkit_probe")
        return ""


@contextmanager
def syntax_errors_first(unit: Unit) -> Iterator[None]:
    """For work that goes by labkit's reading of the text, which a typo misleads."""
    try:
        yield
    except (TypeError, ValueError):
        is_for_nvrtc = "__global__" in unit.text and not isinstance(unit, WholeFile)
        if is_for_nvrtc and (error := _error_in_source(unit, "", target(unit))):
            raise _with_advice(error, unit) from None
        raise


def _compile_with_nvrtc(unit: Unit, entry: str, arch: str, options: tuple[str, ...] = ()) -> nvrtc.Cubin:
    try:
        return nvrtc.compile_cubin(for_gpu(unit, entry, describe=bool(entry)), arch, options, entry=entry)
    except CompileError as error:
        # An open bracket swallows the text that is added for the entry, and that gives false errors.
        in_source = _error_in_source(unit, entry, arch) if entry else None
        raise _with_advice(in_source or error, unit) from None


def _error_in_source(unit: Unit, entry: str, arch: str) -> CompileError | None:
    """With the headers that `entry` brings, but without instantiating it."""
    try:
        with suppress(BackendError):
            nvrtc.compile_cubin(for_gpu(unit, entry, describe=False), arch)
    except CompileError as error:
        return error
    return None


def _with_advice(error: CompileError, unit: Unit) -> CompileError:
    if has_host_code(unit.text) or _BEYOND_NVRTC.search(str(error)):
        return CompileError(f"{error}\n{_USE_NVCC}")
    return error


def _explain(error: CompileError, unit: Unit, entry: str) -> str:
    """Ask the real CUDA compiler whether the source is at fault, or the host's imitation of CUDA."""
    try:
        compile_for_gpu(unit, entry, None)
    except CompileError as verdict:
        return str(verdict)
    except BackendError as gap:
        return f"{error}\nIf this is valid CUDA, it uses something that the host back end lacks. {gap}"
    return (
        f"{error}\nThis is valid CUDA, but it uses something that the host back end lacks. Run it on a GPU."
    )


def _replace(unit: Unit, pattern: re.Pattern[str], replacement: str) -> Unit:
    headers = tuple((name, pattern.sub(replacement, text)) for name, text in unit.headers)
    return Unit(pattern.sub(replacement, unit.text), headers, unit.options)


def _surround(text: str, entry: str, describe: bool = True) -> str:
    # A template may be instantiated with types that its source never mentions.
    needed = [
        info.cuda_header for info in dtypes.INFO.values() if info.cuda_header and info.cuda_type in entry
    ]
    headers = ["prelude.cuh", "signature.cuh", *needed]
    before = "".join(f"#include <{header}>\n" for header in headers)
    after = f"\n\n{line_directive('<launch>')}LABKIT_DESCRIBE({entry})\n" if describe else ""
    return f"{before}{text}{after}"


@cache
def _own_headers(backend: str) -> tuple[tuple[str, str], ...]:
    """The headers of both back ends and those in the folder `backend`, by the names that include them."""
    folder = _INCLUDE / backend
    paths = {path.name: path for path in _INCLUDE.glob("*.cuh")}
    paths |= {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    stand_ins = [(name, "#include <standard.cuh>\n") for name in _C_HEADERS]
    return (*((name, read_source(paths[name])) for name in sorted(paths)), *stand_ins)
