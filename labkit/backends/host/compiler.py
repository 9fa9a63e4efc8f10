"""CUDA source to a library for the CPU, through the C++ compiler and the shim."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from labkit.backends.cache import digest, fetch_file
from labkit.backends.includes import Unit
from labkit.errors import BackendError, CompileError

SHIM = Path(__file__).parent / "shim"

_LIBRARY_FLAGS = ("-std=c++17", "-shared", "-fPIC", "-pipe", "-fvisibility=hidden", "-fno-exceptions")
_KERNEL_FLAGS = (
    *("-O1", "-w", "-nostdinc", "-fno-stack-protector", "-fno-threadsafe-statics", "-fno-math-errno"),
    *("-ffp-contract=off", "-fwrapv", "-fno-strict-aliasing", "-fsigned-char"),
    "-fno-asynchronous-unwind-tables",
)
# These passes of -O1 take a fifth of a build, and make a kernel hardly any quicker. -Og halves its speed.
_IDLE_PASSES = (
    "tree-pta tree-dominator-opts tree-loop-optimize tree-dse tree-reassoc tree-sink tree-slsr tree-bit-ccp "
    "move-loop-invariants dse if-conversion if-conversion2 cprop-registers forward-propagate"
)
# Without -fwhole-program, each kernel of a source would pay for compiling all the others.
_GCC_FLAGS = ("-fwhole-program", "-fno-use-linker-plugin", *(f"-fno-{name}" for name in _IDLE_PASSES.split()))
# Searching the C++ library is a third of a small kernel's build, and no kernel needs it.
_KERNEL_LIBRARIES = ("-nostdlib", "-lm", "-lgcc") if sys.platform == "linux" else ()
# shim/race_hooks.h takes the place of the sanitiser's runtime.
_WATCH_FLAGS = ("-fsanitize=thread", "-DLABKIT_WATCH_RACES", "-fno-builtin-memcpy", "-fno-builtin-memset")
_INSTALL = "Install g++ or clang++ (apt install g++, or conda install cxx-compiler), or set CXX to one."

# The three spellings of shared memory that the shim's `#define __shared__` cannot serve.
_ALIGNMENT = r"(?:__align__|alignas)\s*\((?:[^()]|\([^()]*\))*\)"
_DYNAMIC_SHARED = re.compile(
    rf"(?:{_ALIGNMENT}[ \t]*)?(?:extern(?P<before>[^;{{}}\n]*?)\b__shared__|__shared__[ \t]+extern)\b"
    r"(?P<type>[^;\[\]]+?)(?P<name>\w+)\s*\[\s*\](?P<rows>(?:\s*\[[^\]]+\])*)"
)
_STATIC_SHARED = re.compile(r"\bstatic\s+(?=(?:volatile\s+)?__shared__)|(?<=__shared__)[ \t]+static\b")
_ALIGNED_SHARED = re.compile(rf"(__shared__)(\s+)({_ALIGNMENT})")


def build_kernel(unit: Unit, entry: str, watch_races: bool = False) -> Path:
    """The library that holds the kernel `entry`, ready for the scheduler."""
    headers = {name: _adapt_shared_memory(text) for name, text in unit.headers}
    source = f'{_adapt_shared_memory(unit.text)}\n#line 1 "<launch>"\nLABKIT_EXPORT({entry})\n'
    own_flags = () if "clang" in version() else _GCC_FLAGS
    flags = (*_KERNEL_FLAGS, *own_flags, *_processor_flags(), "-include", "cuda_on_host.h", *unit.options)
    if watch_races:
        flags += (*_WATCH_FLAGS, *(["-fno-sanitize-link-runtime"] if "clang" in version() else []))
    return build_library(source, headers, flags, _KERNEL_LIBRARIES)


def build_runtime() -> Path:
    """The library that holds the scheduler."""
    # A fortified longjmp refuses to jump between stacks.
    return build_library((SHIM / "scheduler.cpp").read_text(), {}, ("-O3", "-U_FORTIFY_SOURCE"))


def version() -> str:
    """The first line of the compiler's --version. Raises BackendError if there is no compiler."""
    return _compiler()[1]


def _compiler() -> tuple[tuple[str, ...], str]:
    return _find_compiler(os.environ.get("CXX", "").strip(), os.environ.get("PATH"))


@cache
def _find_compiler(chosen: str, search_path: str | None) -> tuple[tuple[str, ...], str]:
    installed = (name for name in ("g++", "clang++", "c++") if shutil.which(name, path=search_path))
    command = shlex.split(chosen or next(installed, ""))
    if not command:
        raise BackendError(f"The host back end needs a C++ compiler, and none is on PATH. {_INSTALL}")
    command[0] = os.path.abspath(shutil.which(command[0], path=search_path) or command[0])
    try:
        answer = subprocess.run([*command, "--version"], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        named = f"CXX={chosen}" if chosen else command[0]
        raise BackendError(f"The C++ compiler ({named}) does not run: {error}. {_INSTALL}") from error
    return tuple(command), answer.stdout.partition("\n")[0]


@cache
def _processor_flags() -> tuple[str, ...]:
    """Named one by one, unlike -march=native, so that a cache shared between machines stays right."""
    if platform.machine() != "x86_64" or sys.platform != "linux":
        return ()
    with open("/proc/cpuinfo") as lines:
        features = next((line for line in lines if line.startswith("flags")), "").split()
    return tuple(f"-m{feature}" for feature in ("f16c", "fma") if feature in features)


@cache
def _shim_digest() -> str:
    return digest(*((path.name, path.read_text()) for path in sorted(SHIM.rglob("*.h"))))


def _adapt_shared_memory(text: str) -> str:
    def as_pointer(declared: re.Match[str]) -> str:
        element = re.sub(_ALIGNMENT, "", (declared["before"] or "") + declared["type"])
        name = declared["name"]
        return f"{element} (*const {name}){declared['rows']} = (decltype({name}))labkit::dynamic_shared"

    if "__shared__" not in text:
        return text
    text = _STATIC_SHARED.sub("", _DYNAMIC_SHARED.sub(as_pointer, text))
    return _ALIGNED_SHARED.sub(r"\3\2\1", text)


def _check_copies(ir: str) -> str:
    """Clang's alignment sanitiser passes over copies of whole structs, which is what vector accesses are."""

    def with_checks(copy: re.Match[str]) -> str:
        operands = re.findall(r"(i8\*|ptr) align (\d+) (%[\w.]+)", copy[0])
        checks = (f"  call void @labkit_check_copy({kind} {name}, i32 {by})\n" for kind, by, name in operands)
        return "".join(checks) + copy[0]

    return re.sub(r"  call void @llvm\.memcpy.*", with_checks, ir)


def build_library(
    source: str, headers: dict[str, str], flags: tuple[str, ...], libraries: tuple[str, ...] = ()
) -> Path:
    command, release = _compiler()
    flags = (*_LIBRARY_FLAGS, *flags)

    def run_compiler(folder: Path, *arguments: str) -> None:
        finished = subprocess.run(
            [*command, *flags, f"-I{SHIM}", *arguments],
            cwd=folder,
            capture_output=True,
            text=True,
            errors="replace",
            env={**os.environ, "LC_ALL": "C"},
        )
        if finished.returncode:
            raise CompileError(f"The kernel did not compile for the host:\n{finished.stderr.strip()}")

    def build() -> bytes:
        with tempfile.TemporaryDirectory(prefix="labkit-") as temporary:
            folder, main = Path(temporary), "source.cpp"
            for name, text in {main: source, **headers}.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_text(text, encoding="utf-8")
            if "clang" in release and "-fsanitize=alignment" in flags:
                run_compiler(
                    folder, "-S", "-emit-llvm", "-Xclang", "-disable-llvm-passes", main, "-o", "plain.ll"
                )
                main = "checked.ll"
                (folder / main).write_text(_check_copies((folder / "plain.ll").read_text()))
            run_compiler(folder, main, *libraries, "-o", "library.so")
            return (folder / "library.so").read_bytes()

    toolchain = (command, release, platform.machine(), platform.libc_ver(), _shim_digest())
    return fetch_file(f"{digest(source, headers, flags, libraries, toolchain)}.so", build)
