"""Resume keys: a hash of all that a notebook has read, up to a case. See docs/reference/command-line.md."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from labkit.backends.cache import digest
from labkit.batch.reads import INSTALLED, PACKAGE, file_fingerprint, files_read
from labkit.bench.measure import Job

_DEVICE = ("backend", "device", "driver", "toolchain", "versions")
# A job queue gives each job other GPUs and folders, so those settings are not compared.
_LIBRARY_VARIABLE = re.compile(
    r"(CUDA|CUBLAS|CUDNN|CUPY|NVCC|NVIDIA|(PY)?TORCH|TRITON|JAX|XLA|OMP_|MKL_|OPENBLAS|CXX|LD_)"
    r"(?!.*(VISIBLE_DEVICES|CACHE_PATH|_DIR))"
)
_COMPILED = re.compile(r"\.(cuh?|[ch](c|h|pp|xx|\+\+)?|in[cl]|[it]pp|tcc|ptx|cubin|fatbin)", re.IGNORECASE)


class Keys:
    def __init__(self, notebook: Path) -> None:
        self._folders = {Path.cwd(), notebook.parent}
        self._relative = partial(os.path.relpath, start=Path.cwd())  # so that a project may be moved
        written = re.findall(r"%%writefile .*?([\w./-]+)\\n", notebook.read_text(errors="replace"))
        self._written = set(map(self._relative, written))
        sources = sorted(file for file in PACKAGE.rglob("*.*") if file.suffix not in (".pyc", ".ipynb"))
        variables = sorted(item for item in os.environ.items() if _LIBRARY_VARIABLE.match(item[0]))
        self._so_far = digest(sys.version, variables, [file.read_bytes() for file in sources])

    def add(self, value: object) -> None:
        """Make all later keys depend on it."""
        self._so_far = digest(self._so_far, value)

    def of_jobs(self, jobs: Sequence[Job], provenances: Sequence[Mapping[str, Any]]) -> list[str]:
        """One for each job, when it runs on devices with these provenances."""
        devices = {digest([meta.get(name) for name in _DEVICE]) for meta in provenances}
        builds = sorted(
            each.read_text("RECORD") or str(each.version) for each in distributions(path=INSTALLED)
        )
        beside = self._compiled_sources
        files = sorted((self._relative(path), content) for path, content in files_read.copy())
        context = digest(self._so_far, sorted(devices), builds, beside, files)
        cases = (
            (type(job), job.op.name, _contenders(job), job.case, job.label, job.settings) for job in jobs
        )
        return ["k" + digest(context, case)[:19] for case in cases]  # the k keeps it text in a spreadsheet

    @cached_property
    def _compiled_sources(self) -> list[tuple[str, str]]:
        """A compiler or the driver reads these unseen. Only near ones, as the folder may be a whole disk."""
        near = (file for folder in self._folders for pattern in ("*", "*/*") for file in folder.glob(pattern))
        sources = {self._relative(file): file for file in near if _COMPILED.fullmatch(file.suffix)}
        return sorted((name, file_fingerprint(sources[name])) for name in sources.keys() - self._written)


def _contenders(job: Job) -> list[tuple[str, str]]:
    return [(name, impl.precision.label) for name, impl in job.impls.items()]


def row_key(job_key: str, worker_files: Sequence[tuple[str, str]]) -> str:
    """With the files that only a worker read, which are not known until the job has run."""
    return f"{job_key}-{digest(sorted(worker_files))[:16]}" if worker_files else job_key
