"""Resume keys: a hash of all that decides a case's rows, equal from one process to the next."""

import copyreg
import dis
import hashlib
import pickle
import sys
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePath
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType
from typing import Any

import labkit
from labkit.batch.origins import Unfollowable, extension_bytes, files_named, release
from labkit.bench.measure import Job
from labkit.harness.pickling import extension_of, reduce_cupy_kernel
from labkit.raw.kernel import Kernel

_PACKAGE = Path(labkit.__file__).resolve().parent
_PRESENTING_CODE = ("report", "text", "notebooks", "__pycache__")  # an edit to these changes no row
_ENVIRONMENT = ("backend", "device", "driver", "toolchain", "versions")
# Code that uses one of these names takes data or more code from somewhere that only running it would show.
_LOADERS = {
    *("open", "load", "loadtxt", "genfromtxt", "fromfile", "memmap"),
    *("import_module", "__import__", "exec_module", "run_path", "modules", "exec", "eval", "globals"),
    *("CDLL", "LoadLibrary", "dlopen", "ops"),  # torch.ops holds extensions
    *("environ", "getenv", "subprocess"),
}
_NAME_READS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
# Of a Triton kernel and its autotune and heuristics wrappers. The rest of their state is locks and caches.
_TRITON_SETTINGS = (
    *("src", "debug", "noinline", "do_not_specialize", "do_not_specialize_on_alignment", "values"),
    *("configs", "keys", "reset_to_zero", "restore_value"),
    *("early_config_prune", "perf_model", "configs_top_k"),
)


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
        if type(value) in (type(None), bool, int, float, complex) or value is ...:
            return repr(value)
        if type(value) is str:
            files = files_named(value)
            return hashlib.sha256(repr([value, files]).encode()).hexdigest() if files else repr(value)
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
            return _module_parts(value)
        case type():
            if library := release(value.__module__):
                return [value.__qualname__, library]
            compiled = extension_bytes(sys.modules.get(value.__module__))
            return [value.__qualname__, compiled or [value.__bases__, _members(value)]]
        case BuiltinFunctionType() if isinstance(value.__self__, ModuleType):
            return [value.__name__, value.__self__]
        case BuiltinFunctionType() if value.__module__:  # pybind11's belong to a capsule
            return [value.__qualname__, extension_of(value) or sys.modules[value.__module__]]
        case PurePath():
            return [str(value)]
        case property():
            return [value.fget]
        case Kernel():
            return [value.fingerprint]  # its text names the cell's file, which differs in every process
    if any(kind.__module__.startswith("triton.") for kind in type(value).__mro__) and hasattr(value, "fn"):
        return _triton_parts(value)
    if hasattr(value, "__wrapped__") and release(type(value).__module__) not in ("", "labkit"):
        return [type(value), value.__wrapped__]  # lru_cache, staticmethod, jax.jit
    reduce = copyreg.dispatch_table.get(type(value))
    recipe = reduce(value) if reduce else reduce_cupy_kernel(value) or value.__reduce_ex__(4)
    if isinstance(recipe, str):  # only a name, so its module says what it is
        module = pickle.whichmodule(value, recipe)  # type: ignore[attr-defined]
        if module == "__main__":
            raise Unfollowable(recipe)
        return [type(value), recipe, release(module) or sys.modules[module]]
    return [list(part) if isinstance(part, Iterator) else part for part in recipe]


def _module_parts(module: ModuleType) -> list[Any]:
    name = module.__name__
    # An extension that was loaded by its path may bear any name, a library's too.
    if sys.modules.get(name) is not module and (compiled := extension_bytes(module)):
        return [name, compiled]
    return [name, release(name) or extension_bytes(module) or _members(module)]


def _triton_parts(kernel: Any) -> list[Any]:
    settings = {name: getattr(kernel, name, None) for name in _TRITON_SETTINGS}
    for hook in ("pre_hook", "post_hook"):
        settings[hook] = getattr(kernel, hook) if getattr(kernel, f"user_defined_{hook}", False) else None
    inner = kernel.fn
    if isinstance(inner, FunctionType):  # tl.constexpr is an annotation, and tl.load opens no file
        inner = [inner.__annotations__, _function_parts(inner, may_load=False)]
    return [type(kernel), inner, settings]


def _function_parts(function: FunctionType, may_load: bool = True) -> list[Any]:
    module = function.__globals__.get("__name__", "")
    state: list[Any] = [function.__defaults__, function.__kwdefaults__, function.__closure__, vars(function)]
    if library := release(module):
        if library != "labkit" and hasattr(function, "__wrapped__"):
            # torch.compile's wrapper closes over the compiler: keep its plain settings only.
            cells = [part for cell in function.__closure__ or () for part in _parts(cell)]
            state = [function.__wrapped__, [part for part in cells if isinstance(part, str | int | float)]]
        return [library, module, function.__code__, state]
    named: dict[str, Any] = {}
    imported = []
    instructions = [each for each in _instructions(function.__code__) if each.opname != "EXTENDED_ARG"]
    for position, instruction in enumerate(instructions):
        name = instruction.argval
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME") and name in function.__globals__:
            named[name] = function.__globals__[name]
        if (
            instruction.opname in _NAME_READS
            and may_load
            and _is_loader(name)
            and not _is_own(named.get(name))
        ):
            raise Unfollowable(name)
        if instruction.opname == "IMPORT_NAME":
            level, names = (each.argval for each in instructions[position - 2 : position])
            # The user's module is imported as the statement would, to reach all that it imports and loads.
            library = "" if level else release(name)
            imported.append(library or __import__(name, function.__globals__, None, names or (), level))
    return [function.__code__, named, imported, state]


def _is_loader(name: str) -> bool:
    return name in _LOADERS or name.startswith(("read_", "load_"))


def _is_own(value: Any) -> bool:
    """Whether it is the user's function or module, which the key follows whatever it is called."""
    if isinstance(value, ModuleType):
        return not release(value.__name__)
    return isinstance(value, FunctionType) and not release(value.__module__ or "")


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
        if isinstance(value, FunctionType | staticmethod | classmethod)
        or not name.startswith(("__", "_abc_"))
    }


@cache
def _labkit_sources(package: Path) -> str:
    files = sorted(file for file in package.rglob("*.*") if file.is_file())
    measuring = [file for file in files if set(file.relative_to(package).parts).isdisjoint(_PRESENTING_CODE)]
    return digest([file.read_bytes() for file in measuring])
