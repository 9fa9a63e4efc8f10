"""The CUDA toolkit's programs."""

import importlib.util
import os
import shutil
from pathlib import Path

from labkit.errors import BackendError


def wheel_folders() -> list[str]:
    """Where NVIDIA's wheels put their programs."""
    wheels = importlib.util.find_spec("nvidia")
    roots = wheels.submodule_search_locations or () if wheels else ()
    return [str(folder) for root in roots for folder in sorted(Path(root).glob("*/bin"), reverse=True)]


def toolkit_program(name: str) -> str:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    folders = [*os.get_exec_path(), str(toolkit), *wheel_folders()]
    if program := shutil.which(name, path=os.pathsep.join(folders)):
        return os.path.abspath(program)
    raise BackendError(f"{name} is not on PATH or in {toolkit}. It comes with the CUDA toolkit.")
