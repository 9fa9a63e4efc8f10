"""Writing files so that a kill or a full disk leaves none of them half-written."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

STAGING_PREFIX = ".saving-"  # of a folder, which only a kill leaves behind


def replace_files(folder: Path, files: Mapping[str, str | bytes]) -> None:
    with staged(folder, files):
        pass


@contextmanager
def staged(folder: Path, files: Mapping[str, str | bytes]) -> Iterator[None]:
    """All are on the disk before the block. After it they take their places in `folder`, in order."""
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=STAGING_PREFIX, dir=folder) as staging:
        for number, content in enumerate(files.values()):
            write_synced(Path(staging, str(number)), content, "wb")
        yield
        for number, name in enumerate(files):
            (folder / name).parent.mkdir(exist_ok=True)
            os.replace(Path(staging, str(number)), folder / name)


def write_synced(path: Path, content: str | bytes, mode: str) -> None:
    with path.open(mode) as file:
        file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
        file.flush()
        os.fsync(file.fileno())
