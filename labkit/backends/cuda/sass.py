"""A cubin's machine code, through nvdisasm."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter

from labkit.backends.cuda.toolkit import wheel_folders
from labkit.errors import BackendError

_INSTRUCTION = re.compile(r"\s*/\*[0-9a-f]+\*/\s+(.+?)\s*;")
_LABEL = re.compile(r"\.L_x_\d+")
_ACCESS = re.compile(r"(?:@\S+ )?(LD|ST)([GSL]?)((?:\.\w+)*) ")
_SPACES = {"G": "global", "S": "shared", "L": "local", "": "generic"}


def find_nvdisasm() -> str:
    """The disassembler's path: from its wheel, the environment, PATH or the CUDA toolkit."""
    toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    folders = [*wheel_folders(), f"{sys.prefix}/bin", *os.get_exec_path(), f"{toolkit}/bin"]
    if found := shutil.which("nvdisasm", path=os.pathsep.join(folders)):
        return found
    raise BackendError("SASS needs nvdisasm, which is not installed. Run: pip install nvidia-cuda-nvdisasm.")


def disassemble(image: bytes, symbol: str) -> str:
    """One kernel's instructions and labels, without the addresses that would swamp a diff."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(image)
        file.flush()
        finished = subprocess.run(
            [find_nvdisasm(), "--print-code", file.name], capture_output=True, text=True
        )
    if finished.returncode:
        raise BackendError(f"nvdisasm could not read the cubin; it may be too old. {finished.stderr.strip()}")
    section = finished.stdout.partition(f"\n.text.{symbol}:")[2].partition("\t.section")[0]
    lines = []
    for line in section.splitlines():
        if instruction := _INSTRUCTION.match(line):
            lines.append("    " + " ".join(instruction[1].split()))
        elif _LABEL.match(line):
            lines.append(line.strip())
    while lines and (lines[-1] == "    NOP" or _LABEL.match(lines[-1])):  # padding
        lines.pop()
    # Labels are numbered across the module; count them from this kernel's start instead.
    numbers: dict[str, int] = {}
    return _LABEL.sub(lambda label: f".L{numbers.setdefault(label[0], len(numbers))}", "\n".join(lines))


def instructions(sass: str) -> list[str]:
    return [line.strip() for line in sass.splitlines() if line.startswith(" ")]


def count_accesses(sass: str) -> dict[str, dict[int, int]]:
    """For each kind of access, such as "global load", the number of instructions of each width in bits."""
    counts: dict[str, Counter[int]] = {}
    for access in filter(None, map(_ACCESS.match, instructions(sass))):
        direction, space, modifiers = access.groups()
        width = re.search(r"\.[US]?(8|16|64|128|256)\b", modifiers)
        kind = f"{_SPACES[space]} {'load' if direction == 'LD' else 'store'}"
        counts.setdefault(kind, Counter())[int(width[1]) if width else 32] += 1
    return {kind: dict(sorted(counts[kind].items(), reverse=True)) for kind in sorted(counts)}
