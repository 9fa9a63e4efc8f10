"""Child processes that import what this one does, and that do not outlive it."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path


def python_command(entry: Callable[..., None], *arguments: str) -> list[str]:
    """The command that calls `entry(*arguments)` in this interpreter, with this import path."""
    code = (
        "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
        f"from {entry.__module__} import {entry.__name__} as entry; entry(*sys.argv[2:])"
    )
    return [sys.executable, "-P", "-c", code, json.dumps(import_path()), *arguments]


def import_path() -> list[str]:
    """With labkit's own folder, which a relative entry loses when the directory changes."""
    return [*map(os.path.abspath, sys.path), str(Path(__file__).parents[2])]


def die_with_parent() -> None:
    """Have this process group killed once standard input, a pipe from the parent, is closed.

    The watcher is a process, since a thread would never run while a hung kernel holds the GIL.
    """
    if os.getpgid(0) != os.getpid():
        raise RuntimeError("Only the leader of a process group may have it killed.")
    subprocess.Popen(["/bin/sh", "-c", "read -r line; kill -s KILL 0"])
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
