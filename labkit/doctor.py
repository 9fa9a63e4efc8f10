"""`labkit doctor`: what this machine has, and the fix for each gap."""

import ctypes
import importlib.metadata
import importlib.util
import platform
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import labkit
from labkit.backends import get_backend
from labkit.backends.cache import folder as cache_folder
from labkit.backends.cuda import nvrtc
from labkit.backends.host import compiler
from labkit.errors import BackendError

Version = tuple[int, int]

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
    driver, gpus = ask_driver()
    has_gpu = gpus > 0
    cuda = 12 if driver and driver[0] == 12 else 13
    toolkit = f"{driver[0]}.{driver[1]}" if driver and cuda == 12 else "13.0"
    get_nvrtc = f"pip install 'cuda-bindings=={cuda}.*' 'cuda-toolkit[nvrtc,cudart]=={toolkit}.*'"
    get_driver = "for the cuda back end, install NVIDIA's driver for CUDA 12 or 13, and check nvidia-smi"
    where = f"{Path(labkit.__file__).parent}, Python {platform.python_version()}"
    return [
        Finding("labkit", True, where),
        _probe("driver", lambda: _driver(driver, gpus), get_driver, needed=has_gpu),
        _probe("CuPy", _cupy, f"pip install cupy-cuda{cuda}x, and no other CuPy", needed=has_gpu),
        _probe("NVRTC", lambda: _nvrtc(driver), get_nvrtc, needed=has_gpu),
        _probe("nvdisasm", _nvdisasm, "pip install nvidia-cuda-nvdisasm, to read SASS"),
        _probe("C++ compiler", compiler.version, "install g++ or clang++, or set CXX", needed=not has_gpu),
        _probe("binary cache", _cache, "set LABKIT_CACHE_DIR to a folder that only you can write to"),
        _probe("test kernel", _launch, "mend the lines above", needed=True),
        *(_library(subject, module, fix.format(cuda=cuda)) for subject, module, fix in _OPTIONAL),
    ]


def ask_driver() -> tuple[Version | None, int]:
    """The newest CUDA that the driver runs, and its GPUs. Asked directly: CuPy may be missing."""
    version, gpus = ctypes.c_int(), ctypes.c_int()
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None, 0
    library.cuDriverGetVersion(ctypes.byref(version))
    if library.cuInit(0) == 0:
        library.cuDeviceGetCount(ctypes.byref(gpus))
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None, gpus.value


def _probe(subject: str, probe: Callable[[], str], fix: str, needed: bool = False) -> Finding:
    try:
        return Finding(subject, True, probe())
    except Exception as error:  # a broken installation raises anything
        cause = str(error).strip().partition("\n")[0].partition(" Run: ")[0]
        return Finding(subject, False, cause or type(error).__name__, fix, needed)


def _driver(version: Version | None, gpus: int) -> str:
    if version is None:
        raise BackendError("none, so kernels run on the host back end")
    text = f"CUDA {version[0]}.{version[1]}, visible GPUs: {gpus}"
    if version < (12, 0) or not gpus:
        raise BackendError(text)
    return text


def _cupy() -> str:
    import cupy

    return str(cupy.__version__)


def _nvrtc(driver: Version | None) -> str:
    version = nvrtc.version()
    if driver and tuple(map(int, version.split("."))) > driver:
        raise BackendError(f"{version} is newer than the driver, which may refuse what it compiles")
    return version


def _nvdisasm() -> str:
    from labkit.backends.cuda.sass import find_nvdisasm

    return str(find_nvdisasm())


def _cache() -> str:
    if folder := cache_folder():
        return str(folder)
    raise BackendError("unusable, so every process compiles afresh")


def _launch() -> str:
    import numpy as np

    backend = get_backend()
    values = backend.upload(np.arange(3, dtype=np.float32))
    total = backend.download(labkit.add(values, values)).tolist()
    if total != [0, 2, 4]:
        raise BackendError(f"[0, 1, 2] added to itself gave {total}")
    return f"compiled and ran on {backend.name}: {backend.describe()['device']}"


def _library(subject: str, module: str, fix: str) -> Finding:
    """Found without importing it, which for a peer takes seconds."""
    if importlib.util.find_spec(module) is None:
        return Finding(subject, False, "not installed", fix)
    try:
        return Finding(subject, True, importlib.metadata.version(module))
    except importlib.metadata.PackageNotFoundError:
        return Finding(subject, True, "installed")
