"""A run's folder: new, or one to resume, and held by one run at a time."""

import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from labkit.runs.folder import REQUEST
from labkit.runs.staging import STAGING_PREFIX

RUNS = Path("reports/runs")


def latest_run() -> Path:
    requests = list(RUNS.glob(f"*/{REQUEST}"))
    if not requests:
        raise FileNotFoundError(f"There is no run to resume under {RUNS}. Name its folder with -o.")
    return max(requests, key=lambda path: path.stat().st_mtime_ns).parent


def require_usable(folder: Path, resume: bool) -> None:
    if (folder / REQUEST).exists():
        if not resume:
            raise FileExistsError(f"{folder} holds a run. Add --resume to continue it, or choose another -o.")
    elif folder.exists() and (not folder.is_dir() or set(folder.iterdir()) - _leftovers(folder)):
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
        for draft in _leftovers(folder):
            shutil.rmtree(draft)
        yield folder
    finally:
        os.close(descriptor)


def _leftovers(folder: Path) -> set[Path]:
    """Drafts of files, from a run that was killed or that filled the disk."""
    return set(folder.glob(f"{STAGING_PREFIX}*"))


def _new_folder() -> Path:
    stamp = time.strftime("%Y-%m-%d-%H%M%S")
    for number in count(1):
        folder = RUNS / (stamp if number == 1 else f"{stamp}-{number}")
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            return folder
    raise AssertionError
