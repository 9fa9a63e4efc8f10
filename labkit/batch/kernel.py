"""The Jupyter kernel of a batch run: this interpreter and this labkit, whatever kernels are installed."""

import json
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import Any
from uuid import uuid4

from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager

from labkit.batch import reads
from labkit.batch.executor import BatchExecutor
from labkit.batch.keys import Keys
from labkit.batch.recorder import BatchRecorder, Settings
from labkit.harness import ambient
from labkit.harness.processes import python_command
from labkit.runs.folder import JOURNAL, RECORD, RESULTS
from labkit.runs.redaction import withholding

LONGEST_TMPDIR = 70  # bytes. A socket's whole path may have about 100


def scratch_folder() -> TemporaryDirectory[str]:
    """A private folder for a kernel's settings and sockets."""
    is_short = len(os.fsencode(gettempdir())) <= LONGEST_TMPDIR
    return TemporaryDirectory(prefix="labkit-", dir=None if is_short else "/tmp")


@contextmanager
def managed_kernel(settings: Settings, notebook: Path) -> Iterator[type[AsyncKernelManager]]:
    """The kernel manager's class, for papermill.

    Ctrl-C or SIGTERM kills the kernel and is raised afterwards: raised at once, it would tear papermill's
    event loop apart, or its writing of the notebook.
    """
    scratch, interrupts = Path(settings.manifest).parent, []
    settings_file = scratch / "settings.json"  # other users can read a command line, but not this folder
    settings_file.write_text(json.dumps(asdict(settings)))
    arguments = str(settings_file), str(notebook), "{connection_file}"
    spec = KernelSpec(argv=python_command(serve, *arguments), language="python", display_name="labkit")
    managers: list[AsyncKernelManager] = []

    class Manager(AsyncKernelManager):
        kernel_spec = spec

        def __init__(self, **options: Any) -> None:
            # Sockets in a private folder: no port for another user to reach, or another run to race for.
            files = {"ip": str(scratch / "kernel"), "connection_file": str(scratch / "kernel.json")}
            super().__init__(transport="ipc", **files, **options)
            managers.append(self)

    def interrupt(number: int, frame: object) -> None:
        process = getattr(managers[-1].provisioner, "process", None) if managers else None
        if process is None:
            raise KeyboardInterrupt
        interrupts.append(number)
        process.kill()

    previous = {number: signal.signal(number, interrupt) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield Manager
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        if interrupts:
            raise KeyboardInterrupt from None


def serve(settings_file: str, notebook: str, connection_file: str, *options: str) -> None:
    """The kernel process's main function."""
    from ipykernel.ipkernel import IPythonKernel
    from ipykernel.kernelapp import IPKernelApp

    keys = Keys(Path(notebook))

    class BatchKernel(IPythonKernel):
        async def do_execute(self, code: str, *args: Any, **keywords: Any) -> Any:
            keys.add(reads.fingerprint(code.encode()))  # the parameters are a cell too
            # papermill sends no ids, without which %%cuda would take a later cell for an edit of an earlier.
            return await super().do_execute(code, *args, **keywords | {"cell_id": uuid4().hex})

    class App(IPKernelApp):
        def init_iopub(self, context: Any) -> None:
            context.sndhwm = 0  # or ZeroMQ drops the outputs that papermill is too slow for
            super().init_iopub(context)

    log = os.fdopen(os.dup(2), "w", errors="backslashreplace")  # before ipykernel diverts it to the notebook
    given = Settings(**json.loads(Path(settings_file).read_bytes()))
    executor = BatchExecutor(given.timeout, given.scheduler)
    ambient.install(ambient.Harness(executor, BatchRecorder(given, log, keys)))
    reads.watch(connection_file, *(os.path.join(given.folder, name) for name in (RESULTS, RECORD, JOURNAL)))
    sys.path.append(os.path.dirname(notebook))
    sys.argv[1:] = []
    os.environ["MPLBACKEND"] = "module://matplotlib_inline.backend_inline"  # or plots would miss the report
    with withholding(given.secrets):
        App.launch_instance(["-f", connection_file, *options], kernel_class=BatchKernel)
