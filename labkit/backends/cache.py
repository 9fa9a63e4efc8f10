"""The disk cache of compiled binaries, addressed by everything that went into them."""

import atexit
import hashlib
import os
import shutil
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

from labkit.backends import eviction

Result = TypeVar("Result")

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_REFETCHES = 8


def digest(*ingredients: object) -> str:
    """A key for text, numbers and tuples of them."""
    return hashlib.sha256(repr(ingredients).encode()).hexdigest()


def folder() -> Path | None:
    """This user's cache folder, or None if there can be no private one."""
    try:
        path = _root().expanduser().absolute() / f"binaries-{os.getuid()}"
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = path.lstat()
    except (OSError, RuntimeError):  # RuntimeError: no home folder
        return None
    # These files are executed, so a folder that others could have written to is of no use.
    private = stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o022
    return path if private else None


def some_folder() -> Path:
    """That, or else one that lasts as long as this process."""
    return folder() or _temporary_folder()


def fetch(name: str, build: Callable[[], bytes]) -> bytes:
    """The bytes stored under `name`, built first if they are missing or damaged."""
    place = folder()
    if place is None:
        return build()
    content = _read(place / name)
    if content is None:
        content = build()
        with suppress(OSError):
            _write(place / name, content)
    return content


def fetch_file(name: str, build: Callable[[], bytes]) -> Path:
    """As `fetch`, for a library that must be a file. The loader ignores the checksum at its end.

    Another process may evict the file at any time: see `retry_if_evicted`.
    """
    place = some_folder()
    if _read(place / name) is None:
        content = build()
        try:
            _write(place / name, content)
        except OSError:
            place = _temporary_folder()
            _write(place / name, content)
    return place / name


def retry_if_evicted(fetch_and_use: Callable[[], Result]) -> Result:
    """Call it again if a file that it fetched was gone when it came to open it."""
    for _ in range(_REFETCHES):
        with suppress(FileNotFoundError):
            return fetch_and_use()
    return fetch_and_use()


def _root() -> Path:
    if chosen := os.environ.get("LABKIT_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "labkit"


@cache
def _temporary_folder() -> Path:
    path, owner = tempfile.mkdtemp(prefix="labkit-"), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # not a forked child
            shutil.rmtree(path, ignore_errors=True)

    return Path(path)


def _checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


def _read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    eviction.mark_used(path)
    content = stored[:-_CHECKSUM_BYTES]
    return content if stored[-_CHECKSUM_BYTES:] == _checksum(path, content) else None


def _write(path: Path, content: bytes) -> None:
    """Write aside, then rename: readers and rival writers only ever see a whole file."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent, suffix=".draft")
    try:
        with open(descriptor, "wb") as file:
            file.write(content + _checksum(path, content))
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
    eviction.make_room(path, len(content) + _CHECKSUM_BYTES)
