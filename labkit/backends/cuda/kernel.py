"""A cubin loaded on a GPU, and the path from a call to the driver. Importing it needs CuPy.

Every Python frame on that path costs a few percent of a small op, so launchers are closures.
"""

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import cupy
from cupy.cuda import driver, get_current_stream, runtime

from labkit.backends.cuda.devices import gpu_count
from labkit.backends.cuda.nvrtc import Cubin
from labkit.backends.geometry import Dim3, Geometry, too_many_threads
from labkit.backends.launch import ArgumentBuffer, Launcher, StreamLauncher, ThreadArguments
from labkit.errors import BackendError, LaunchError
from labkit.layout import ceil_div

# CuPy has no cuLaunchKernelEx, which dependent launch needs. These are its CUlaunchConfig, and the
# CUlaunchAttribute for CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION.
_launch = ctypes.CDLL("libcuda.so.1").cuLaunchKernelEx
_CONFIG = struct.Struct("=7I4xQQI4x")
_OVERLAP = ctypes.create_string_buffer(struct.pack("=I4xi60x", 6, 1))
_MOST_STREAMS = 64


class _Configs(dict[int, bytes]):
    """A launch's CUlaunchConfig, by stream."""

    def __init__(self, geometry: Geometry, overlap: bool) -> None:
        self._sizes = (*geometry.grid, *geometry.block, geometry.shared_bytes)
        self.attributes = (ctypes.addressof(_OVERLAP), int(overlap))

    def __missing__(self, stream: int) -> bytes:
        if len(self) >= _MOST_STREAMS:
            self.clear()
        config = self[stream] = _CONFIG.pack(*self._sizes, stream, *self.attributes)
        return config


@cache
def _module(image: bytes, device: int) -> Any:
    """A captured graph names its kernels but does not keep them loaded, so no module is ever unloaded."""
    module = cupy.cuda.Module()
    module.load(image)
    return module


class CudaKernel:
    """One kernel of a cubin, on one GPU."""

    def __init__(self, cubin: Cubin, name: str, device: int) -> None:
        self._name, self._device = name, device
        with cupy.cuda.Device(device):
            runtime.setDevice(device)  # for a thread that has yet to use CUDA
            try:
                self.handle: int = _module(cubin.loadable, device).get_function(cubin.symbol or name).ptr
            except driver.CUDADriverError as error:
                raise BackendError(
                    f"The driver did not load the kernel: {error}. The compiler must not be of a newer "
                    "major version than the driver, and an -arch option must suit the GPU."
                ) from error
            self._max_threads = self._attribute(driver.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)
            self._shared_limit = self._attribute(driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)
            self._can_overlap = cubin.capability >= 90  # earlier code never waits, whatever GPU runs it

    def launcher(self, geometry: Geometry, arguments: ThreadArguments, overlap: bool = False) -> Launcher:
        configs = self._configure(geometry, overlap)
        handle, device, one_gpu = ctypes.c_void_p(self.handle), self._device, gpu_count() == 1

        def launch(values: Sequence[Any]) -> None:
            buffer = arguments.buffer
            buffer.pack(buffer.storage, 0, *values)
            is_current = one_gpu or runtime.getDevice() == device
            if not is_current or _launch(configs[get_current_stream().ptr], handle, buffer.table, None):
                self._launch_in_context(configs, buffer)

        return launch

    def stream_launcher(
        self, geometry: Geometry, arguments: ThreadArguments, overlap: bool
    ) -> StreamLauncher:
        pack, rest = _CONFIG.pack, self._configure(geometry, overlap).attributes
        block = (*geometry.block, geometry.shared_bytes)
        handle, device, one_gpu = ctypes.c_void_p(self.handle), self._device, gpu_count() == 1

        def launch(values: Sequence[Any], constants: bytes, grid: Dim3, stream: int) -> None:
            buffer, config = arguments.buffer, pack(*grid, *block, stream, *rest)
            buffer.pack(buffer.storage, 0, *values, constants)
            is_current = one_gpu or runtime.getDevice() == device
            if not is_current or _launch(config, handle, buffer.table, None):
                self._launch_in_context(config, buffer)

        return launch

    def prepared(
        self, geometry: Geometry, buffer: ArgumentBuffer, overlap: bool, result: Any
    ) -> Callable[[], Any]:
        configs = self._configure(geometry, overlap)
        handle, device, one_gpu = ctypes.c_void_p(self.handle), self._device, gpu_count() == 1

        def launch() -> Any:
            is_current = one_gpu or runtime.getDevice() == device
            if not is_current or _launch(configs[get_current_stream().ptr], handle, buffer.table, None):
                self._launch_in_context(configs, buffer)
            return result

        return launch

    def occupancy(self, geometry: Geometry) -> float:
        """The share of a multiprocessor's warps that such blocks can keep resident."""
        threads = geometry.threads
        if threads > self._max_threads:
            return 0.0
        self._allow_shared(geometry.shared_bytes)
        blocks = driver.occupancyMaxActiveBlocksPerMultiprocessor(self.handle, threads, geometry.shared_bytes)
        resident = blocks * ceil_div(threads, 32) * 32
        return resident / cupy.cuda.Device(self._device).attributes["MaxThreadsPerMultiProcessor"]

    def _configure(self, geometry: Geometry, overlap: bool) -> _Configs:
        if geometry.threads > self._max_threads:
            raise too_many_threads(self._name, geometry.threads, self._max_threads)
        self._allow_shared(geometry.shared_bytes)
        return _Configs(geometry, overlap and self._can_overlap)

    def _launch_in_context(self, configs: _Configs | bytes, buffer: ArgumentBuffer) -> None:
        """From another device or a thread that has no context yet; or to learn why the launch failed."""
        with cupy.cuda.Device(self._device):
            runtime.setDevice(self._device)
            config = configs if isinstance(configs, bytes) else configs[get_current_stream().ptr]
            if status := _launch(config, ctypes.c_void_p(self.handle), buffer.table, None):
                raise LaunchError(f"{self._name} did not launch: {driver.CUDADriverError(status)}")

    def _allow_shared(self, shared_bytes: int) -> None:
        """Beyond 48 KiB a kernel has to opt in. It takes all there is, so that no call lowers the limit."""
        if shared_bytes <= self._shared_limit:
            return
        with cupy.cuda.Device(self._device) as gpu:
            static = self._attribute(driver.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)
            most = gpu.attributes["MaxSharedMemoryPerBlockOptin"] - static
            if shared_bytes > most:
                raise LaunchError(
                    f"Invalid launch: {shared_bytes} bytes of dynamic shared memory, "
                    f"where this GPU has {most}."
                )
            driver.funcSetAttribute(self.handle, driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most)
        self._shared_limit = most

    def _attribute(self, which: int) -> int:
        return driver.funcGetAttribute(which, self.handle)
