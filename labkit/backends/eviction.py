"""Keeps the binary cache within its size, by removing the files that were used longest ago.

It takes no lock, so a process that is stopped or killed holds up no other. Rival trims pick the same files.
"""

import os
from contextlib import suppress
from pathlib import Path

from labkit import limits
from labkit.layout import ceil_div

_BLOCK_BYTES = 4096  # a file takes whole blocks of the disk
_TALLY = "tally"  # has a byte for each block that was written since the last trim, by any process


def mark_used(path: Path) -> None:
    with suppress(OSError):  # a read-only cache still serves
        os.utime(path)


def make_room(added: Path, size: int) -> None:
    """After a write. Listing a full cache takes longer than a compile, so a trim frees room for many."""
    limit = limits.CACHE_BYTES // _BLOCK_BYTES
    room = limit // 16
    tally = added.with_name(_TALLY)
    with suppress(OSError):
        is_counted = tally.exists()
        with tally.open("ab", buffering=0) as file:
            file.write(bytes(_blocks(size)))
            if is_counted and file.tell() <= room:
                return
            file.truncate(0)  # first, so that what others write during the trim is counted
        _trim(added, limit - room)


def _trim(added: Path, most_blocks: int) -> None:
    files = []
    with os.scandir(added.parent) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):
                status = entry.stat(follow_symlinks=False)
                files.append((status.st_mtime_ns, entry.name, _blocks(status.st_size)))
    total = sum(blocks for _, _, blocks in files)
    for _, name, blocks in sorted(files):
        if total <= most_blocks:
            break
        if name not in (added.name, _TALLY):
            total -= blocks
            with suppress(OSError):
                added.with_name(name).unlink()


def _blocks(size: int) -> int:
    return ceil_div(size, _BLOCK_BYTES)
