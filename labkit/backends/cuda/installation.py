"""Which CUDA release suits this machine's driver and GPUs.

The Makefile runs this file before anything is installed, so it imports only the standard library.
"""

import ctypes
from dataclasses import dataclass

Version = tuple[int, int]

_MAJOR, _MINOR = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_*
_OLDEST_GPU_OF_CUDA_13 = 75
_LAST_CUDA_12 = (12, 9)


@dataclass(frozen=True)
class Machine:
    driver: Version | None = None  # the newest CUDA that it runs
    gpus: tuple[int, ...] = ()  # the compute capability of each, such as 90

    @property
    def release(self) -> Version:
        """The newest CUDA 12 that the driver runs, unless 13.0 runs too and knows GPUs as old as these."""
        if self.driver and (12, 0) <= self.driver < (13, 0):
            return self.driver
        return _LAST_CUDA_12 if any(gpu < _OLDEST_GPU_OF_CUDA_13 for gpu in self.gpus) else (13, 0)


def ask_driver() -> Machine:
    """Asked directly, as CuPy may be missing. It takes no context."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return Machine()

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        getattr(library, function)(ctypes.byref(answer), *arguments)
        return answer.value

    version = ask("cuDriverGetVersion")
    count = ask("cuDeviceGetCount") if library.cuInit(0) == 0 else 0
    devices = [ask("cuDeviceGet", index) for index in range(count)]
    return Machine(
        (version // 1000, version % 1000 // 10) if version else None,
        tuple(
            10 * ask("cuDeviceGetAttribute", _MAJOR, device) + ask("cuDeviceGetAttribute", _MINOR, device)
            for device in devices
        ),
    )


def pip_command(release: Version) -> str:
    """Installs that NVRTC with its headers."""
    major, minor = release
    crt = "nvcc" if major == 12 else "crt"
    toolkit = f"cuda-toolkit[nvrtc,cudart,{crt},cccl]=={major}.{minor}.*"
    return f"pip install 'cuda-bindings=={major}.*' '{toolkit}'"


def advice_for_old_gpu() -> str:
    return f"pip uninstall cupy-cuda13x; pip install cupy-cuda12x; {pip_command(_LAST_CUDA_12)}"


if __name__ == "__main__":
    machine = ask_driver()
    if machine.driver and machine.driver >= (12, 0):
        print(*machine.release, sep=".")
