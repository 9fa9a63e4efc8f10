"""Launches one instance of a kernel on CuPy arrays."""

import ctypes
import struct
import threading
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import cupy
from cupy.cuda import driver, runtime

from labkit.backends.geometry import Geometry, too_many_threads
from labkit.backends.includes import Unit
from labkit.errors import BackendError, LaunchError
from labkit.raw.declarations import Declaration
from labkit.raw.signature import KernelParameter, KernelSignature, Pointer
from labkit.raw.source import compile_for_gpu

# A captured graph names its kernels but does not keep them loaded, so no module is ever unloaded.
_modules: dict[tuple[int, bytes], Any] = {}


class Function:
    """A kernel loaded on the current device."""

    def __init__(self, image: bytes, symbol: str) -> None:
        device = cupy.cuda.Device()
        try:
            if (device.id, image) not in _modules:
                module = cupy.cuda.Module()
                module.load(image)
                _modules[device.id, image] = module
            self.handle: int = _modules[device.id, image].get_function(symbol).ptr
        except driver.CUDADriverError as error:
            raise BackendError(
                f"The driver did not load the kernel: {error}. NVRTC must not be of a newer major version "
                "than the driver, and an -arch option must suit the GPU."
            ) from error
        self.max_threads = driver.funcGetAttribute(
            driver.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, self.handle
        )
        self.shared_limit = driver.funcGetAttribute(
            driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, self.handle
        )

    def allow_shared(self, shared_bytes: int) -> None:
        """Beyond 48 KiB a kernel has to opt in. It takes all there is, so that no call lowers the limit."""
        static = driver.funcGetAttribute(driver.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, self.handle)
        most = cupy.cuda.Device().attributes["MaxSharedMemoryPerBlockOptin"] - static
        if shared_bytes > most:
            raise LaunchError(
                f"Invalid launch: {shared_bytes} bytes of dynamic shared memory, where this GPU has {most}."
            )
        driver.funcSetAttribute(self.handle, driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most)
        self.shared_limit = most

    def occupancy(self, threads: int, shared_bytes: int) -> float:
        """The share of a multiprocessor's warps that blocks of this size can keep resident."""
        if threads > self.max_threads:
            return 0.0
        if shared_bytes > self.shared_limit:
            self.allow_shared(shared_bytes)
        blocks = driver.occupancyMaxActiveBlocksPerMultiprocessor(self.handle, threads, shared_bytes)
        warps = blocks * -(-threads // 32)
        return warps * 32 / cupy.cuda.Device().attributes["MaxThreadsPerMultiProcessor"]


class ArgumentBuffer(threading.local):
    """Each thread's own storage for the arguments, and the void*[] into it that cuLaunchKernel reads."""

    def __init__(self, parameters: Sequence[KernelParameter]) -> None:
        slots = [-(-parameter.size // 8) * 8 for parameter in parameters]
        codes = (
            "Q" if isinstance(p, Pointer) else f"{slot}s" for p, slot in zip(parameters, slots, strict=True)
        )
        self.layout = struct.Struct("=" + "".join(codes))
        self.storage = (ctypes.c_uint64 * (sum(slots) // 8))()
        starts = list(accumulate(slots, initial=ctypes.addressof(self.storage)))[:-1]
        self.table = (ctypes.c_void_p * len(slots))(*starts)
        self.address = ctypes.addressof(self.table)


class GpuLauncher:
    def __init__(self, unit: Unit, kernel: Declaration, entry: str) -> None:
        self._unit, self._kernel, self._entry = unit, kernel, entry
        self._loaded: dict[int, tuple[Function, KernelSignature, ArgumentBuffer]] = {}

    def __call__(self, geometry: Geometry, arguments: Sequence[Any]) -> None:
        current = runtime.getDevice()
        # An empty array has no memory, and so may claim any device.
        devices = {a.data.device_id for a in arguments if isinstance(a, cupy.ndarray) and a.size}
        if len(devices) > 1:
            raise ValueError(f"The arrays of one launch must share a GPU, but they are on {sorted(devices)}.")
        device = devices.pop() if devices else current
        if device == current:
            self._launch(device, geometry, arguments)
        else:
            with cupy.cuda.Device(device):
                self._launch(device, geometry, arguments)

    def _launch(self, device: int, geometry: Geometry, arguments: Sequence[Any]) -> None:
        function, signature, buffer = self._loaded.get(device) or self._load(device)
        values = [
            v if type(v) is bytes else 0 if v is None else v.data.ptr for v in signature.convert(arguments)
        ]
        grid, block, shared_bytes, threads, is_empty = geometry
        if threads > function.max_threads:
            raise too_many_threads(self._entry, threads, function.max_threads)
        if is_empty:
            return
        if shared_bytes > function.shared_limit:
            function.allow_shared(shared_bytes)
        buffer.layout.pack_into(buffer.storage, 0, *values)
        if not driver.ctxGetCurrent():  # a thread that has yet to use CUDA
            runtime.setDevice(device)
        stream = cupy.cuda.get_current_stream(device).ptr
        try:
            driver.launchKernel(function.handle, *grid, *block, shared_bytes, stream, buffer.address, 0)
        except driver.CUDADriverError as error:
            raise LaunchError(f"{self._entry} did not launch: {error}") from error

    def _load(self, device: int) -> tuple[Function, KernelSignature, ArgumentBuffer]:
        cubin = compile_for_gpu(self._unit, self._entry, f"sm_{cupy.cuda.Device().compute_capability}")
        signature = KernelSignature(cubin.image, self._kernel)
        self._loaded[device] = (
            Function(cubin.image, cubin.symbol),
            signature,
            ArgumentBuffer(signature.parameters),
        )
        return self._loaded[device]
