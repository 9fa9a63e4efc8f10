"""The CUDA toolkit's programs."""

import os
import shutil
from pathlib import Path

from labkit.errors import BackendError


def toolkit_program(name: str) -> str:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    if program := shutil.which(name) or shutil.which(name, path=toolkit):
        return program
    raise BackendError(f"{name} is not on PATH or in {toolkit}. It comes with the CUDA toolkit.")
