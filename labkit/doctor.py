"""`labkit doctor`: what this machine has, and the fix for each gap."""

import importlib.metadata
import importlib.util
import platform
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import labkit
from labkit import limits
from labkit.backends import get_backend
from labkit.backends.cache import folder as cache_folder
from labkit.backends.cuda import nvcc, nvrtc
from labkit.backends.cuda.installation import Machine, Version, ask_driver, pip_command
from labkit.backends.host import compiler
from labkit.errors import BackendError, CompileError

_OPTIONAL = (
    ("PyTorch", "torch", "pip install torch, to time it as a peer"),
    ("JAX", "jax", "pip install 'jax[cuda{cuda}]', to time it as a peer"),
    ("Dask", "distributed", "pip install distributed, for --workers and --scheduler"),
    ("JupyterLab", "jupyterlab", "pip install jupyterlab"),
    ("NVML", "pynvml", "pip install nvidia-ml-py, to be warned of a throttled or busy GPU"),
)


@dataclass(frozen=True)
class Finding:
    subject: str
    ok: bool
    text: str
    fix: str = ""
    needed: bool = False  # for this machine's default back end

    def __str__(self) -> str:
        mark = "ok" if self.ok else "FAIL" if self.needed else "-"
        line = f"{mark:5}{self.subject:14}{self.text}"
        return line if self.ok or not self.fix else f"{line}\n{'':19}Fix: {self.fix}"


def examine() -> list[Finding]:
    machine = ask_driver()
    has_gpu, cuda = bool(machine.gpus), machine.release[0]
    get_nvrtc = pip_command(machine.release)
    get_driver = "for the cuda back end, install NVIDIA's driver for CUDA 12 or 13, and check nvidia-smi"
    where = f"{Path(labkit.__file__).parent}, Python {platform.python_version()}"
    return [
        Finding("labkit", True, where),
        _probe("driver", lambda: _driver(machine), get_driver, needed=has_gpu),
        _probe("CuPy", _cupy, f"pip install cupy-cuda{cuda}x, and no other CuPy", needed=has_gpu),
        _probe("NVRTC", lambda: _nvrtc(machine.driver), get_nvrtc, needed=has_gpu),
        *(_target(gpu, machine) for gpu in sorted(set(machine.gpus))),
        _probe("CUDA headers", _headers, get_nvrtc),
        _probe("nvcc", lambda: _nvcc(machine.driver), f"{nvcc.install_command()}, for whole .cu files"),
        _probe("nvdisasm", _nvdisasm, "pip install nvidia-cuda-nvdisasm, to read SASS"),
        _probe("C++ compiler", compiler.version, "install g++ or clang++, or set CXX", needed=not has_gpu),
        _probe("binary cache", _cache, "set LABKIT_CACHE_DIR to a folder that only you can write to"),
        _probe("test kernel", _launch, "fix the lines above", needed=True),
        _probe("profiler", lambda: _profiler(has_gpu), "lk.profile needs Nsight Compute's ncu, and counters"),
        *(_library(subject, module, fix.format(cuda=cuda)) for subject, module, fix in _OPTIONAL),
    ]


def _probe(subject: str, probe: Callable[[], str], fix: str, needed: bool = False) -> Finding:
    try:
        return Finding(subject, True, probe())
    except Exception as error:  # a broken installation raises anything
        cause = str(error).strip().partition("\n")[0].partition(" Run: ")[0]
        return Finding(subject, False, cause or type(error).__name__, fix, needed)


def _driver(machine: Machine) -> str:
    if machine.driver is None:
        raise BackendError("none, so kernels run on the host back end")
    text = f"CUDA {machine.driver[0]}.{machine.driver[1]}, visible GPUs: {len(machine.gpus)}"
    if machine.driver < (12, 0) or not machine.gpus:
        raise BackendError(text)
    return text


def _cupy() -> str:
    import cupy

    return str(cupy.__version__)


def _nvrtc(driver: Version | None) -> str:
    version = nvrtc.version()
    if driver and nvrtc.release() > driver:
        raise BackendError(f"{version} is newer than the driver, which may refuse what it compiles")
    return version


def _target(gpu: int, machine: Machine) -> Finding:
    subject = f"GPU sm_{gpu}"
    try:
        arch = nvrtc.nearest_arch(gpu)
    except BackendError as error:
        cause, _, fix = str(error).partition(" Run: ")
        return Finding(subject, False, cause, fix.removesuffix("."), needed=True)
    if arch == f"sm_{gpu}":
        return Finding(subject, True, "known to NVRTC")
    how = (
        f"the machine code of {arch}"
        if arch.startswith("sm_")
        else f"PTX for {arch}, which the driver compiles"
    )
    fix = pip_command(machine.driver) if machine.driver and machine.driver > nvrtc.release() else ""
    return Finding(subject, False, f"newer than NVRTC {nvrtc.version()}, so it runs {how}", fix)


def _headers() -> str:
    """One from each package. The built-in ops need none."""
    names = ("cuda_fp16.h", "mma.h", "cuda/std/cstdint")
    nvrtc.compile_cubin("".join(f"#include <{name}>\n" for name in names), nvrtc.DEFAULT_ARCH)
    return ", ".join(names)


def _nvcc(driver: Version | None) -> str:
    version = nvcc.version()
    if driver and int(version.partition(".")[0]) > driver[0]:
        raise BackendError(f"{version} is newer than the driver, which will refuse what it compiles")
    try:
        labkit.Kernel("__global__ void probe() {}", compiler="nvcc").inspect()
    except CompileError as error:  # as with a host compiler that it does not support
        raise BackendError(" ".join(str(error).split())) from None
    return f"{version}, {nvcc.program()}"


def _nvdisasm() -> str:
    from labkit.backends.cuda.sass import find_nvdisasm

    return str(find_nvdisasm())


def _cache() -> str:
    if folder := cache_folder():
        return f"{folder}, up to {limits.CACHE_BYTES / 2**30:g} GiB"
    raise BackendError("unusable, so every process compiles afresh")


def _launch() -> str:
    import numpy as np

    backend = get_backend()
    values = backend.upload(np.arange(3, dtype=np.float32))
    total = backend.download(labkit.add(values, values)).tolist()
    if total != [0, 2, 4]:
        raise BackendError(f"[0, 1, 2] added to itself gave {total}")
    return f"compiled and ran on {backend.name}: {backend.describe()['device']}"


def _profiler(has_gpu: bool) -> str:
    from labkit.bench.ncu import require_counters

    if not has_gpu:
        raise BackendError("no GPU")
    return f"{require_counters()} reads the counters"


def _library(subject: str, module: str, fix: str) -> Finding:
    """Found without importing it, which for a peer takes seconds."""
    if importlib.util.find_spec(module) is None:
        return Finding(subject, False, "not installed", fix)
    try:
        return Finding(subject, True, importlib.metadata.version(module))
    except importlib.metadata.PackageNotFoundError:
        return Finding(subject, True, "installed")
