"""The user's own files that this process has read, as Python's audit events report them."""

import hashlib
import os
import re
import sys
from contextlib import suppress
from functools import cache
from importlib.util import source_from_cache
from pathlib import Path
from typing import Any

from labkit.backends.cache import folder as binary_cache

PACKAGE = Path(__file__).parents[1]
INSTALLED = [folder for folder in sys.path if folder.endswith(("site-packages", "dist-packages"))]
LARGE_BYTES = 2**24
# What is read from a cache depends on whether it is warm, which a resumed run must not notice.
_CACHED = re.compile(r"/(\.triton|\.cupy|torchinductor_[^/]*)/|/fontlist-[^/]*$")
_CACHE_VARIABLES = ("TRITON_CACHE_DIR", "CUPY_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
_PATH_ARGUMENT = {"open": 0, "ctypes.dlopen": 0, "import": 1}  # an import gives the path of an extension
_READS_NOTHING = os.O_WRONLY | os.O_TRUNC | os.O_EXCL

files_read: set[tuple[str, str]] = set()  # each path, and its fingerprint when it was read


def fingerprint(text: bytes) -> str:
    """A hash of `text`, and of the environment variables that it names in quotes or after a $."""
    names = os.environb.keys() & re.findall(rb"""["'${]([A-Za-z]\w*)""", text)
    return hashlib.sha256(text + repr([os.environb[name] for name in sorted(names)]).encode()).hexdigest()


def file_fingerprint(path: str | Path) -> str:
    """Empty if there is no such file. A large one is known by its size and date."""
    with suppress(OSError):
        if os.path.isfile(path):
            status = os.stat(path)
            is_large = status.st_size > LARGE_BYTES
            return (
                f"{status.st_size} {status.st_mtime_ns}" if is_large else fingerprint(Path(path).read_bytes())
            )
    return ""


@cache
def watch(*also_skipped: str) -> None:
    """Fill `files_read` from now on, with the paths that start with none of these."""
    skipped = [*_not_the_users(), *also_skipped]
    seen = set()

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("tempfile.mkdtemp", "tempfile.mkstemp"):  # where compilers leave their output
            skipped.append(os.fsdecode(os.path.abspath(arguments[0])))
        elif event in _PATH_ARGUMENT and not (event == "open" and arguments[2] & _READS_NOTHING):
            with suppress(OSError, TypeError, ValueError):  # a descriptor, or no file
                note(os.fsdecode(os.path.abspath(arguments[_PATH_ARGUMENT[event]])))

    def note(path: str) -> None:
        path = source_from_cache(path) if path.endswith(f".{sys.implementation.cache_tag}.pyc") else path
        if path.startswith(tuple(skipped)) or _CACHED.search(path):
            return
        status = os.stat(path)
        if (version := (path, status.st_ctime_ns, status.st_size)) not in seen:
            seen.add(version)  # first, as reading it here is an event too
            if content := file_fingerprint(path):
                files_read.add((path, content))

    sys.addaudithook(on_event)


def _not_the_users() -> list[str]:
    """The folders of the system, of installed libraries and of caches."""
    toolkits = filter(None, ["/usr/local/cuda", os.getenv("CUDA_HOME"), os.getenv("CUDA_PATH")])
    folders = [
        Path(prefix, part)
        for prefix in ("/", "/usr", sys.prefix, sys.base_prefix, *toolkits)
        for part in ("bin", "etc", "include", "lib", "lib64", "share", "targets")
    ]
    others = ["/proc", "/sys", PACKAGE, *INSTALLED, binary_cache(), *map(os.getenv, _CACHE_VARIABLES)]
    folders += map(Path, filter(None, others))
    return [f"{each}/" for folder in folders for each in {folder.absolute(), folder.resolve()}]
