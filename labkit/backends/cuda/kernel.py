"""The path from a call to the driver. Every Python frame on it costs a few percent of a small op."""

import ctypes
import struct
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import cupy
from cupy.cuda import driver, get_current_stream, runtime

from labkit.backends import gpu_count
from labkit.backends.base import Arguments, Launch, Launcher, packed, packer
from labkit.errors import LaunchError

# CuPy has no cuLaunchKernelEx, which programmatic dependent launch needs. These are its CUlaunchConfig,
# and the CUlaunchAttribute for CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION.
_CONFIG = struct.Struct("=7I4xQQI4x")
_OVERLAP = ctypes.create_string_buffer(struct.pack("=I4xi60x", 6, 1))
_MOST_STREAMS = 64


class _Scratch(threading.local):
    def __init__(self) -> None:
        self.arguments = Arguments()


_scratch = _Scratch()


@cache
def _launch_kernel_ex() -> Any:
    return ctypes.CDLL("libcuda.so.1").cuLaunchKernelEx


class _Configs(dict[int, bytes]):
    """A launch's CUlaunchConfig, by stream."""

    def __init__(self, launch: Launch) -> None:
        self.grid = (launch.blocks, 1, 1, launch.threads, 1, 1, 0)

    def __missing__(self, stream: int) -> bytes:
        if len(self) >= _MOST_STREAMS:
            self.clear()
        config = self[stream] = _CONFIG.pack(*self.grid, stream, ctypes.addressof(_OVERLAP), 1)
        return config


def cuda_launcher(
    launch: Launch, pointers: Sequence[bool], function: int, device: int, overlap: bool
) -> Launcher:
    pack, constants, configs = packer(launch, pointers), launch.constants, _Configs(launch)
    launch_ex, handle, get_device = _launch_kernel_ex(), ctypes.c_void_p(function), runtime.getDevice
    one_gpu = gpu_count() == 1

    def plainly(arguments: Arguments) -> None:
        """Through CuPy: without overlap, from another device, or from a thread that has no context yet."""
        if get_device() != device:
            with cupy.cuda.Device(device):
                return plainly(arguments)
        if not driver.ctxGetCurrent():
            runtime.setDevice(device)
        try:
            driver.launchKernel(function, *configs.grid, get_current_stream().ptr, arguments.address, 0)
        except driver.CUDADriverError as error:
            raise LaunchError(f"The launch failed: {error}") from error

    def launch_now(first: int, values: Sequence[Any]) -> None:
        arguments = _scratch.arguments
        pack(arguments.buffer, 0, first, *values, constants)
        direct = overlap and (one_gpu or get_device() == device)
        if not direct or launch_ex(configs[get_current_stream().ptr], handle, arguments.pointers, None):
            plainly(arguments)

    def bind(result: Any, *values: int | bytes) -> Callable[[], Any]:
        arguments = packed(launch, pointers, values)

        def call() -> Any:
            direct = overlap and (one_gpu or get_device() == device)
            if not direct or launch_ex(configs[get_current_stream().ptr], handle, arguments.pointers, None):
                plainly(arguments)
            return result

        return call

    return Launcher(launch_now, bind)
