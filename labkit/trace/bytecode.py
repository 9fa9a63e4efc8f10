"""What a function's code names, read from its bytecode."""

import dis
import inspect
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, NamedTuple, get_args

_SCOPES = {
    **dict.fromkeys(("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"), "global"),
    **dict.fromkeys(("LOAD_FAST", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"), "local"),
    **dict.fromkeys(("LOAD_CONST", "LOAD_SMALL_INT"), "constant"),
}
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


class Read(NamedTuple):
    """A variable and the attributes that are taken from it, as in `cfg.norm.eps`."""

    scope: str  # "global", "local" (a closure's cell too) or "constant"
    name: str
    attributes: tuple[str, ...] = ()


class Uses(NamedTuple):
    """Of a function and of those that are defined inside it."""

    reads: tuple[Read, ...]
    imports: frozenset[str]
    compared: tuple[Read | None, ...]  # the operands of `is`, with None for one that is computed or assigned
    names: frozenset[str]  # of attributes, whatever they are taken from


@lru_cache(maxsize=4096)
def uses_of(code: CodeType) -> Uses:
    operations = list(_operations(code))
    reads: list[Read | None] = []  # None for any other instruction
    operands: list[Read | None] = []

    def arguments_of(*wanted: str) -> frozenset[str]:
        return frozenset(argument for name, argument in operations if name in wanted)

    for name, argument in operations:
        last = reads[-1] if reads else None
        if name in _ATTRIBUTE_LOADS and last:
            reads[-1] = last._replace(attributes=(*last.attributes, argument))
            continue
        if name == "IS_OP" and last != Read("constant", "None"):
            operands += reads[-2:]
        reads.append(Read(_SCOPES[name], argument) if name in _SCOPES else None)
    assigned = arguments_of("STORE_FAST", "STORE_DEREF", "STORE_GLOBAL")
    compared = tuple(x if x and x.name not in assigned else None for x in operands)
    variables = tuple(dict.fromkeys(read for read in reads if read and read.scope != "constant"))
    modules = arguments_of("IMPORT_NAME")
    imports = modules | {f"{module}.{name}" for module in modules for name in arguments_of("IMPORT_FROM")}
    return Uses(variables, imports, compared, arguments_of(*_ATTRIBUTE_LOADS))


def classes_named(frame: FrameType) -> Iterator[type]:
    """By the code that is running there: alone, in a tuple or in a union."""
    for read in uses_of(frame.f_code).reads:
        value: Any = (frame.f_globals if read.scope == "global" else frame.f_locals).get(read.name)
        for name in read.attributes:
            value = inspect.getattr_static(value, name, None)
        is_union = type(value).__module__ in ("types", "typing")
        members = value if type(value) is tuple else get_args(value) if is_union else (value,)
        yield from (member for member in members if issubclass(type(member), type))


def _operations(code: CodeType) -> Iterator[tuple[str, str]]:
    """Each instruction's name and argument, in one spelling for every version of Python."""
    for each in dis.get_instructions(code):
        if each.is_jump_target:  # what is on the stack may have come from elsewhere
            yield "LABEL", ""
        if "_FAST" in each.opname:  # from 3.13, one instruction may do two loads or stores
            actions = [word for word in each.opname.split("_") if word in ("LOAD", "STORE")]
            names = each.argval if isinstance(each.argval, tuple) else (each.argval,)
            yield from ((f"{action}_FAST", name) for action, name in zip(actions, names, strict=False))
        elif _SCOPES.get(each.opname) == "constant":
            yield each.opname, each.argrepr
        elif each.opname != "EXTENDED_ARG":
            yield each.opname, each.argval
    for inner in filter(inspect.iscode, code.co_consts):
        yield from (("STORE_FAST", name) for name in inner.co_varnames)
        yield from _operations(inner)
