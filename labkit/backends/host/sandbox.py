"""Runs host kernels in a child process, so that a wild pointer or an endless loop costs only that launch."""

import atexit
import json
import mmap
import os
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from labkit.backends.geometry import Geometry
from labkit.backends.host import compiler
from labkit.backends.host.shared_arrays import SharedArrays
from labkit.errors import CompileError, LaunchError, TimeLimitError

_MEMORY_KEPT = 256 << 20  # more than this is given back after the launch


@dataclass(frozen=True)
class SandboxLaunch:
    entry: str
    library: Path
    geometry: Geometry
    arguments: dict[str, np.ndarray | bytes | None]
    flush_subnormals: bool
    timeout: float
    order: int  # a place in order.ORDERS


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

    def run(self, launch: SandboxLaunch) -> None:
        shared = SharedArrays({name: a for name, a in launch.arguments.items() if isinstance(a, np.ndarray)})
        if shared.size > self._memory.size:
            self._memory_file.truncate(shared.size)
            self._memory = np.frombuffer(mmap.mmap(self._memory_file.fileno(), shared.size), np.uint8)
        shared.copy_in(self._memory)
        reply = self._ask(
            library=str(launch.library),
            geometry=[*launch.geometry.grid, *launch.geometry.block, launch.geometry.shared_bytes],
            memory_bytes=self._memory.size,
            accessible=[(region.first_page, region.end_page) for region in shared.regions],
            arguments=[
                value.hex() if isinstance(value, bytes) else shared.offsets.get(name)
                for name, value in launch.arguments.items()
            ],
            flush_subnormals=launch.flush_subnormals,
            timeout=launch.timeout,
            order=launch.order,
        )
        self._show_printed()
        if "unloadable" in reply:
            for library in (self._runtime, launch.library):
                library.stat()  # raises FileNotFoundError if it was evicted
            raise CompileError(
                f"{launch.entry} compiled for the host, but did not load: {reply['unloadable']}"
            )
        if "failure" in reply:
            near_an_array = shared.regions and 0 <= reply.get("fault_offset", -1) < self._memory.size
            place = f" That is {shared.locate(reply['fault_offset'])}." if near_an_array else ""
            kind = TimeLimitError if "host_timeout" in reply["failure"] else LaunchError
            raise kind(f"{launch.entry} failed on the host. {reply['failure']}{place}")
        if stray := shared.copy_out(self._memory):
            raise LaunchError(f"{launch.entry} {stray}.")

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


def run(launch: SandboxLaunch) -> None:
    """Run to the end. A launch that raises has changed no array."""
    global _sandbox
    with _lock:
        if _sandbox is None or not _sandbox.is_reusable:
            _close()
            _sandbox = Sandbox()
        try:
            _sandbox.run(launch)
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
