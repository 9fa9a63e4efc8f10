"""A long-lived process that calls functions under a time limit, and is replaced after a fault."""

import os
import pickle
import resource
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

from labkit.errors import LaunchError
from labkit.harness import pickling
from labkit.harness.processes import die_with_parent, python_command

Result = TypeVar("Result")


class Fault(Exception):
    """A call gave no result. `status` is the row status that this earns."""

    def __init__(self, status: str, detail: str) -> None:
        super().__init__(status, detail)
        self.status, self.detail = status, detail


class Worker:
    """Starts its process when first called. It is spawned, since a CUDA context does not survive a fork."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def call(self, function: Callable[..., Result], *arguments: Any, timeout: float) -> Result:
        if not self.running:
            self._start()
        try:
            self._connection.send_bytes(pickling.dumps((function, arguments)))
            if not self._connection.poll(timeout):
                raise Fault("timeout", f"No result within the time limit of {timeout:g} s (--timeout).")
            result = self._connection.recv()
            if isinstance(result, Fault):
                raise result
        except (EOFError, ConnectionError):
            raise Fault("crashed", _cause_of_death(self.stop(grace=1))) from None
        except BaseException:
            self.stop()
            raise
        return result

    def stop(self, grace: float = 0) -> int:
        """End the process and whatever it started. Returns its exit status."""
        process, self._process = self._process, None
        if process is None:
            return 0
        with suppress(subprocess.TimeoutExpired):
            process.wait(grace)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        self._connection.close()
        process.communicate()  # a GPU is free for the next worker only once this one is gone
        return process.returncode

    def _start(self) -> None:
        self.stop()
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                python_command(serve, str(theirs.fileno())),
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )


def serve(descriptor: str) -> None:
    """The worker process's main loop."""
    die_with_parent()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a night of crashes must not fill the disk
    os.set_inheritable(int(descriptor), False)
    connection = Connection(int(descriptor))
    with suppress(EOFError, ConnectionError):
        while True:
            reply = _answer(connection.recv_bytes())
            sys.stdout.flush()
            connection.send(reply)


def _answer(request: bytes) -> Any:
    try:
        function, arguments = pickle.loads(request)
        return function(*arguments)
    except Exception as error:
        detail = "".join(traceback.format_exception_only(error)).strip()
        if isinstance(error, MemoryError):
            return Fault("out_of_memory", detail)
        return Fault("crashed" if isinstance(error, LaunchError) else "error", detail)


def _cause_of_death(status: int) -> str:
    if status >= 0:
        return f"The worker process exited with status {status}."
    hint = " That is how Linux ends a process when memory runs out." if status == -signal.SIGKILL else ""
    return f"The worker process died of signal {-status} ({signal.strsignal(-status)}).{hint}"
