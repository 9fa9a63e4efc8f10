"""One device, and the worker process that runs cases on it. A fault there costs one row."""

import fcntl
import os
import pickle
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from labkit.backends import get_backend
from labkit.batch import reads
from labkit.bench.provenance import begin_sweep
from labkit.bench.timer import copy_gbps
from labkit.errors import BackendError
from labkit.harness.processes import import_path
from labkit.harness.worker import Fault, Worker
from labkit.runs.rows import FAULTS, Row

START_LIMIT_S = 300  # for imports, the CUDA context and the copy speed, which no case is charged for


@dataclass(frozen=True)
class Task:
    """Work on its way to a worker. It stays pickled until there: unpickling may touch the GPU."""

    pickled: bytes
    timeout: float
    directory: str = field(default_factory=os.getcwd)
    import_path: list[str] = field(default_factory=import_path)

    def unpickle(self) -> Any:
        """In the worker, which sees the notebook's files and modules wherever this host has them."""
        reads.watch()
        if os.path.isdir(self.directory):
            os.chdir(self.directory)
        sys.path += [folder for folder in self.import_path if folder not in sys.path]
        return pickle.loads(self.pickled)


@dataclass(frozen=True)
class PickledJob:
    task: Task
    impls: tuple[str, ...]
    backend: str


@dataclass
class JobResult:
    rows: list[Row] = field(default_factory=list)
    faults: dict[str, Fault] = field(default_factory=dict)  # by impl
    worker: str = ""
    device: str = ""
    files_read: frozenset[tuple[str, str]] = frozenset()


class DeviceWorker:
    def __init__(self) -> None:
        self._worker = Worker()
        self._devices: dict[str, tuple[str, str]] = {}  # the name and UUID of each opened back end
        self._files_read: frozenset[tuple[str, str]] = frozenset()  # kept when a process is replaced

    def open(self, backend: str) -> tuple[str, str]:
        """The device's name and UUID."""
        if not self._worker.running:
            self._devices.clear()
        if backend not in self._devices:
            try:
                self._devices[backend] = self._worker.call(identify, backend, timeout=START_LIMIT_S)
            except Fault as fault:
                raise BackendError(f"A worker cannot open the {backend} back end. {fault.detail}") from None
        return self._devices[backend]

    def provenance(self, backend: str, seed: int, settings: dict[str, Any]) -> dict[str, Any]:
        self.open(backend)
        return self._worker.call(begin_sweep, backend, seed, settings, timeout=START_LIMIT_S)

    def run(self, job: PickledJob) -> JobResult:
        device, uuid = self.open(job.backend)
        with exclusive(uuid):
            outcome = self._isolate(job)
        outcome.device, outcome.worker, outcome.files_read = device, uuid, self._files_read
        return outcome

    def call(self, backend: str, task: Task) -> Any:
        _, uuid = self.open(backend)
        with exclusive(uuid):
            return self._worker.call(_call, task, timeout=task.timeout)

    def close(self) -> None:
        self._worker.stop()

    def _isolate(self, job: PickledJob) -> JobResult:
        """All contenders together. After a fault each runs alone, and then the innocent together again."""
        try:
            return JobResult(self._measure(job, job.impls))
        except Fault as fault:
            if len(job.impls) == 1 and fault.status == "timeout":
                return JobResult(faults={job.impls[0]: fault})
        alone = JobResult()
        for impl in job.impls:
            try:
                alone.rows += self._measure(job, [impl])
            except Fault as fault:
                alone.faults[impl] = fault
        innocent = [impl for impl in job.impls if impl not in alone.faults]
        if len(innocent) > 1:
            try:
                return JobResult(self._measure(job, innocent), alone.faults)
            except Fault as fault:
                # Samples would pass for interleaved rounds, which these were not.
                warning = f"timed alone: together, the impls failed. {fault.detail}"
                alone.rows = [row | {"warning": warning, "samples_us": []} for row in alone.rows]
        return alone

    def _measure(self, job: PickledJob, impls: Sequence[str]) -> list[Row]:
        self.open(job.backend)
        self._worker.call(copy_gbps, job.backend, 0, timeout=START_LIMIT_S)  # cached for the job
        rows, files = self._worker.call(_run_job, job.task, impls, timeout=job.task.timeout)
        self._files_read |= files
        if any(row["status"] in FAULTS for row in rows):
            self._worker.stop()
        return rows


def identify(backend_name: str) -> tuple[str, str]:
    """In the worker: the device's name, and for a GPU the UUID that `nvidia-smi -L` shows."""
    backend = get_backend(backend_name)
    name = backend.describe()["device"]
    if backend_name != "cuda":
        return name, ""
    from uuid import UUID

    from cuda.bindings import driver

    backend.synchronize()
    _, device = driver.cuDeviceGet(backend.xp.cuda.runtime.getDevice())
    _, uuid = driver.cuDeviceGetUuid(device)
    return name, f"GPU-{UUID(bytes=bytes(uuid.bytes))}"


def _run_job(task: Task, impls: Sequence[str]) -> tuple[list[Row], set[tuple[str, str]]]:
    return task.unpickle().only(impls).run(), reads.files_read


def _call(task: Task) -> Any:
    return task.unpickle()()


@contextmanager
def exclusive(gpu: str) -> Iterator[None]:
    """Take turns on a GPU with this user's other workers, of any run."""
    if not gpu:
        yield
        return
    with Path(tempfile.gettempdir(), f"labkit-{os.getuid()}-{gpu}.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
