"""Where a batch's cases run: on one device, or on one for each worker of a Dask cluster."""

import atexit
import logging
import os
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import islice
from queue import Empty, SimpleQueue
from types import ModuleType
from typing import Any

from labkit.backends.cuda.devices import gpu_count
from labkit.batch.device_worker import DeviceWorker, JobResult, PickledJob, Task
from labkit.errors import BackendError
from labkit.harness.worker import Fault, Result

CONNECT_LIMIT_S = 30  # also for a lost worker to be replaced
POLL_S = 5  # between looks at whether any worker is left
LOOPBACK = "127.0.0.1"
_worker_in_use = threading.Lock()  # a Dask worker may have several threads


class LocalPool:
    def call(self, backend: str, task: Task) -> Any:
        return _on_device(DeviceWorker.call, backend, task)

    def provenances(self, *request: Any) -> list[dict[str, Any]]:
        return [_on_device(DeviceWorker.provenance, *request)]

    def run(self, jobs: Iterable[tuple[int, PickledJob]]) -> Iterator[tuple[int, JobResult]]:
        return ((index, _on_device(DeviceWorker.run, job)) for index, job in jobs)


class DaskPool:
    """Dask places the cases, and moves those of a lost worker to another."""

    def __init__(self, scheduler: str) -> None:
        self.client = connect(scheduler)

    def call(self, backend: str, task: Task) -> Any:
        with self._connected():
            return self._result(self.client.submit(_on_device, DeviceWorker.call, backend, task, pure=False))

    def provenances(self, *request: Any) -> list[dict[str, Any]]:
        with self._connected():
            ask = partial(self.client.submit, _on_device, DeviceWorker.provenance, *request, pure=False)
            workers = sorted(self.client.nthreads())
            futures = [ask(workers=[name], allow_other_workers=True) for name in workers] or [ask()]
            return [self._result(future) for future in futures]

    def run(self, jobs: Iterable[tuple[int, PickledJob]]) -> Iterator[tuple[int, JobResult]]:
        distributed = _distributed()
        waiting, indices = iter(jobs), {}
        finished: SimpleQueue[Any] = SimpleQueue()

        def submit(count: int) -> None:
            for index, job in islice(waiting, count):
                future = self.client.submit(_run_on_cluster, job, pure=False)
                indices[future] = index, job.impls
                future.add_done_callback(finished.put)

        with self._connected():
            try:
                submit(4 * max(1, len(self.client.nthreads())))  # a window, so that memory stays flat
                while indices:
                    try:
                        future = finished.get(timeout=POLL_S)
                    except Empty:
                        self._require_worker()
                        continue
                    index, impls = indices.pop(future)
                    try:
                        outcome = self._result(future)
                    except distributed.KilledWorker:
                        fault = Fault("crashed", "Every Dask worker that took this case died.")
                        outcome = JobResult(faults=dict.fromkeys(impls, fault))
                    yield index, outcome
                    submit(1)
            finally:
                if self.client.status == "running":
                    self.client.cancel(list(indices))

    def _result(self, future: Any) -> Any:
        """Even a finished result may be lost with its worker, and then waits for another."""
        while True:
            try:
                return future.result(timeout=POLL_S)
            except TimeoutError:
                if future.status == "error":  # the task's own
                    raise
                self._require_worker()

    def _require_worker(self) -> None:
        """Dask itself would wait for one for ever."""
        try:
            self.client.wait_for_workers(1, timeout=CONNECT_LIMIT_S)
        except TimeoutError:
            raise BackendError(
                f"Dask's last worker is gone, and none came within {CONNECT_LIMIT_S:g} s. "
                "Start one, and go on with --resume."
            ) from None

    @contextmanager
    def _connected(self) -> Iterator[None]:
        """Without its scheduler, a client raises errors of several kinds that do not say so."""
        try:
            yield
        except Exception as error:
            if self.client.status == "running":
                raise
            raise BackendError("The Dask scheduler is gone. Start one, and go on with --resume.") from error


def connect(scheduler: str) -> Any:
    """A client of the cluster, once that has a worker."""
    distributed = _distributed()
    try:
        client = distributed.Client(scheduler, timeout=CONNECT_LIMIT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise BackendError(f"Cannot reach a Dask scheduler at {scheduler}: {error}") from None
    try:
        client.wait_for_workers(1, timeout=CONNECT_LIMIT_S)
    except TimeoutError:
        client.close()
        raise BackendError(f"The scheduler has no workers. Start one: dask worker {scheduler}") from None
    return client


@contextmanager
def local_cluster(workers: int) -> Iterator[str]:
    """The address of a new cluster on loopback, with one worker for each GPU, or host workers without."""
    distributed = _distributed()
    common: dict[str, Any] = {
        "host": LOOPBACK,
        "dashboard": False,
        "dashboard_address": f"{LOOPBACK}:0",  # Dask serves its health routes even with no dashboard
    }
    nanny = common | {"nthreads": 1, "memory_limit": 0, "silence_logs": logging.CRITICAL}
    # Ctrl-C reaches the whole process group, and is for this process to act on.
    nanny["preload"] = ["import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)"]
    specs = {
        index: {"cls": distributed.Nanny, "options": nanny | {"env": environment}}
        for index, environment in enumerate(worker_environments(workers, gpu_count()))
    }
    scheduler = {"cls": distributed.Scheduler, "options": common | {"port": 0}}
    with distributed.SpecCluster(specs, scheduler, silence_logs=logging.ERROR) as cluster:
        yield cluster.scheduler_address


def worker_environments(workers: int, gpus: int) -> list[dict[str, str]]:
    if not gpus:
        return [{} for _ in range(workers)]
    if workers > gpus:
        raise ValueError(f"--workers {workers} would make timings share a GPU: this machine shows {gpus}.")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(gpus)))
    return [{"CUDA_VISIBLE_DEVICES": gpu.strip()} for gpu in visible.split(",")[:workers]]


def _distributed() -> ModuleType:
    try:
        import distributed
    except ImportError:
        raise BackendError("--workers and --scheduler need Dask: pip install distributed") from None
    return distributed


@cache
def _device_worker() -> DeviceWorker:
    worker = DeviceWorker()
    atexit.register(worker.close)
    return worker


def _on_device(method: Callable[..., Result], *arguments: Any) -> Result:
    """Call a method of this process's DeviceWorker."""
    with _worker_in_use:
        return method(_device_worker(), *arguments)


def _run_on_cluster(job: PickledJob) -> JobResult:
    outcome = _on_device(DeviceWorker.run, job)
    name = f"{socket.gethostname()}/{_distributed().get_worker().name}"
    outcome.worker = f"{name} {outcome.worker}".strip()
    return outcome
