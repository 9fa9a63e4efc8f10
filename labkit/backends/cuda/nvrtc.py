"""CUDA source to cubin, through NVRTC. No GPU is needed.

CuPy's own compile path is of no use here: it forces flush-to-zero, and its cache ignores headers.
"""

import json
import re
import signal
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from labkit.backends.cache import digest, fetch
from labkit.backends.cuda import diagnostics, headers, installation
from labkit.backends.includes import Unit, gather
from labkit.errors import BackendError, CompileError

DEFAULT_ARCH = "sm_90"  # where there is no GPU
_TEGRA = {53, 62, 72, 87, 88, 101, 110}  # their machine code runs on no other GPU
_MISSING_HEADER = re.compile(r'source file "([^"]+)"')


@dataclass(frozen=True)
class Cubin:
    image: bytes
    log: str
    ptx: str
    symbol: str  # the entry's name inside the image; empty if no entry was named
    arch: str

    @property
    def capability(self) -> int:
        return _capability(self.arch)

    @property
    def is_virtual(self) -> bool:
        """Whether the driver compiles the PTX. The image then serves only to be read."""
        return self.arch.startswith("compute_")

    @property
    def loadable(self) -> bytes:
        return self.ptx.encode() + b"\0" if self.is_virtual else self.image


def compile_cubin(source: str | Unit, arch: str, options: tuple[str, ...] = (), *, entry: str = "") -> Cubin:
    """Compile for `arch`, such as "sm_90", or "compute_90" for PTX that runs on any later GPU.

    `entry` names a kernel to instantiate, such as "scale<float>".
    """
    unit = gather(source, options)
    _require_known(arch)
    require_effect(arch, unit.options)
    flags = [f"--gpu-architecture={arch.replace('compute_', 'sm_')}", *unit.options]
    if not any(flag.startswith(("-std", "--std")) for flag in flags):
        flags.append("--std=c++17")
    if any(re.search(r"#\s*include", text) for text in unit.texts):
        flags += [f"-I{folder}" for folder in headers.include_folders(release()[0])]
    if release() >= (12, 9):
        flags.append("--no-cache")  # NVRTC's own cache would initialise the driver, and skip the ptxas log
    key = digest(unit.text, unit.headers, flags, entry, _identity())
    stored = fetch(f"{key}.cubin", lambda: _compile(unit, flags, entry))
    description, _, image = stored.partition(b"\n")
    log, ptx, symbol = json.loads(description)
    return Cubin(image, log, ptx, symbol, arch)


def nearest_arch(capability: int) -> str:
    """What to compile for a GPU: its own machine code, else an earlier one of its major version, else PTX."""
    known = known_capabilities()
    if capability in known:
        return f"sm_{capability}"
    earlier = max((each for each in known if each < capability and each not in _TEGRA), default=0)
    if not earlier:
        raise BackendError(
            f"NVRTC {version()} cannot compile for this GPU, sm_{capability}: its oldest is sm_{min(known)}. "
            f"Run: {installation.advice_for_old_gpu()}."
        )
    runs = earlier // 10 == capability // 10 and capability not in _TEGRA
    return f"sm_{earlier}" if runs else f"compute_{earlier}"


@cache
def known_capabilities() -> tuple[int, ...]:
    return tuple(_result(_library().nvrtcGetSupportedArchs()))


@cache
def release() -> installation.Version:
    """Raises BackendError if there is no NVRTC."""
    _, major, minor = _library().nvrtcVersion()
    return major, minor


def version() -> str:
    """Such as "13.0"."""
    return ".".join(map(str, release()))


def _capability(arch: str) -> int:
    if not (match := re.fullmatch(r"(?:sm|compute)_(\d+)[a-z]?", arch)):
        raise ValueError(f"An architecture is written like 'sm_90', not {arch!r}.")
    return int(match[1])


def _require_known(arch: str) -> None:
    if _capability(arch) not in known_capabilities():
        known = ", ".join(f"sm_{each}" for each in known_capabilities())
        raise CompileError(f"NVRTC {version()} does not know {arch}. It knows {known}.")


def require_effect(arch: str, options: tuple[str, ...]) -> None:
    """Refuse an architecture that is misspelt, and options that it would ignore."""
    _capability(arch)
    for option in options if arch.startswith("compute_") else ():
        if option.startswith(("--maxrregcount", "--ptxas-options")) and option != "--ptxas-options=-v":
            raise CompileError(
                f"{option} would have no effect: for {arch}, the driver makes the machine code. "
                "Use __launch_bounds__, or an NVRTC that knows this GPU (see `labkit doctor`)."
            )


@cache
def _library() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # the first call loads libnvrtc
    except (ImportError, OSError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        install = installation.pip_command(installation.ask_driver().release)
        raise BackendError(f"NVRTC, the CUDA compiler, did not load ({cause}). Run: {install}.") from error
    return nvrtc


@cache
def _identity() -> tuple[str, int]:
    """NVRTC does not report its patch level, so the size of its library stands in for that."""
    name = version()
    from cuda.pathfinder import load_nvidia_dynamic_lib

    path = load_nvidia_dynamic_lib("nvrtc").abs_path
    return name, Path(path).stat().st_size if path else 0


def _compile(unit: Unit, flags: list[str], entry: str) -> bytes:
    """A line of JSON with the log, the PTX and the symbol, and then the image."""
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
        # NVRTC's first compile sets SA_RESTART, after which Ctrl-C would not end a wait for a hung kernel.
        signal.siginterrupt(signal.SIGINT, True)
        log = text(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        if status:
            missing = _MISSING_HEADER.search(log)
            if missing and headers.lacks_package_of(missing[1], release()[0]):
                install = installation.pip_command(release())
                raise BackendError(f"The CUDA header {missing[1]} is not installed. Run: {install}.\n{log}")
            causes = diagnostics.causes(log) or status.name
            raise CompileError(f"NVRTC {version()} could not compile the kernel:\n{causes}")
        symbol = _result(nvrtc.nvrtcGetLoweredName(program, entry.encode())).decode() if entry else ""
        description = json.dumps([log, text(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX), symbol])
        return description.encode() + b"\n" + output(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _result(returned: tuple[Any, ...]) -> Any:
    status, *values = returned
    if status:
        raise BackendError(f"NVRTC failed with {status.name}.")
    return values[0] if values else None
