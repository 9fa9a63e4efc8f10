"""A run's folder: new, or one to resume, and held by one run at a time."""

import fcntl
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from labkit.runs.folder import REQUEST

RUNS = Path("reports/runs")


@dataclass(frozen=True)
class Request:
    """What was asked for, kept in the folder so that `--resume` need not be told again."""

    notebooks: list[str] = field(default_factory=list)
    parameters: dict[str, Any] = field(default_factory=dict)
    strict: bool = False

    @classmethod
    def read(cls, folder: Path) -> "Request":
        try:
            return cls(**json.loads((folder / REQUEST).read_bytes()))
        except (ValueError, TypeError):
            raise ValueError(
                f"{folder / REQUEST} is damaged. Restore it, or replace its text with {{}}."
            ) from None

    def write(self, folder: Path) -> None:
        draft = folder / f".{REQUEST}"
        draft.write_text(json.dumps(asdict(self), indent=1, default=str) + "\n")
        draft.replace(folder / REQUEST)


def latest_run() -> Path:
    requests = list(RUNS.glob(f"*/{REQUEST}"))
    if not requests:
        raise FileNotFoundError(f"There is no run to resume under {RUNS}. Name its folder with -o.")
    return max(requests, key=lambda path: path.stat().st_mtime_ns).parent


def require_usable(folder: Path, resume: bool) -> None:
    if (folder / REQUEST).exists():
        if not resume:
            raise FileExistsError(f"{folder} holds a run. Add --resume to continue it, or choose another -o.")
    elif folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(
            f"{folder} holds other files, and no run to resume. Choose a new folder with -o."
        )


@contextmanager
def claim(folder: Path | None, resume: bool) -> Iterator[Path]:
    """`folder`, or a new one named for the time, locked against other runs."""
    folder = folder or _new_folder()
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileExistsError(f"Another labkit run is at work in {folder}.") from None
        except OSError:  # NFS cannot lock a folder; the check below still refuses a second new run
            pass
        require_usable(folder, resume)
        yield folder
    finally:
        os.close(descriptor)


def _new_folder() -> Path:
    stamp = time.strftime("%Y-%m-%d-%H%M%S")
    for number in count(1):
        folder = RUNS / (stamp if number == 1 else f"{stamp}-{number}")
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            return folder
    raise AssertionError
