"""What a function's code names, read from its bytecode."""

import dis
import inspect
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, NamedTuple, get_args

_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_CELL_LOADS = ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_CONSTANT_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT")


class Read(NamedTuple):
    """A variable and the attributes that are taken from it, as in `cfg.norm.eps`."""

    scope: str  # "global", "local" (a closure's cell too) or "constant"
    name: str
    attributes: tuple[str, ...] = ()


class Uses(NamedTuple):
    """Of a function and of those that are defined inside it."""

    reads: tuple[Read, ...]
    imports: tuple[str, ...]
    compared: tuple[Read | None, ...]  # the operands of `is`, with None for one that is computed
    assigned: frozenset[str]
    names: frozenset[str]  # of globals and attributes, whatever they are taken from


@lru_cache(maxsize=4096)
def uses_of(code: CodeType) -> Uses:
    reads: list[Read | None] = []  # None for any other instruction
    imports: list[str] = []
    compared: list[Read | None] = []
    assigned: set[str] = set()
    names = set(code.co_names)
    for name, argument in _operations(code):
        last = reads[-1] if reads else None
        if name in ("LOAD_ATTR", "LOAD_METHOD") and last:
            reads[-1] = last._replace(attributes=(*last.attributes, argument))
            continue
        if name == "IS_OP" and last != Read("constant", "None"):
            compared += reads[-2:]
        elif name == "IMPORT_NAME":
            imports.append(argument)
        elif name == "IMPORT_FROM":
            imports.append(f"{imports[-1]}.{argument}")
        elif name in ("STORE_FAST", "STORE_DEREF", "STORE_GLOBAL"):
            assigned.add(argument)
        reads.append(_read(name, argument))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner = uses_of(constant)
            reads += inner.reads
            imports += inner.imports
            compared += inner.compared
            names |= inner.names
            assigned.update(inner.assigned, constant.co_varnames)
    variables = dict.fromkeys(read for read in reads if read and read.scope != "constant")
    return Uses(tuple(variables), tuple(imports), tuple(compared), frozenset(assigned), frozenset(names))


def classes_named(frame: FrameType) -> Iterator[type]:
    """By the code that is running there: alone, in a tuple or in a union."""
    for read in uses_of(frame.f_code).reads:
        value: Any = (frame.f_globals if read.scope == "global" else frame.f_locals).get(read.name)
        for name in read.attributes:
            value = inspect.getattr_static(value, name, None)
        is_union = type(value).__module__ in ("types", "typing")
        members = value if type(value) is tuple else get_args(value) if is_union else (value,)
        yield from (member for member in members if issubclass(type(member), type))


def _read(name: str, argument: str) -> Read | None:
    if name in _GLOBAL_LOADS:
        return Read("global", argument)
    if name == "LOAD_FAST" or name in _CELL_LOADS:
        return Read("local", argument)
    return Read("constant", argument) if name in _CONSTANT_LOADS else None


def _operations(code: CodeType) -> Iterator[tuple[str, str]]:
    """Each instruction's name and argument, in one spelling for every version of Python."""
    for each in dis.get_instructions(code):
        if each.is_jump_target:  # what is on the stack may have come from elsewhere
            yield "LABEL", ""
        if "_FAST" in each.opname:  # from 3.13, one instruction may do two loads or stores
            actions = [word for word in each.opname.split("_") if word in ("LOAD", "STORE")]
            names = each.argval if isinstance(each.argval, tuple) else (each.argval,)
            yield from ((f"{action}_FAST", name) for action, name in zip(actions, names, strict=False))
        elif each.opname in _CONSTANT_LOADS:
            yield each.opname, each.argrepr
        elif each.opname != "EXTENDED_ARG":
            yield each.opname, each.argval
