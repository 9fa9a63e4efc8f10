"""The cuda back end: CuPy arrays and NVRTC cubins. Importing it needs CuPy."""

from collections.abc import Callable, Sequence
from functools import cache
from math import prod
from operator import attrgetter
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from labkit.backends.base import NVRTC_OPTIONS, Allocating, Array, Backend, Capacity, once
from labkit.backends.cuda import capture, nvml, nvrtc
from labkit.backends.cuda.devices import gpu_arch, gpu_count
from labkit.backends.cuda.kernel import CudaKernel
from labkit.backends.launch import ArgumentBuffer, Launch, Launcher, StreamLauncher, ThreadArguments
from labkit.dtypes import FP8, DType, fp8_as_bytes
from labkit.errors import LaunchError
from labkit.layout import Layout

_get_device = runtime.getDevice
_blank_array = cupy.ndarray.__mro__[1].__new__


@once
def load_kernel(source: str, entry: str, device: int) -> CudaKernel:
    minimal = ("--minimal",) if nvrtc.release() >= (12, 4) else ()  # no textures or device runtime: quicker
    cubin = nvrtc.compile_cubin(source, str(gpu_arch(device)), NVRTC_OPTIONS + minimal)
    return CudaKernel(cubin, entry.rpartition("::")[2], device)


class CudaBackend(Backend):
    name = "cuda"
    xp = cupy
    address = staticmethod(attrgetter("data.ptr"))

    def describe(self) -> dict[str, str]:
        return dict(_describe(_get_device()))

    def capacity(self, device: int | None = None) -> Capacity:
        return _capacity(_get_device() if device is None else device)

    def launcher(self, launch: Launch, codes: Sequence[str], device: int | None = None) -> Launcher:
        kernel = load_kernel(launch.source, launch.entry, _get_device() if device is None else device)
        return kernel.launcher(launch.geometry, ThreadArguments(codes, launch.constants), launch.overlap)

    def stream_launcher(self, launch: Launch, codes: Sequence[str], device: int | None) -> StreamLauncher:
        kernel = load_kernel(launch.source, launch.entry, _get_device() if device is None else device)
        arguments = ThreadArguments([*codes, f"{len(launch.constants)}s"])
        return kernel.stream_launcher(launch.geometry, arguments, launch.overlap)

    def prepared(
        self, launch: Launch, codes: Sequence[str], values: Sequence[Any], result: Array, device: int | None
    ) -> Callable[[], Array]:
        kernel = load_kernel(launch.source, launch.entry, _get_device() if device is None else device)
        buffer = ArgumentBuffer(codes, launch.constants)
        buffer.pack(buffer.storage, 0, *values)
        return kernel.prepared(launch.geometry, buffer, launch.overlap, result)

    def allocator(
        self, shape: Sequence[int], dtype: DType, strides: Sequence[int] | None, device: int | None = None
    ) -> Callable[[], Array]:
        def in_any_order() -> Array:
            return cupy.ndarray(shape, dtype, cupy.cuda.alloc(prod(shape) * dtype.itemsize), strides)

        def dense() -> Array:
            """What cupy.ndarray(shape, dtype) does, less the third of it that serves subclasses."""
            array = _blank_array(cupy.ndarray)
            array._init(shape, dtype)
            return array

        new = in_any_order if strides or dtype in FP8 or not hasattr(cupy.ndarray, "_init") else dense
        if device is None or gpu_count() == 1:
            return new

        def on_device() -> Array:
            if _get_device() == device:
                return new()
            with cupy.cuda.Device(device):
                return new()

        return on_device

    def graph_memory(self, device: int | None) -> Allocating | None:
        stream = cupy.cuda.get_current_stream(-1 if device is None else device).ptr
        return capture.graph_memory(stream) if capture.is_capturing(stream) else None

    def view(
        self, buffer: Array, offset: int, dtype: DType, shape: Sequence[int], strides: Sequence[int]
    ) -> Array:
        return cupy.ndarray(shape, dtype, buffer.data + offset, strides)

    def buffer(self, size: int) -> Array:
        return cupy.empty(size, np.uint8)

    def fill(self, buffer: Array, byte: int) -> None:
        buffer.data.memset_async(byte, buffer.size)

    def write(self, buffer: Array, content: np.ndarray) -> None:
        if content.size:
            buffer.set(content)

    def release(self) -> None:
        capture.release_destroyed()
        cupy.get_default_memory_pool().free_all_blocks()

    def thread_initializer(self) -> Callable[[], None]:
        return cupy.cuda.Device(_get_device()).use

    def upload(self, array: np.ndarray) -> Array:
        dense = np.array(array, order="C", copy=None)
        buffer = cupy.asarray(dense.reshape(-1).view(np.uint8))
        return cupy.ndarray(dense.shape, dense.dtype, buffer.data)

    def download(self, array: Array) -> np.ndarray:
        if not array.size:
            return np.empty(array.shape, array.dtype)
        # Bytes are copied as they lie: CuPy's own gather compiles a kernel for each dtype and rank.
        low, high = Layout(array.dtype, array.shape, array.strides).reach()  # in bytes, as these strides are
        length = high - low - 1 + array.itemsize
        if length > 8 * array.nbytes + (1 << 20):
            return np.asarray(fp8_as_bytes(array).get()).view(array.dtype)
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
def _capacity(device: int) -> Capacity:
    attributes = cupy.cuda.Device(device).attributes
    # Those of later GPUs have not been tried. Their blocks merge with st.async, which came with CUDA 12.1.
    has_clusters = gpu_arch(device) == "sm_90" and nvrtc.release() >= (12, 1)
    shared_bytes = attributes["MaxSharedMemoryPerBlockOptin"]
    return Capacity(attributes["MultiProcessorCount"], shared_bytes, 8 if has_clusters else 1)


@cache
def _describe(device: int) -> dict[str, str]:
    supported = runtime.driverGetVersion()
    release = f"CUDA {supported // 1000}.{supported % 1000 // 10}"
    installed = nvml.driver_version()
    return {
        "backend": "cuda",
        "device": runtime.getDeviceProperties(device)["name"].decode(),
        "driver": f"{installed} ({release})" if installed else release,
        "toolchain": f"NVRTC {nvrtc.version()}, {gpu_arch(device)}",
    }
