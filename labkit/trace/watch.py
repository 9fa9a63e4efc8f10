"""Guards on all that a traced function can read from outside. A trace is reused only while they hold."""

import builtins
import inspect
import operator
import sys
import types
from abc import ABC, abstractmethod
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum
from functools import partial, partialmethod
from pathlib import Path, PurePath
from types import BuiltinFunctionType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, Generic

import numpy as np

from labkit.trace.bytecode import Read, uses_of
from labkit.trace.exact import content_keys, exact, is_small_array
from labkit.trace.nodes import Traced

# Their functions' results follow from their arguments, but for those with the names below.
_PURE_PACKAGES = frozenset(
    {"labkit", "numpy", "ml_dtypes", "math", "cmath", "builtins", "operator", "functools", "itertools"}
    | {"abc", "collections", "copy", "dataclasses", "enum", "fractions", "numbers", "types", "typing"}
    | {"contextlib", "reprlib", "warnings"}
)
_IMPURE_IN_NUMPY = frozenset(
    {"random", "geterr", "get_printoptions", "datetime64"}
    | {"load", "loadtxt", "genfromtxt", "fromfile", "fromregex", "memmap"}
)
_IMPURE_NAMES = _IMPURE_IN_NUMPY | {"open", "input", "eval", "exec", "globals", "__import__"}
# What settings commonly hold, from packages that are not pure as a whole.
_TORCH_VALUES = frozenset(f"torch.{name}" for name in ("dtype", "device", "Size", "finfo", "iinfo"))
_PURE_NAMES = _TORCH_VALUES | {"argparse.Namespace", "argparse._AttributeHolder"}
_FILE_METHODS = frozenset(dir(Path)) - frozenset(dir(PurePath))
# Too large to read through. What is not pure in them counts as hidden state.
_LIBRARIES = _PURE_PACKAGES | sys.stdlib_module_names | {"torch", "cupy", "jax", "scipy", "pandas"}
_IDENTITY_TESTS = (type, id, hasattr, operator.is_, operator.is_not)
_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, type(...), np.dtype, np.number, np.bool_)
_STATELESS = (Traced, MemberDescriptorType, type(np.sum), type(inspect.Attribute.name))
_CONTAINERS = (tuple, list, deque, set, frozenset, dict, types.MappingProxyType)
_METHODS = (FunctionType, staticmethod, classmethod, partial, partialmethod)
# Written in C, but their items, `vars` and slots show all their state.
_TRANSPARENT = {object, Generic, types.SimpleNamespace, OrderedDict, defaultdict, property, slice}
_TRANSPARENT.update(_PLAIN, _CONTAINERS, _METHODS)
# Their `__get__` runs no code of the user's.
_SIMPLE_DESCRIPTORS = (MemberDescriptorType, FunctionType, MethodType, staticmethod, partial, type(np.sum))
_IMMUTABLE_TYPE = 1 << 8  # in `__flags__`. No class statement makes one
_MOST_OBJECTS = 500
_MISSING: Any = object()


class Reader(ABC):
    """Knows a library's objects. A Watch that meets one asks it about all that it follows from then on."""

    @abstractmethod
    def start(self, watch: "Watch") -> None:
        """Guard the library's own settings."""

    @abstractmethod
    def is_pure(self, name: str) -> bool:
        """Of a module, a class or a function."""

    @abstractmethod
    def read(self, watch: "Watch", label: str, value: Any) -> bool:
        """Guard an object and follow its parts. False if it does not know the object."""


class Watch:
    """Made before a trace, of the op or function that it will run and the parameters that this gets.

    An attribute that the code names, as in `cfg.scale`, is guarded alone, and an object that is used in any
    other way is guarded whole. Where state is hidden, as a clock's is, the watch never holds.
    """

    def __init__(self, function: Any, arguments: Mapping[str, Any], follows_ops: bool = True) -> None:
        self.found: defaultdict[str, set[str | bytes]] = defaultdict(set)  # the values, by their names
        # The locals whose identity or type is tested, by function. (None, "") where that may be any value.
        self.tested: set[tuple[FunctionType | None, str]] = set()
        self._follows_ops = follows_ops
        self._guards: dict[str, None] = {}  # Python expressions over `_held`
        self._held: dict[str, Any] = {}
        self._seen: dict[tuple[int, ...], Any] = {}
        self._waiting: list[tuple[str, Any]] = []
        self._readers: list[Reader] = []
        self._names: set[str] = set()  # of the attributes that any of the code reads
        outside, given = self._follow([("", function)]), self._follow(arguments.items())
        has_path = any(issubclass(type(each), PurePath) for each in (*outside, *given))
        # Judged by name, as a local variable may hold NumPy or the path.
        if self._names & _IMPURE_IN_NUMPY or (has_path and self._names & _FILE_METHODS):
            self._give_up()
        # A call's key cannot tell `settings is DEFAULT` from settings that only equal it.
        given = [*arguments.values(), *(each for each in given if type(each) is not tuple)]
        if self.tested and content_keys(given) & content_keys(outside):
            self._give_up()

    def _follow(self, labelled: Iterable[tuple[str, Any]]) -> list[Any]:
        """Guard these values and all that they lead to, and return all those."""
        self._waiting = list(labelled)
        for label, value in self._waiting:  # which grows
            self._visit(label, value)
        return [value for _, value in self._waiting]

    def compiled(self) -> Callable[[], bool] | None:
        """Tells whether all is as it was, in one expression, for speed. None if nothing can change."""
        if not self._guards:
            return None
        condition = "False" if "False" in self._guards else " and ".join(self._guards)
        names = dict(self._held)
        exec(f"def holds():\n try: return {condition}\n except Exception: return False", names)
        return names["holds"]

    def guard(self, template: str, *values: Any) -> None:
        named = [(f"_{id(value)}", value) for value in values]
        self._held.update(named)
        self._guards[template.format(*(name for name, _ in named))] = None

    def follow(self, label: str, value: Any) -> None:
        self._waiting.append((label, value))

    def _give_up(self) -> None:
        self.guard("False")

    def _is_new(self, *values: Any) -> bool:
        key = tuple(map(id, values))
        if key in self._seen:
            return False
        if len(self._seen) == _MOST_OBJECTS:
            self._give_up()
            self.tested.add((None, ""))
            return False
        self._seen[key] = values
        return True

    def _visit(self, label: str, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, _PLAIN):
            self.found[label].add(value.tobytes() if isinstance(value, np.generic) else repr(value))
        elif kind in (type, FunctionType) or hasattr(kind, "_traced_with"):
            self.found[label].add(getattr(value, "__name__", ""))
        if _is_constant(value) or not self._is_new(value):
            return
        if any(value is test for test in _IDENTITY_TESTS):
            self.tested.add((None, ""))
        elif hasattr(kind, "_traced_with"):  # an op, or a part of one
            self._waiting += [(label, part) for part in value._traced_with() if self._follows_ops]
        elif issubclass(kind, Reader):
            self._readers.append(value)
            value.start(self)
        elif any(reader.read(self, label, value) for reader in self._readers):
            return
        elif kind is FunctionType:
            self._function(value)
        elif kind is MethodType:
            self._method(label, value.__func__, value.__self__)
        elif kind is BuiltinFunctionType and not isinstance(value.__self__, ModuleType | None):
            self._waiting.append((label, value.__self__))
        elif kind is BuiltinFunctionType:
            self._require_pure(f"{value.__module__}.{value.__name__}")
        elif isinstance(value, ModuleType):
            self._require_pure(value.__name__)
        elif isinstance(value, type):
            self.follow_class(value)
        elif is_small_array(value):
            self.found[label].add(value.tobytes())
            self.guard("{}({}) == {}", exact, value, exact(value))
        elif not (isinstance(value, PurePath) and _is_library_class(kind)):
            self._object(label, value)

    def _require_pure(self, name: str) -> None:
        if not (_is_pure(name) or any(reader.is_pure(name) for reader in self._readers)):
            self._give_up()

    def _method(self, label: str, function: Any, owner: Any) -> None:
        if type(function) is not FunctionType or not function.__code__.co_argcount or _is_library(function):
            self._waiting += [(label, function), (label, owner)]
        elif self._is_new(function, owner):
            self._function(function, owner)

    def _function(self, function: FunctionType, owner: Any = _MISSING) -> None:
        """`owner`: its first argument, if it is a method."""
        code, label = function.__code__, function.__name__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if _is_library(function):
            if not _is_generated(function):
                self._require_pure(f"{function.__globals__.get('__name__')}.{label}")
            for name, cell in cells.items():  # it may wrap a function of the user's
                self._cell(label, cell, Read("local", name))
            return
        self.guard("{}.__code__ is {}", function, code)
        self._defaults(function)
        for name in vars(function):
            if name.isidentifier() and not name.startswith("__"):
                self._attributes(label, function, [name])
        uses = uses_of(code)
        self._names |= uses.names
        for name in uses.imports:
            self._require_pure(name)
        for read in uses.reads:
            if read.scope == "global":
                self._global(function, read)
            elif read.name in cells:
                self._cell(label, cells[read.name], read)
            elif owner is not _MISSING and read.name == code.co_varnames[0]:
                self._attributes(f"{label}: {read.name}", owner, read.attributes)
        if owner is not _MISSING and "super" in code.co_names:
            self._waiting.append((label, owner))
        outside = {*cells, *code.co_varnames[: owner is not _MISSING]}
        for operand in uses.compared:
            if operand is None or (operand.scope == "local" and operand.name not in outside):
                self.tested.add((function, operand.name) if operand else (None, ""))

    def _defaults(self, function: FunctionType) -> None:
        label = function.__name__
        if function.__defaults__:
            self.guard("{}.__defaults__ is {}", function, function.__defaults__)
            self._waiting.append((f"{label}: defaults", function.__defaults__))
        for name, value in (function.__kwdefaults__ or {}).items():
            self.guard("{}.__kwdefaults__[{}] is {}", function, name, value)
            self._waiting.append((f"{label}: {name}", value))

    def _global(self, function: FunctionType, read: Read) -> None:
        space = function.__globals__
        if read.name not in space:
            self.guard("{} not in {}", read.name, space)
            return self._attributes(function.__name__, builtins, [read.name, *read.attributes])
        self.guard("{}[{}] is {}", space, read.name, space[read.name])
        self._attributes(f"{function.__name__}: {read.name}", space[read.name], read.attributes)

    def _cell(self, label: str, cell: types.CellType, read: Read) -> None:
        try:
            value = cell.cell_contents
        except ValueError:  # not assigned yet
            return self._give_up()
        self.guard("{}.cell_contents is {}", cell, value)
        self._attributes(f"{label}: {read.name}", value, read.attributes)

    def _attributes(self, label: str, value: Any, names: Sequence[str]) -> None:
        """Follow them for as long as that runs no code of the user's."""
        for name in names:
            if type(value) is list and name == "append":  # which reads nothing
                return
            if name in ("shape", "dtype", "ndim") and hasattr(type(value), "__dlpack__"):
                return self.guard(f"{{}}.{name} == {{}}", value, getattr(value, name, None))
            if isinstance(value, ModuleType) and _is_pure(value.__name__):
                found = getattr(value, name, None)  # it may load at first use
                if callable(found):  # such as lk.exp, which is not worth a guard
                    label, value = f"{label}.{name}", found
                    continue
            stored = inspect.getattr_static(value, name, _MISSING)
            if stored is _MISSING and _is_torch_module(value) and hasattr(value, name):
                stored = getattr(value, name)  # a submodule, a parameter or a buffer
            if stored is _MISSING or type(type(value).__getattribute__) is FunctionType:
                break
            if type(stored) is property and not isinstance(value, type):
                self.guard(f"type({{}}).{name} is {{}}", value, stored)
                return self._method(f"{label}.{name}", stored.fget, value)
            is_computed = hasattr(type(stored), "__get__") and type(stored) not in _SIMPLE_DESCRIPTORS
            if is_computed or (stored := getattr(value, name, _MISSING)) is _MISSING:
                break
            test = "==" if type(stored) is MethodType else "is"  # a method is bound anew each time
            self.guard(f"{{}}.{name} {test} {{}}", value, stored)
            label, value = f"{label}.{name}", stored
        self._waiting.append((label, value))

    def follow_class(self, kind: type, but: Sequence[str] = ()) -> None:
        """With `but`, those members and its bases are left to the caller."""
        if _is_native(kind) or _is_library_class(kind):
            return self._require_pure(f"{kind.__module__}.{kind.__name__}")
        self._guard_items(vars(kind))
        # Python's own bookkeeping is not followed, such as `__annotations__` and an enum's `_member_map_`.
        mark = "_" if issubclass(kind, Enum) else "__"
        for name, member in vars(kind).items():
            is_pythons = name.startswith(mark) and name.endswith(mark) and not isinstance(member, _METHODS)
            if not (is_pythons or name in but or name.startswith(("__annotat", "_abc_"))):
                self._waiting.append((f"{kind.__name__}.{name}", member))
        bases = () if but else (*kind.__bases__, type(kind))
        self._waiting += [(base.__name__, base) for base in bases if base is not type]

    def _object(self, label: str, value: Any) -> None:
        kind = type(value)
        if any(map(_hides_state, kind.__mro__)):
            return self._give_up()
        if issubclass(kind, _CONTAINERS):
            self.found[f"len({label})"].add(str(len(value)))
            self._container(label, value)
        if kind in _CONTAINERS:
            return
        object.__getstate__(value)  # adds `__slotnames__` to the class now, and not after it is guarded
        self.guard("type({}) is {}", value, kind)
        self._waiting.append((kind.__name__, kind))
        if kind.__dictoffset__:
            self.guard("vars({}) is {}", value, vars(value))
            self._container(label, vars(value))
        for slot in _slots(kind):
            try:
                part = slot.__get__(value)
            except AttributeError:  # it is empty
                return self._give_up()
            self.guard("{}({}) is {}", slot.__get__, value, part)
            self._waiting.append((f"{label}.{slot.__name__}", part))

    def _container(self, label: str, value: Any) -> None:
        if not isinstance(value, tuple | frozenset):
            self._guard_items(value)
        has_order = isinstance(value, Sequence)
        self._waiting += [(f"{label}[{i}]" if has_order else label, item) for i, item in enumerate(value)]
        for key, item in value.items() if isinstance(value, Mapping) else ():
            self._waiting.append((f"{label}[{key!r}]" if type(key) in _PLAIN else label, item))

    def _guard_items(self, value: Any) -> None:
        self.guard("len({0}) == len({1}) and all(map({2}, {0}, {1}))", value, list(value), operator.is_)
        if isinstance(value, Mapping):
            self.guard("all(map({}, {}.values(), {}))", operator.is_, value, list(value.values()))


def _is_pure(name: str) -> bool:
    parts = name.split(".")
    return name in _PURE_NAMES or (parts[0].lstrip("_") in _PURE_PACKAGES and _IMPURE_NAMES.isdisjoint(parts))


def _is_constant(value: Any) -> bool:
    kind = type(value)
    if kind is np.ufunc:  # else it may call a Python function
        return getattr(np, value.__name__, None) is value
    is_torchs = f"{kind.__module__}.{kind.__name__}" in _TORCH_VALUES
    is_plain = issubclass(kind, _PLAIN) and _is_native(kind)
    return is_plain or is_torchs or value is NotImplemented or issubclass(kind, _STATELESS)


def _is_native(kind: type) -> bool:
    """Whether it is written in C, where its instances may keep state that Python cannot see."""
    return bool(kind.__flags__ & _IMMUTABLE_TYPE) or type(vars(kind).get("__new__")) is BuiltinFunctionType


def _is_generated(function: FunctionType) -> bool:
    """For a dataclass or a named tuple."""
    module = function.__globals__.get("__name__", "")
    return function.__code__.co_qualname.startswith("__create_fn__") or module.startswith("namedtuple_")


def _is_library(function: FunctionType) -> bool:
    """Whether it is known by its name, and its code is not read."""
    package = function.__globals__.get("__name__", "").partition(".")[0]
    return package in _LIBRARIES or _is_generated(function)


def _is_library_class(kind: type) -> bool:
    """A class that is made by a call bears the name of its maker's module, but is not found there."""
    is_there = getattr(sys.modules.get(kind.__module__), kind.__name__, None) is kind
    return is_there and kind.__module__.partition(".")[0] in _LIBRARIES


def _hides_state(kind: type) -> bool:
    if _is_native(kind):
        return kind not in _TRANSPARENT
    return _is_library_class(kind) and not _is_pure(f"{kind.__module__}.{kind.__name__}")


def _is_torch_module(value: Any) -> bool:
    """With PyTorch's own `__getattr__`, which only looks in the module's tables."""
    return getattr(getattr(type(value), "__getattr__", None), "__module__", "") == "torch.nn.modules.module"


def _slots(kind: type) -> list[MemberDescriptorType]:
    """Its `__slots__`, and the fields that it has in C, such as a partial's `args`."""
    members = (x for base in kind.__mro__ for x in vars(base).values() if type(x) is MemberDescriptorType)
    return [x for x in members if not x.__name__.endswith(("__dict__", "offset__"))]
