"""A batch run from start to end: refuse what is wrong, execute the notebooks, write the report."""

import logging
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from labkit.backends import get_backend
from labkit.backends.cuda.devices import gpu_count
from labkit.batch import folders, pools
from labkit.batch.device_worker import DeviceWorker
from labkit.batch.execution import INTERRUPTED, Execution, execute
from labkit.batch.kernel import scratch_folder
from labkit.batch.notebooks import Notebook, assign_parameters, builtin_notebooks, find_notebooks
from labkit.batch.recorder import Settings
from labkit.batch.request import Request
from labkit.report.page import write_report
from labkit.runs.folder import REQUEST, Contents, Journal
from labkit.runs.pages import remove_report
from labkit.runs.redaction import is_redacted, redacted, withheld, withholding
from labkit.runs.results import Run, load, standing
from labkit.runs.secrets import secrets_among
from labkit.runs.standing import Record, subject, with_marks
from labkit.text.markdown import count

FAILURES_SHOWN = 10


def run_batch(
    request: Request,
    folder: Path | None,
    *,
    resume: bool,
    timeout: float,
    workers: int | None,
    scheduler: str | None,
    command: str,
) -> bool:
    """Whether the run passed. Nothing is written until the request has been found sound."""
    earlier = Request()
    if resume:
        folder = folder or folders.latest_run()
        earlier = _earlier_request(folder, request)
    notebooks = find_notebooks(request.notebooks or earlier.notebooks)
    _require_parameters(notebooks, request, earlier)
    parameters = assign_parameters(notebooks, request.parameters, inherited=earlier.parameters)
    names = {_stem(name): name for name in [*earlier.notebooks, *map(_recorded_name, notebooks)]}
    request = Request(
        [*names.values()], earlier.parameters | request.parameters, earlier.strict or request.strict
    )
    values_known = [earlier.parameters, request.parameters, parameters, [each.defaults for each in notebooks]]
    if not scheduler:
        _require_backend(request.parameters.get("backend"))
    if folder:
        folders.require_usable(folder, resume)
    logging.getLogger("papermill").setLevel(logging.CRITICAL)  # what it would warn of is checked here

    with (
        withholding(secrets_among(values_known)),
        _cluster(workers, scheduler) as scheduler,
        folders.claim(folder, resume) as folder,
    ):
        command = shlex.join(redacted(shlex.split(command)))  # word by word, as quoting may split a secret
        request.write(folder)
        with _resumable(folder):
            _begin(folder, request, notebooks, command)
            executions: dict[str, Execution] = {}
            for notebook, values in zip(notebooks, parameters, strict=True):
                _say(f"Running {notebook.name} into {folder}")
                with scratch_folder() as scratch:
                    settings = Settings(
                        notebook.name,
                        str(folder.resolve()),
                        str(Path(scratch, "manifest.jsonl")),
                        command,
                        timeout,
                        scheduler,
                        withheld(),
                    )
                    executions[notebook.name] = execution = execute(notebook, values, settings)
                if execution.error == INTERRUPTED:
                    break
                if execution.error:
                    _say(f"{notebook.name} stopped. {execution.error}")
            return _finish(folder, executions)


def _finish(folder: Path, executions: Mapping[str, Execution]) -> bool:
    run = _current(load(folder), executions)
    Journal(folder).finish(Contents(run.rows, run.meta, run.verdicts))
    write_report(run, folder, sorted(folder.glob("*.ipynb")))  # an earlier command's too, like its rows
    _summarise(run, folder)
    if run.meta.get("interrupted"):
        raise KeyboardInterrupt
    return run.ok


def _earlier_request(folder: Path, request: Request) -> Request:
    if not (folder / REQUEST).exists():
        if not request.notebooks:
            raise FileNotFoundError(f"{folder} holds no run to resume. Name the notebooks to start one.")
        return Request()  # so that a job queue can start and restart with one command
    earlier = Request.read(folder)
    if not request.notebooks and (lost := list(filter(is_redacted, earlier.notebooks))):
        raise ValueError(
            f"The run's folder does not record where {', '.join(lost)} is. Name its notebooks again."
        )
    return earlier


def _require_parameters(notebooks: Sequence[Notebook], request: Request, earlier: Request) -> None:
    for name, value in earlier.parameters.items():
        is_needed = name not in request.parameters and any(name in each.defaults for each in notebooks)
        if is_needed and is_redacted(value):
            raise ValueError(
                f"The run's folder does not record {name}, which holds a secret or an absolute path. "
                "Give it again, with -p or -f."
            )


def _require_backend(name: object) -> None:
    """Raises if there is no driver or no compiler for it."""
    if name == "host" or not gpu_count():  # counting opens no GPU
        get_backend("cuda" if name == "cuda" else "host").describe()
        return
    # A CUDA context in this process would shut the workers out of a GPU in exclusive mode.
    with closing(DeviceWorker()) as worker:
        worker.open("cuda")


def _begin(folder: Path, request: Request, notebooks: Sequence[Notebook], command: str) -> None:
    """From here on, whatever ends this process, nothing in the folder claims that the notebooks ran."""
    journal = Journal(folder)
    journal.append_meta({"command": command, "strict": request.strict, "interrupted": False})
    earlier = load(folder).meta
    pending = {*earlier.get("pending_notebooks", ()), *(each.name for each in notebooks)}
    # Any notebook's failure may be among what is lost, of the rows or with run.json.
    if earlier.get("missing_rows") or "pending_notebooks" not in earlier:
        pending |= set(map(_stem, request.notebooks))
    journal.append_meta({"pending_notebooks": sorted(pending)})
    remove_report(folder)


def _stem(recorded_name: str) -> str:
    return Path(recorded_name).stem


def _recorded_name(notebook: Notebook) -> str:
    return notebook.name if builtin_notebooks().get(notebook.name) == notebook.path else str(notebook.path)


@contextmanager
def _cluster(workers: int | None, scheduler: str | None) -> Iterator[str | None]:
    if workers:
        with pools.local_cluster(workers) as address:
            yield address
    else:
        if scheduler:
            pools.connect(scheduler).close()
        yield scheduler


@contextmanager
def _resumable(folder: Path) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, OSError) as error:
        journal = Journal(folder)
        if isinstance(error, KeyboardInterrupt) and journal.path.exists():  # it came between two notebooks
            with suppress(OSError):
                journal.append_meta({"interrupted": True})
        _say(f"Finished rows are saved. To go on: labkit run --resume -o {shlex.quote(str(folder))}")
        raise


def _current(saved: Run, executions: Mapping[str, Execution]) -> Run:
    """`saved` without what the executions have made stale, and in their order."""
    rows = [row for row in saved.rows if row.get("notebook") not in executions]
    verdicts = [verdict for verdict in saved.verdicts if verdict.get("notebook") not in executions]
    errors = {
        name: error
        for name, error in saved.meta.get("failed_notebooks", {}).items()
        if name not in executions
    }
    pending = set(saved.meta["pending_notebooks"])
    for name, execution in executions.items():
        current = execution.current([row for row in saved.rows if row.get("notebook") == name])
        rows += current
        verdicts += map(dict, with_marks(execution.verdicts))
        if execution.is_finished(current):
            pending.discard(name)
        if execution.error not in ("", INTERRUPTED):
            errors[name] = execution.error
    # A run on a GPU may also hold a sweep on the host. It is described by the GPU's.
    metas = [meta for execution in executions.values() for meta in execution.metas]
    meta = saved.meta | max(reversed(metas), key=lambda meta: meta["backend"] == "cuda", default={})
    meta.pop("unfinished", None)  # which the journal says of itself
    meta.pop("missing_rows", None)  # they were measured again, or their notebook is pending
    meta.pop("interrupted", None)
    if any(execution.error == INTERRUPTED for execution in executions.values()):
        meta["interrupted"] = True
    return Run(rows, meta | {"failed_notebooks": errors, "pending_notebooks": sorted(pending)}, verdicts)


def _summarise(run: Run, folder: Path) -> None:
    found = standing(run)
    failures = [
        *(f"notebook {name}: {error}" for name, error in found.failed_notebooks.items()),
        *(f"check of {subject(verdict)}: {_extent(verdict)}" for verdict in found.failed_checks),
        *(f"{row['impl']} on {row['case']}: {row['status']}. {row['detail']}" for row in found.failed_rows),
        *found.idle,
    ]
    for failure in failures[:FAILURES_SHOWN]:
        print(f"FAILED {failure.splitlines()[0]}")
    if found.pending_notebooks:
        print(f"UNFINISHED {', '.join(found.pending_notebooks)}")
    headline = f"Failures: {len(failures)}" if failures else found.headline
    if failures and found.interrupted:
        headline = f"Interrupted. {headline}"
    print(f"{headline}. Rows: {len(run.rows)}. Checks: {len(run.verdicts)}. Report: {folder / 'index.html'}")


def _extent(verdict: Record) -> str:
    undecided = "inconclusive" if verdict["passed"] else "nothing was checked"
    return count(verdict["failed"], "case") if verdict["failed"] else undecided


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
