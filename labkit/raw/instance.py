"""One instance of a kernel: compiled for a device at its first launch there, and launched."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache, partial
from typing import Any

from labkit.backends.cache import retry_if_evicted
from labkit.backends.geometry import Geometry
from labkit.backends.host import races
from labkit.backends.host.sandbox import SandboxKernel
from labkit.backends.includes import Unit
from labkit.backends.launch import Launcher, ThreadArguments
from labkit.errors import BackendError
from labkit.raw.declarations import Declaration
from labkit.raw.options import flushes_subnormals
from labkit.raw.signature import KernelSignature
from labkit.raw.source import compile_for_host, compile_instance, target
from labkit.raw.templates import instance_name
from labkit.raw.whole_file import WholeFile

_Loaded = tuple[KernelSignature, Callable[[Geometry], Launcher]]


class Instance:
    """A kernel with its template arguments. A `device` is a GPU's number, or None for the host."""

    def __init__(self, unit: Unit, kernel: Declaration, template: Mapping[str, str], timeout: float) -> None:
        self._unit, self._kernel, self._template, self._timeout = unit, kernel, template, timeout
        self._entry = instance_name(kernel, template)
        self._loaded = cache(lambda gpu: self._load_on_host() if gpu is None else self._load_on_gpu(gpu))
        self._launchers = lru_cache(maxsize=256)(self._launcher)

    def signature(self, device: int | None) -> KernelSignature:
        return self._loaded(device)[0]

    def __call__(self, device: int | None, geometry: Geometry, arguments: Sequence[Any]) -> None:
        signature, launch = self._launchers(device, geometry)
        values = signature.convert(arguments)
        if not geometry.is_empty:
            launch(values)

    def _launcher(self, device: int | None, geometry: Geometry) -> tuple[KernelSignature, Launcher]:
        signature, launcher = self._loaded(device)
        return signature, launcher(geometry)

    def _load_on_gpu(self, device: int) -> _Loaded:
        from labkit.backends.cuda.kernel import CudaKernel  # imports CuPy

        cubin = compile_instance(self._unit, self._kernel, self._template, target(self._unit, device))
        signature = KernelSignature(cubin.image, self._kernel)
        kernel = CudaKernel(cubin, self._entry, device)
        return signature, partial(kernel.launcher, arguments=ThreadArguments(signature.codes))

    def _load_on_host(self) -> _Loaded:
        if isinstance(self._unit, WholeFile):
            raise BackendError(
                f"{self._kernel.name} is compiled by nvcc, so it runs on a GPU only, and was given no array "
                'on one. For the host back end, leave out compiler="nvcc" and the host code.'
            )
        build = partial(compile_for_host, self._unit, self._entry)
        # Either build holds the signature, so take the one that is about to run.
        library = retry_if_evicted(lambda: build(races.is_watching()).read_bytes())
        signature = KernelSignature(library, self._kernel)
        flush, max_threads = flushes_subnormals(self._unit.options), self._launch_bound()
        kernel = SandboxKernel(self._entry, build, signature.names, flush, self._timeout, max_threads)
        return signature, kernel.launcher

    def _launch_bound(self) -> int | None:
        """The limit in __launch_bounds__, if it is a number or a name that is plainly given one."""
        bound = " ".join(self._kernel.max_threads)
        for parameter in reversed(self._kernel.template):  # a default may name an earlier parameter
            if parameter.name and parameter.name == bound:
                bound = self._template.get(bound) or " ".join(parameter.default)
        if bound.isidentifier():
            definition = rf"(?:#\s*define\s+{bound}[ \t]+|(?:-D|\b){bound}[ \t]*=(?!=))([^;\n]*)"
            definitions = re.findall(definition, "\n".join((*self._unit.texts, *self._unit.options)))
            bound = definitions[0].strip() if len(definitions) == 1 else ""
        return int(bound) if bound.isdecimal() else None
