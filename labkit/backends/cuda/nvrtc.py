"""CUDA source to cubin, through NVRTC. No GPU is needed.

CuPy's own compile path is of no use here: it forces flush-to-zero, and its cache ignores headers.
"""

import json
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from labkit.backends.cache import digest, fetch
from labkit.backends.includes import Unit, gather
from labkit.errors import BackendError, CompileError

DEFAULT_ARCH = "sm_90"  # where there is no GPU
_INSTALL = (
    "pip install 'cuda-bindings==13.0.*' 'cuda-toolkit[nvrtc,cudart]==13.0.*' (12.* for a CUDA 12 driver)"
)


@dataclass(frozen=True)
class Cubin:
    image: bytes
    log: str
    ptx: str
    symbol: str  # the entry's name inside the image; empty if no entry was named


def compile_cubin(source: str | Unit, arch: str, options: tuple[str, ...] = (), *, entry: str = "") -> Cubin:
    """Compile for `arch`, such as "sm_90". `entry` names a kernel to instantiate, such as "scale<float>"."""
    if not re.fullmatch(r"sm_\d+[a-z]?", arch):
        raise ValueError(f"An architecture is written like 'sm_90', not {arch!r}.")
    unit = gather(source, options)
    flags = [f"--gpu-architecture={arch}", *unit.options]
    if not any(flag.startswith(("-std", "--std")) for flag in flags):
        flags.append("--std=c++17")
    if any(re.search(r"#\s*include", text) for text in unit.texts):
        flags += [f"-I{folder}" for folder in _toolkit_headers()]
    if _library().nvrtcVersion()[1:] >= (12, 9):
        flags.append("--no-cache")  # NVRTC's own cache would initialise the driver, and skip the ptxas log
    key = digest(unit.text, unit.headers, flags, entry, _identity())
    stored = fetch(f"{key}.cubin", lambda: _pack(_compile(unit, flags, entry)))
    description, _, image = stored.partition(b"\n")
    return Cubin(image, *json.loads(description))


@cache
def version() -> str:
    """Such as "13.0". Raises BackendError if there is no NVRTC."""
    _, major, minor = _library().nvrtcVersion()
    return f"{major}.{minor}"


@cache
def _library() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # the first call loads libnvrtc
    except (ImportError, OSError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise BackendError(f"NVRTC, the CUDA compiler, did not load ({cause}). Run: {_INSTALL}.") from error
    return nvrtc


@cache
def _identity() -> tuple[str, int]:
    """NVRTC does not report its patch level, so the size of its library stands in for that."""
    release = version()
    from cuda.pathfinder import load_nvidia_dynamic_lib

    path = load_nvidia_dynamic_lib("nvrtc").abs_path
    return release, Path(path).stat().st_size if path else 0


@cache
def _toolkit_headers() -> tuple[str, ...]:
    """Where cuda_fp16.h and its kin are, then CUB and libcu++ if they are installed."""
    _library()
    from cuda.pathfinder import find_nvidia_header_directory

    return tuple(folder for name in ("cudart", "cccl") if (folder := find_nvidia_header_directory(name)))


def _pack(cubin: Cubin) -> bytes:
    return json.dumps([cubin.log, cubin.ptx, cubin.symbol]).encode() + b"\n" + cubin.image


def _compile(unit: Unit, flags: list[str], entry: str) -> Cubin:
    nvrtc = _library()
    names = [name.encode() for name, _ in unit.headers]
    texts = [text.encode() for _, text in unit.headers]
    program = _result(nvrtc.nvrtcCreateProgram(unit.text.encode(), b"kernel.cu", len(names), texts, names))

    def output(size_of: Any, copy_to: Any) -> bytes:
        buffer = bytearray(_result(size_of(program)))
        _result(copy_to(program, buffer))
        return bytes(buffer)

    def text(size_of: Any, copy_to: Any) -> str:
        return output(size_of, copy_to).rstrip(b"\0").decode(errors="replace").strip()

    try:
        if entry:
            _result(nvrtc.nvrtcAddNameExpression(program, entry.encode()))
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
        log = text(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        if status:
            if 'source file "cuda' in log and not _toolkit_headers():
                raise BackendError(f"The CUDA headers are not installed. Run: {_INSTALL}.\n{log}")
            raise CompileError(f"NVRTC {version()} could not compile the kernel:\n{log or status.name}")
        return Cubin(
            image=output(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN),
            log=log,
            ptx=text(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX),
            symbol=_result(nvrtc.nvrtcGetLoweredName(program, entry.encode())).decode() if entry else "",
        )
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _result(returned: tuple[Any, ...]) -> Any:
    status, *values = returned
    if status:
        raise BackendError(f"NVRTC failed with {status.name}.")
    return values[0] if values else None
