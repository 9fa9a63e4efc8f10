"""Where, and with what, a sweep ran."""

import importlib.metadata
import platform
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from typing import Any

import labkit
from labkit.backends import get_backend
from labkit.backends.cuda import nvcc
from labkit.bench import timer
from labkit.errors import BackendError

_LIBRARIES = ("numpy", "ml_dtypes", "cuda-bindings", "torch", "triton", "liger-kernel", "jax", "pandas")
_CUPY_BUILDS = ("cupy-cuda13x", "cupy-cuda12x", "cupy")


def begin_sweep(backend: str, seed: int, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the provenance, and forgets the ceiling: each sweep measures its own."""
    timer.copy_gbps.cache_clear()
    method = settings["method"] or (
        "graph, or stream where an impl cannot be captured" if backend == "cuda" else "wall"
    )
    return {
        **get_backend(backend).describe(),
        "versions": dict(_versions(backend)),
        "commit": _commit(),
        "seed": seed,
        "timing": {
            "method": method,
            "rounds": settings["rounds"],
            "rotation": "each call of a round has its own buffers",
        },
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
    }


@cache
def _versions(backend: str) -> dict[str, str]:
    versions = {"labkit": labkit.__version__, "python": platform.python_version()}
    for name in (*_LIBRARIES, *_CUPY_BUILDS):
        try:
            versions[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    if backend == "cuda":
        with suppress(BackendError):  # there is none
            versions["nvcc"] = nvcc.version()
    return versions


def _commit() -> str:
    """Of the checkout in which the run was started."""
    try:
        command = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()
    except OSError:
        return ""
