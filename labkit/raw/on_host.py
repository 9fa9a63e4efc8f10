"""Launches one instance of a kernel on NumPy arrays."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from labkit.backends.cache import despite_eviction
from labkit.backends.geometry import Geometry, too_many_threads
from labkit.backends.host import order, sandbox
from labkit.backends.includes import Unit
from labkit.raw.declarations import Declaration
from labkit.raw.options import flushes_subnormals
from labkit.raw.signature import KernelSignature
from labkit.raw.source import compile_for_host
from labkit.raw.templates import instance_name


class HostLauncher:
    def __init__(self, unit: Unit, kernel: Declaration, template: Mapping[str, str], timeout: float) -> None:
        self._unit, self._entry, self._timeout = unit, instance_name(kernel, template), timeout
        self._signature = KernelSignature(despite_eviction(lambda: self._fetch().read_bytes()), kernel)
        self._max_threads = _launch_bound(unit, kernel, template)

    def signature(self, device: None) -> KernelSignature:
        return self._signature

    def __call__(self, device: None, geometry: Geometry, arguments: Sequence[Any]) -> None:
        values = self._signature.convert(arguments)
        if self._max_threads and geometry.threads > self._max_threads:
            raise too_many_threads(self._entry, geometry.threads, self._max_threads)
        if geometry.is_empty:
            return
        flush = flushes_subnormals(self._unit.options)
        named = dict(zip(self._signature.names, values, strict=True))
        launch = sandbox.SandboxLaunch(
            self._entry, self._library, geometry, named, flush, self._timeout, order.begin_launch()
        )
        try:
            sandbox.run(launch)
        except FileNotFoundError:  # evicted, or the cache was cleared
            despite_eviction(lambda: sandbox.run(replace(launch, library=self._fetch())))

    def _fetch(self) -> Path:
        self._library = compile_for_host(self._unit, self._entry)
        return self._library


def _launch_bound(unit: Unit, kernel: Declaration, template: Mapping[str, str]) -> int | None:
    """The limit in __launch_bounds__, if it is a number or a name that is plainly given one."""
    bound = " ".join(kernel.max_threads)
    for parameter in reversed(kernel.template):  # a default may name an earlier parameter
        if parameter.name and parameter.name == bound:
            bound = template.get(bound) or " ".join(parameter.default)
    if bound.isidentifier():
        definition = rf"(?:#\s*define\s+{bound}[ \t]+|(?:-D|\b){bound}[ \t]*=(?!=))([^;\n]*)"
        definitions = re.findall(definition, "\n".join((*unit.texts, *unit.options)))
        bound = definitions[0].strip() if len(definitions) == 1 else ""
    return int(bound) if bound.isdecimal() else None
