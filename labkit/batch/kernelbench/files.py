"""Runs a problem's or a solution's file, whose extensions are built in a folder of its own."""

import fcntl
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch

from labkit.backends.cache import digest, some_folder
from labkit.impls.isolation import Isolation

_EXTENSIONS = "TORCH_EXTENSIONS_DIR"


class File(NamedTuple):
    path: Path
    digest: str  # of what it held

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> "File":
        path = Path(path).expanduser().absolute()
        return cls(path, digest(str(path), path.read_bytes(), sys.version, torch.__version__)[:24])

    def defined(self, name: str) -> Any:
        found = vars(module_of(self))
        if not callable(found.get(name)):
            is_swapped = name == "ModelNew" and "Model" in found
            hint = " It defines Model: rename that, or pass the problem first." * is_swapped
            raise ValueError(f"{self.path.name} defines no {name}.{hint}")
        return found[name]

    @contextmanager
    def building(self) -> Iterator[None]:
        """For code that may call `load_inline`, which knows a build only by the extension's name."""
        folder = some_folder() / "extensions" / self.digest
        folder.mkdir(parents=True, exist_ok=True)
        before = os.environ.get(_EXTENSIONS)
        with (folder / "turn").open("a") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)
            for lock in folder.glob("*/lock"):  # of a build that was killed. PyTorch would wait for ever
                lock.unlink()
            os.environ[_EXTENSIONS] = str(folder)
            try:
                yield
            finally:
                os.environ.pop(_EXTENSIONS, None)
                os.environ.update({} if before is None else {_EXTENSIONS: before})

    @contextmanager
    def setting_up(self) -> Iterator[None]:
        """The flags that it sets would change the baseline too, so they are put back."""
        with self.building(), Isolation().turn(on_gpu=False):
            yield


@cache
def module_of(file: File) -> ModuleType:
    """Not imported, since cached bytecode may hide an edit. Triton finds the source by the code's file name."""
    if File.at(file.path) != file:
        raise ValueError(f"{file.path.name} has changed since lk.kernelbench read it. Call that again.")
    module = ModuleType(f"kernelbench_{file.digest}")
    module.__file__ = str(file.path)
    sys.modules[module.__name__] = module
    with file.setting_up():
        exec(compile(file.path.read_bytes(), file.path, "exec", dont_inherit=True), vars(module))
    return module
