"""Launches one instance of a kernel on CuPy arrays."""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

from labkit.backends.cuda.devices import gpu_arch
from labkit.backends.cuda.kernel import CudaKernel
from labkit.backends.geometry import Geometry
from labkit.backends.includes import Unit
from labkit.backends.launch import POINTER, Launcher, ThreadArguments
from labkit.raw.declarations import Declaration
from labkit.raw.signature import KernelSignature, Pointer
from labkit.raw.source import compile_for_gpu


class GpuLauncher:
    def __init__(self, unit: Unit, kernel: Declaration, entry: str) -> None:
        self._unit, self._kernel, self._entry = unit, kernel, entry
        self._loaded = cache(self._load)
        self._launchers = lru_cache(maxsize=256)(self._launcher)

    def signature(self, device: int) -> KernelSignature:
        return self._loaded(device)[1]

    def __call__(self, device: int, geometry: Geometry, arguments: Sequence[Any]) -> None:
        signature, launch = self._launchers(device, geometry)
        values = signature.convert(arguments)
        if not geometry.is_empty:
            launch([value or 0 for value in values])

    def _launcher(self, device: int, geometry: Geometry) -> tuple[KernelSignature, Launcher]:
        kernel, signature, arguments = self._loaded(device)
        return signature, kernel.launcher(geometry, arguments)

    def _load(self, device: int) -> tuple[CudaKernel, KernelSignature, ThreadArguments]:
        cubin = compile_for_gpu(self._unit, self._entry, gpu_arch(device))
        signature = KernelSignature(cubin.image, self._kernel)
        codes = [POINTER if isinstance(each, Pointer) else f"{each.size}s" for each in signature.parameters]
        return CudaKernel(cubin, self._entry, device), signature, ThreadArguments(codes)
