"""Resume keys: a hash of all that decides a case's rows, equal from one process to the next."""

import copyreg
import dis
import hashlib
import importlib.metadata
import importlib.util
import site
import sys
import sysconfig
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import labkit
from labkit.bench.measure import Job
from labkit.harness.pickling import reduce_cupy_kernel
from labkit.raw.kernel import Kernel

_PACKAGE = Path(labkit.__file__).resolve().parent
_PRESENTING_CODE = ("report", "text", "notebooks", "__pycache__")  # an edit to these changes no row
_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
_ENVIRONMENT = ("backend", "device", "driver", "toolchain", "versions")


def job_keys(jobs: Sequence[Job], provenances: Sequence[Mapping[str, Any]]) -> list[str]:
    """One key for each job, when it runs on devices with these provenances."""
    devices = {digest([meta.get(name) for name in _ENVIRONMENT]) for meta in provenances}
    context = digest([devices, _labkit_sources(_PACKAGE), sys.version_info[:2]])
    shared: dict[int, str] = {}  # a sweep's jobs have their op and impls in common

    def once(value: Any) -> str:
        if id(value) not in shared:
            shared[id(value)] = digest(value)
        return shared[id(value)]

    def key(job: Job) -> str:
        code = {"op": once(job.op), "impls": {name: once(impl) for name, impl in job.impls.items()}}
        return "k" + digest([context, vars(job) | code])[:19]  # the letter keeps it text in a spreadsheet

    return [key(job) for job in jobs]


def digest(value: Any) -> str:
    """A hash of `value`. For the user's code it covers the bytecode and all that this names."""
    known: dict[int, tuple[Any, str]] = {}  # holds each value, so that no other can take its id

    def visit(value: Any) -> str:
        if type(value) in (type(None), bool, int, float, complex, str) or value is ...:
            return repr(value)
        if isinstance(value, bytes | bytearray):
            return hashlib.sha256(value).hexdigest()
        if id(value) not in known:
            known[id(value)] = value, "cycle"
            parts = [visit(part) for part in _parts(value)]
            if isinstance(value, set | frozenset):
                parts.sort()  # their order follows the process's hash seed
            known[id(value)] = value, hashlib.sha256(repr([type(value).__name__, parts]).encode()).hexdigest()
        return known[id(value)][1]

    try:
        return visit([value])
    except Exception:  # what cannot be read is never taken for unchanged
        return uuid.uuid4().hex


def _parts(value: Any) -> list[Any]:
    match value:
        case list() | tuple() | set() | frozenset():
            return list(value)
        case dict():
            return list(value.items())
        case CodeType():
            arguments = value.co_varnames, value.co_argcount, value.co_kwonlyargcount
            return [value.co_code, value.co_consts, value.co_names, value.co_exceptiontable, arguments]
        case CellType():
            with suppress(ValueError):  # not assigned yet
                return [value.cell_contents]
            return []
        case FunctionType():
            return _function_parts(value)
        case ModuleType():
            return [value.__name__, _release(value.__name__) or _members(value)]
        case type():
            return [value.__qualname__, _release(value.__module__) or [value.__bases__, _members(value)]]
        case property():
            return [value.fget]
        case Kernel():
            return [value.fingerprint]  # its text names the cell's file, which differs in every process
    if hasattr(value, "__wrapped__"):  # lru_cache, staticmethod, jax.jit
        return [type(value), value.__wrapped__]
    reduce = copyreg.dispatch_table.get(type(value))
    recipe = reduce(value) if reduce else reduce_cupy_kernel(value) or value.__reduce_ex__(4)
    if isinstance(recipe, str):
        return [type(value), recipe]
    return [list(part) if isinstance(part, Iterator) else part for part in recipe]


def _function_parts(function: FunctionType) -> list[Any]:
    module = function.__globals__.get("__name__", "")
    state: list[Any] = [function.__defaults__, function.__kwdefaults__, function.__closure__, vars(function)]
    if release := _release(module):
        if release != "labkit" and hasattr(function, "__wrapped__"):
            # torch.compile's wrapper closes over the compiler: keep its plain settings only.
            cells = [part for cell in function.__closure__ or () for part in _parts(cell)]
            state = [function.__wrapped__, [part for part in cells if isinstance(part, str | int | float)]]
        return [release, module, function.__code__, state]
    named: dict[str, Any] = {}
    for instruction in _instructions(function.__code__):
        name = instruction.argval
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME") and name in function.__globals__:
            named[name] = function.__globals__[name]
        elif instruction.opname == "IMPORT_NAME":
            named[f"import {name}"] = _release(name) or _source_file(name).read_bytes()
    return [function.__code__, named, state]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _members(namespace: type | ModuleType) -> dict[str, Any]:
    """What the user defined there, without Python's own bookkeeping."""
    return {
        name: value
        for name, value in vars(namespace).items()
        if isinstance(value, FunctionType) or not name.startswith(("__", "_abc_"))
    }


def _release(module: str) -> str:
    """The name and version of the installed library that holds `module`, or "" for the user's own code."""
    package = module.partition(".")[0]
    if package == "labkit" or package in sys.stdlib_module_names:
        return package
    if package in ("", "__main__"):
        return ""
    with suppress(ImportError):
        file = _source_file(package)
        if "site-packages" in file.parts or any(map(file.is_relative_to, _LIBRARY_FOLDERS)):
            return _installed_release(package)
    return ""


@cache
def _installed_release(package: str) -> str:
    with suppress(ImportError):
        return f"{package} {importlib.metadata.version(package)}"
    return f"{package} {getattr(sys.modules.get(package), '__version__', '')}"


def _source_file(module: str) -> Path:
    spec = sys.modules[module].__spec__ if module in sys.modules else importlib.util.find_spec(module)
    location = spec and (spec.origin or next(iter(spec.submodule_search_locations or ()), None))
    if not location:
        raise ImportError(module)
    return Path(location)


@cache
def _labkit_sources(package: Path) -> str:
    files = sorted(file for file in package.rglob("*.*") if file.is_file())
    measuring = [file for file in files if set(file.relative_to(package).parts).isdisjoint(_PRESENTING_CODE)]
    return digest([file.read_bytes() for file in measuring])
