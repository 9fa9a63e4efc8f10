"""One execution of a notebook through papermill, and what it turned out to hold."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import nbformat
import papermill
from nbclient.exceptions import DeadKernelError
from papermill.iorw import papermill_io
from papermill.translators import PythonTranslator, papermill_translators

from labkit.batch.kernel import managed_kernel
from labkit.batch.notebooks import Notebook
from labkit.batch.recorder import Settings
from labkit.runs.redaction import redacted, without_secrets
from labkit.runs.rows import Row, grouped
from labkit.runs.staging import replace_files

INTERRUPTED = "Interrupted."
OUTPUT_LIMIT_S = 3600  # for a finished cell's outputs to be read. papermill allows 4 s, then raises


class _TupleTranslator(PythonTranslator):
    """papermill's own would hand a tuple to the notebook as a string."""

    @classmethod
    def translate(cls, val: Any) -> str:
        if isinstance(val, tuple):
            return f"({', '.join(map(cls.translate, val))}{',' * (len(val) == 1)})"
        return super().translate(val)


class _RedactingWriter:
    """Saves an executed notebook for papermill, so that no state of it on the disk holds a secret."""

    scheme = "labkit:"

    def write(self, text: str, path: str) -> None:
        target = Path(path.removeprefix(self.scheme))
        notebook = nbformat.from_dict(redacted(nbformat.v4.reads(text)))
        replace_files(target.parent, {target.name: nbformat.v4.writes(notebook)})

    def pretty_path(self, path: str) -> str:
        return path


papermill_io.register(_RedactingWriter.scheme, _RedactingWriter())


@dataclass
class Execution:
    error: str = ""
    keys: dict[int, list[str | None]] = field(
        default_factory=dict
    )  # of each sweep's cases, if they have rows
    metas: list[dict[str, Any]] = field(default_factory=list)
    verdicts: list[dict[str, Any]] = field(default_factory=list)

    def current(self, saved: Sequence[Row]) -> list[Row]:
        """Those of the notebook's saved rows that are not stale, in its order."""
        by_key = grouped(saved, lambda row: (row["sweep"], not row.get("unverified") and row.get("key")))
        rows = [
            row
            for sweep, keys in self.keys.items()
            for key in keys
            if key
            for row in by_key.get((sweep, key), ())
        ]
        # Sweeps that a failed notebook never reached keep theirs.
        return rows + [row for row in saved if self.error and row["sweep"] not in self.keys]

    def is_finished(self, rows: Sequence[Row]) -> bool:
        """A notebook may catch what stopped a sweep, and run on to its end."""
        asked = {(sweep, key) for sweep, keys in self.keys.items() for key in keys}
        return self.error != INTERRUPTED and asked <= {(row["sweep"], row.get("key", "")) for row in rows}


def execute(notebook: Notebook, parameters: dict[str, Any], settings: Settings) -> Execution:
    manifest = Path(settings.manifest)
    manifest.touch()
    try:
        execution = Execution(_papermill(notebook, parameters, settings))
    except KeyboardInterrupt:
        execution = Execution(INTERRUPTED)
    for line in manifest.read_text().splitlines():
        with suppress(json.JSONDecodeError):  # torn by a kill
            entry = json.loads(line)
            if "verdict" in entry:
                execution.verdicts.append(entry["verdict"])
            elif "key" in entry:
                execution.keys[entry["sweep"]][entry["position"]] = entry["key"]
            else:
                execution.keys[entry["sweep"]] = entry["keys"]
                execution.metas.append(entry["meta"])
    return execution


def _papermill(notebook: Notebook, parameters: dict[str, Any], settings: Settings) -> str:
    """Why the notebook failed, or "" if it ran to its end."""
    papermill_translators.register("python3", _TupleTranslator)
    try:
        with managed_kernel(settings, notebook.path) as manager:
            executed = papermill.execute_notebook(
                _literal(notebook.path),
                _RedactingWriter.scheme + _literal(Path(settings.folder, f"{notebook.name}.ipynb")),
                parameters,
                kernel_name="python3",
                language="python",
                progress_bar=False,
                kernel_manager_class=manager,
                shutdown_kernel="immediate",
                iopub_timeout=OUTPUT_LIMIT_S,
                raise_on_iopub_timeout=False,
            )
    except papermill.PapermillExecutionError as error:
        if error.ename == "KeyboardInterrupt":  # the signal went to the notebook's own process
            return INTERRUPTED
        return without_secrets(f"Cell {error.exec_count} raised {error.ename}: {error.evalue}")
    except DeadKernelError:
        return "Its Jupyter kernel died: a crash outside a sweep, or no memory left."
    except RuntimeError as error:
        return f"Its Jupyter kernel did not start: {error}"
    # papermill takes sys.exit(0) for success, though no later cell has run.
    stopped = [cell for cell in executed.cells if cell.metadata.papermill.get("exception")]
    return f"Cell {stopped[0].execution_count} called sys.exit, so the rest never ran." if stopped else ""


def _literal(path: Path) -> str:
    """papermill treats a path as a format string."""
    return str(path).replace("{", "{{").replace("}", "}}")
