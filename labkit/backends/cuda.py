"""The cuda back end: CuPy arrays, NVRTC cubins, and a lean path to the driver. Importing it needs CuPy."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import cache, partial
from math import prod
from typing import Any

import cupy
import numpy as np
from cupy.cuda import driver, get_current_stream, runtime

from labkit.backends import nvml, nvrtc
from labkit.backends.base import NVRTC_OPTIONS, Arguments, Array, Backend, Launch, Launcher, once, scratch
from labkit.dtypes import DType
from labkit.errors import LaunchError

_get_device = runtime.getDevice
# CuPy has no cuLaunchKernelEx, which programmatic dependent launch needs.
_LAUNCH_CONFIG = struct.Struct("=7I4xQQI4x")
_PROGRAMMATIC_STREAM_SERIALIZATION = 6
_OVERLAP_ATTRIBUTE = ctypes.create_string_buffer(struct.pack("=I4xi60x", _PROGRAMMATIC_STREAM_SERIALIZATION, 1))
_INVALID_CONTEXT = 201


@cache
def _architecture(device: int) -> int:
    return int(cupy.cuda.Device(device).compute_capability)


@cache
def _launch_kernel_ex() -> Any:
    return ctypes.CDLL("libcuda.so.1").cuLaunchKernelEx


@once
def _load(source: str, entry: str, device: int) -> Any:
    cubin = nvrtc.compile_cubin(source, f"sm_{_architecture(device)}", NVRTC_OPTIONS)
    with cupy.cuda.Device(device):
        runtime.setDevice(device)
        module = cupy.cuda.Module()
        module.load(cubin.image)
        return module.get_function(entry.rpartition("::")[2])  # it keeps the module alive


class _CudaLauncher(Launcher):
    def __init__(self, launch: Launch, pointers: Sequence[bool], device: int) -> None:
        super().__init__(launch, pointers)
        self._device = device
        self._function = _load(launch.source, launch.entry, device).ptr
        self._grid = (launch.blocks, 1, 1, launch.threads, 1, 1, 0)
        self._enqueue = partial(driver.launchKernel, self._function, *self._grid)
        if launch.overlap and _architecture(device) >= 90:
            self._enqueue = self._overlapped()

    def _overlapped(self) -> Any:
        launch_kernel, function, grid = _launch_kernel_ex(), ctypes.c_void_p(self._function), self._grid
        pointer, configs = ctypes.c_void_p, {}

        def enqueue(stream: int, arguments: int, _: int) -> None:
            config = configs.get(stream)
            if config is None:
                configs.clear()
                config = configs[stream] = _LAUNCH_CONFIG.pack(*grid, stream, ctypes.addressof(_OVERLAP_ATTRIBUTE), 1)
            if status := launch_kernel(config, function, pointer(arguments), None):
                driver.check_status(status)

        return enqueue

    def __call__(self, *values: int | bytes) -> None:
        arguments = scratch.arguments
        self._pack(arguments.buffer, 0, *values, self._constants)
        self._start(arguments)

    def starter(self, arguments: Arguments) -> Callable[[], None]:
        return partial(self._start, arguments)

    def _start(self, arguments: Arguments) -> None:
        if _get_device() != self._device:
            with cupy.cuda.Device(self._device):
                return self._start(arguments)
        try:
            self._enqueue(get_current_stream().ptr, arguments.address, 0)
        except driver.CUDADriverError as error:
            if error.status != _INVALID_CONTEXT:
                raise LaunchError(f"The launch failed: {error}") from error
            runtime.setDevice(self._device)  # a new thread has no context yet
            self._enqueue(get_current_stream().ptr, arguments.address, 0)


class CudaBackend(Backend):
    name = "cuda"
    xp = cupy

    def describe(self) -> dict[str, str]:
        return dict(_describe(_get_device()))

    def launcher(self, launch: Launch, pointers: Sequence[bool], device: int | None = None) -> Launcher:
        return _CudaLauncher(launch, pointers, _get_device() if device is None else device)

    def allocator(
        self, shape: Sequence[int], dtype: DType, strides: Sequence[int] | None, device: int | None = None
    ) -> Callable[[], tuple[Array, int]]:
        new, size = cupy.ndarray, prod(shape) * dtype.itemsize

        def allocate() -> tuple[Array, int]:
            if device is not None and _get_device() != device:
                with cupy.cuda.Device(device):
                    return allocate()
            array = new(shape, dtype) if strides is None else new(shape, dtype, cupy.cuda.alloc(size), strides)
            return array, array.data.ptr

        return allocate

    def view(self, buffer: Array, offset: int, dtype: DType, shape: Sequence[int], strides: Sequence[int]) -> Array:
        return cupy.ndarray(shape, dtype, buffer.data + offset, strides)

    def buffer(self, size: int) -> Array:
        return cupy.empty(size, np.uint8)

    def fill(self, buffer: Array, byte: int) -> None:
        buffer.data.memset_async(byte, buffer.size)

    def write(self, buffer: Array, content: np.ndarray) -> None:
        if content.size:
            buffer.set(content)

    def release(self) -> None:
        cupy.get_default_memory_pool().free_all_blocks()

    def thread_initializer(self) -> Callable[[], None]:
        return cupy.cuda.Device(_get_device()).use

    def address(self, array: Array) -> int:
        return int(array.data.ptr)

    def upload(self, array: np.ndarray) -> Array:
        dense = np.array(array, order="C", copy=None)
        buffer = cupy.asarray(dense.reshape(-1).view(np.uint8))
        return cupy.ndarray(dense.shape, dense.dtype, buffer.data)

    def download(self, array: Array) -> np.ndarray:
        if not array.size:
            return np.empty(array.shape, array.dtype)
        # Bytes are copied as they lie: CuPy's own gather compiles a kernel for each dtype and rank.
        spans = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
        low = sum(span for span in spans if span < 0)
        length = sum(map(abs, spans)) + array.itemsize
        if length > 8 * array.nbytes + (1 << 20):
            return np.asarray(array.get())
        raw = cupy.ndarray((length,), np.uint8, array.data + low).get()
        return np.ndarray(array.shape, array.dtype, raw, -low, array.strides)

    def synchronize(self) -> None:
        try:
            runtime.deviceSynchronize()
        except runtime.CUDARuntimeError as error:
            raise LaunchError(
                f"A kernel faulted ({error}). This process can no longer use the GPU: restart it."
            ) from error


@cache
def _describe(device: int) -> dict[str, str]:
    supported = runtime.driverGetVersion()
    release = f"CUDA {supported // 1000}.{supported % 1000 // 10}"
    installed = nvml.driver_version()
    return {
        "backend": "cuda",
        "device": runtime.getDeviceProperties(device)["name"].decode(),
        "driver": f"{installed} ({release})" if installed else release,
        "toolchain": f"NVRTC {nvrtc.version()}, sm_{_architecture(device)}",
    }
