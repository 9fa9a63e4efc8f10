"""CUDA source to cubin, through nvcc, in two steps. No GPU is needed.

The preprocessor's output holds every header, so it is both a snapshot of the source and the key of its build.
"""

import codecs
import json
import os
import re
import subprocess
import tempfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from labkit.backends.cache import digest, fetch
from labkit.backends.cuda import installation
from labkit.backends.cuda.nvrtc import Cubin, require_effect
from labkit.backends.cuda.toolkit import toolkit_program
from labkit.errors import BackendError, CompileError

# These would change the code unseen, as with --use_fast_math.
_FLAG_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "PTXAS_FLAGS", "CUDAFE_FLAGS")
_HOST_COMPILER = re.compile(r"(?:-ccbin|--compiler-bindir)[= ]\S+")
_LINE_MARKER = re.compile(rb'^# \d+ "(.*)"([ \d]*)$', re.MULTILINE)
_ENTRY_POINTER = re.compile(r"^.*\blabkit_entry = ([\w$]+);$", re.MULTILINE)
_PTXAS_LINE = re.compile(r"^ptxas .*\n?", re.MULTILINE)
_PTXAS_REPORT = re.compile(r"^(?:ptxas info| +\d+ bytes stack frame).*\n?", re.MULTILINE)


@dataclass(frozen=True)
class Preprocessed:
    """A source with all its headers, for one architecture."""

    compressed: bytes  # it has some megabytes, and goes to a worker with each job
    arch: str
    options: tuple[str, ...]
    log: str

    @property
    def text(self) -> bytes:
        return zlib.decompress(self.compressed)

    def own_code(self) -> Iterator[tuple[str, str]]:
        """Each stretch that comes from neither the system's headers nor the toolkit's, after its file."""
        parts = _LINE_MARKER.split(self.text)
        toolkit = None
        including = [(b"", True)]  # each open file, and whether it is the user's
        for name, flags, code in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
            if b"1" in flags:
                if toolkit is None and name.endswith(b"/cuda_runtime.h"):  # nvcc includes it first
                    toolkit = name.removesuffix(b"cuda_runtime.h")
                is_foreign = b"3" in flags or (toolkit is not None and name.startswith(toolkit))
                including.append((name, not is_foreign))
            elif b"2" in flags:
                including.pop()
            file, is_own = including[-1]
            if is_own:
                yield os.fsdecode(codecs.escape_decode(file)[0]), code.decode(errors="replace")


def program() -> str:
    try:
        return toolkit_program("nvcc")
    except BackendError as error:
        raise BackendError(f"{error} Run: {install_command()}.") from None


def install_command() -> str:
    major, minor = installation.ask_driver().release
    if major == 12:  # its wheel has ptxas, but no nvcc
        return f"conda install -c conda-forge cuda-nvcc=12.{minor}"
    return f"pip install 'cuda-toolkit[nvcc,nvvm,crt,cudart,cccl]=={major}.{minor}.*'"


def version() -> str:
    """Such as "13.0.88"."""
    printed = subprocess.run([program(), "--version"], capture_output=True, text=True)
    if not (found := re.search(r"\bV(\d+(?:\.\d+)+)", printed.stdout)):
        raise BackendError(f"{program()} did not tell its version: {printed.stdout}{printed.stderr}".strip())
    return found[1]


def preprocess(text: str, arch: str, options: tuple[str, ...], folder: Path) -> Preprocessed:
    """`folder` is where the relative paths among the options start."""
    require_effect(arch, options)
    with tempfile.TemporaryDirectory(prefix="labkit-") as scratch:
        # As deep as the folder, so that #include "../x.h" finds nothing beside the scratch folder.
        source, output = (
            Path(scratch, "_/" * len(folder.parts), "labkit_source.cu"),
            Path(scratch, "kernel.cup"),
        )
        source.parent.mkdir(parents=True)
        source.write_text(text, encoding="utf-8", errors="surrogateescape")
        log = _run(["-E", _virtual(arch), *options, source, "-o", output], folder)
        expanded = output.read_bytes().replace(os.fsencode(source), b"kernel.cu")
    return Preprocessed(zlib.compress(expanded, 1), arch, options, log)


def compile_cubin(source: Preprocessed, text: bytes, pointer: str = "") -> Cubin:
    """Compile `text`, which is the source's own or made from it. `pointer` is C++ for the entry."""
    if pointer:  # this instantiates it, and has the PTX tell its mangled name
        text += f"__attribute__((device)) auto labkit_entry = {pointer};\n".encode()
    key = digest(text, source.arch, source.options, version())
    stored = fetch(f"{key}.cubin", lambda: _compile(text, source.arch, source.options))
    description, _, image = stored.partition(b"\n")
    log, ptx, symbol = json.loads(description)
    return Cubin(image, source.log + log, ptx, symbol, source.arch)


def warnings(cubin: Cubin) -> str:
    return _PTXAS_REPORT.sub("", cubin.log).strip()


def _compile(text: bytes, arch: str, options: tuple[str, ...]) -> bytes:
    """A line of JSON with the log, the PTX and the symbol, and then the image."""
    with tempfile.TemporaryDirectory(prefix="labkit-") as scratch:
        folder = Path(scratch)
        (folder / "kernel.cup").write_bytes(text)
        log = _run(["-ptx", _virtual(arch), *options, "kernel.cup"], folder)
        log = _PTXAS_LINE.sub("", log)  # of a trial run, which makes no machine code
        ptx = (folder / "kernel.ptx").read_text(errors="replace")
        symbol = "".join(_ENTRY_POINTER.findall(ptx))
        ptx = _ENTRY_POINTER.sub("", ptx)  # so that the cubin takes no kernel's address
        (folder / "kernel.ptx").write_text(ptx)
        target = ["-Xptxas=-v", f"-arch={arch.replace('compute_', 'sm_')}"]
        log += _run(["-cubin", *target, *options, "kernel.ptx"], folder)
        return (
            json.dumps([log.strip(), ptx, symbol]).encode() + b"\n" + (folder / "kernel.cubin").read_bytes()
        )


def _virtual(arch: str) -> str:
    return f"-arch={arch.replace('sm_', 'compute_')}"


def _run(arguments: list[str | Path], folder: Path) -> str:
    """Gives what nvcc printed."""
    environment = {name: value for name, value in os.environ.items() if name not in _FLAG_VARIABLES}
    flags = " ".join(os.environ.get(name, "") for name in _FLAG_VARIABLES)
    environment["NVCC_PREPEND_FLAGS"] = " ".join(_HOST_COMPILER.findall(flags))  # conda names its own there
    finished = subprocess.run(
        [program(), *arguments],
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if finished.returncode:
        raise CompileError(f"nvcc {version()} could not compile the kernel:\n{finished.stdout.strip()}")
    return finished.stdout
