"""Runs host kernels in a child process, so that a wild pointer or an endless loop costs only that launch."""

import atexit
import json
import mmap
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from labkit.backends.cache import retry_if_evicted
from labkit.backends.geometry import Geometry, too_many_threads
from labkit.backends.host import compiler, races
from labkit.backends.host.order import begin_launch
from labkit.backends.host.shared_arrays import SharedArrays
from labkit.backends.launch import Launcher
from labkit.errors import CompileError, LaunchError, TimeLimitError

_MEMORY_KEPT = 256 << 20  # more than this is given back after the launch


@dataclass
class SandboxKernel:
    """A user's kernel on the host. Its launchers take an array, 0 or bytes for each argument."""

    entry: str
    build: Callable[[bool], Path]  # gives its library, watched for races or not. The cache may evict that
    names: Sequence[str]  # of its parameters
    flush_subnormals: bool
    timeout: float
    max_threads: int | None
    libraries: dict[bool, Path] = field(default_factory=dict)

    def launcher(self, geometry: Geometry) -> Launcher:
        if self.max_threads and geometry.threads > self.max_threads:
            raise too_many_threads(self.entry, geometry.threads, self.max_threads)
        return partial(self._launch, geometry)

    def _launch(self, geometry: Geometry, values: Sequence[Any]) -> None:
        run = partial(_run, self, geometry, values, begin_launch())
        if races.is_watching():
            with suppress(TimeLimitError):  # watching is slow, so only the plain build can be past the limit
                return retry_if_evicted(partial(run, watched=True))
        return retry_if_evicted(partial(run, watched=False))


class Sandbox:
    """One child process, and the memory that it shares with this one."""

    def __init__(self) -> None:
        self._runtime = runtime = compiler.build_runtime()
        self._memory_file = _memory_file()
        self._memory = np.empty(0, np.uint8)
        self._printed = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        program = Path(__file__).with_name("sandbox_child.py")
        self._child = subprocess.Popen(
            [sys.executable, "-I", "-S", program, runtime, str(self._memory_file.fileno()), str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._printed,
            pass_fds=[self._memory_file.fileno()],
            start_new_session=True,  # Ctrl-C is for this process to act on
        )

    @property
    def is_reusable(self) -> bool:
        return self._child.poll() is None and self._memory.size <= _MEMORY_KEPT

    def run(
        self, kernel: SandboxKernel, geometry: Geometry, values: Sequence[Any], order: int, watched: bool
    ) -> None:
        library = kernel.libraries[watched] = kernel.libraries.get(watched) or kernel.build(watched)
        arguments = dict(zip(kernel.names, values, strict=True))
        shared = SharedArrays({name: a for name, a in arguments.items() if isinstance(a, np.ndarray)})
        if shared.size > self._memory.size:
            self._memory_file.truncate(shared.size)
            self._memory = np.frombuffer(mmap.mmap(self._memory_file.fileno(), shared.size), np.uint8)
        shared.copy_in(self._memory)
        reply = self._ask(
            library=str(library),
            geometry=[*geometry.grid, *geometry.block, geometry.shared_bytes],
            memory_bytes=self._memory.size,
            accessible=[(region.first_page, region.end_page) for region in shared.regions],
            arguments=[
                value.hex() if isinstance(value, bytes) else shared.offsets.get(name)
                for name, value in arguments.items()
            ],
            flush_subnormals=kernel.flush_subnormals,
            timeout=kernel.timeout,
            order=order,
        )
        self._show_printed()
        if "error" in reply:
            del kernel.libraries[watched]
            for path in (self._runtime, library):
                path.stat()  # raises FileNotFoundError if it was evicted
            raise CompileError(f"{kernel.entry} compiled for the host, but did not load: {reply['error']}")
        if "failure" in reply:
            near_an_array = shared.regions and 0 <= reply.get("fault_offset", -1) < self._memory.size
            place = f" That is {shared.locate(reply['fault_offset'])}." if near_an_array else ""
            kind = TimeLimitError if "host_timeout" in reply["failure"] else LaunchError
            raise kind(f"{kernel.entry} failed on the host. {reply['failure']}{place}")
        if stray := shared.copy_out(self._memory):
            raise LaunchError(f"{kernel.entry} {stray}.")
        if "race" in reply:
            races.report(races.describe(kernel.entry, shared, **reply["race"]))

    def close(self) -> None:
        self._child.kill()
        self._child.wait()
        for file in (self._child.stdin, self._child.stdout, self._printed, self._memory_file):
            with suppress(BrokenPipeError):
                file.close()  # type: ignore[union-attr]

    def _ask(self, **request: Any) -> dict[str, Any]:
        requests, replies = self._child.stdin, self._child.stdout
        assert requests and replies  # noqa: PT018
        try:
            requests.write(json.dumps(request).encode() + b"\n")
            requests.flush()
            return json.loads(replies.readline())
        except (BrokenPipeError, ValueError):
            return {"failure": "Its process died, most likely because a wild write had damaged it."}

    def _show_printed(self) -> None:
        self._printed.seek(0)
        if text := self._printed.read():
            self._printed.seek(0)  # the child shares this position
            self._printed.truncate()
            print(text.decode(errors="replace"), end="")


_sandbox: Sandbox | None = None
_lock = threading.Lock()


def _run(kernel: SandboxKernel, geometry: Geometry, values: Sequence[Any], order: int, watched: bool) -> None:
    """Run to the end. A launch that raises has changed no array."""
    global _sandbox
    with _lock:
        if _sandbox is None or not _sandbox.is_reusable:
            _close()
            _sandbox = Sandbox()
        try:
            _sandbox.run(kernel, geometry, values, order, watched)
        except BaseException:  # after a fault or Ctrl-C, the child is in no known state
            _close()
            raise
        if not _sandbox.is_reusable:
            _close()


@atexit.register
def _close() -> None:
    global _sandbox
    closing, _sandbox = _sandbox, None
    if closing:
        closing.close()


def _forget() -> None:
    """A forked process must not talk to its parent's child."""
    global _sandbox, _lock
    _sandbox, _lock = None, threading.Lock()


os.register_at_fork(after_in_child=_forget)


def _memory_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("labkit"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)
