"""From a kernel template and a launch's dtypes to the name of one instance."""

import operator
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np

from labkit import dtypes
from labkit.dtypes import DType
from labkit.errors import unknown_name
from labkit.raw.declarations import Declaration, Declared, Tokens


def spell_arguments(kernel: Declaration, values: Mapping[str, Any]) -> dict[str, str]:
    """Template arguments given in Python, as C++."""
    declared = {parameter.name: parameter for parameter in kernel.template}
    for name in values:
        if name not in declared:
            raise unknown_name(f"template parameter of {kernel.name}", name, declared)
    return {name: _spell(declared[name], value) for name, value in values.items()}


def resolve(kernel: Declaration, given: Mapping[str, str], arguments: Sequence[Any]) -> dict[str, str]:
    """The template arguments: as given, else deduced from the launch's arguments, else the default.

    The last ones are left to the compiler, from the first default that is more than a literal. It alone
    knows the kernel's namespace, and which overload an enable_if leaves.
    """
    chosen = [given.get(each.name) or _deduce(kernel, each, arguments) for each in kernel.template]
    resolved: dict[str, str] = {}
    for position, parameter in enumerate(kernel.template):
        if not (chosen[position] or parameter.default or parameter.is_pack):
            raise TypeError(
                f"The template parameter {parameter.name} of {kernel.name} has no value. "
                f"Give it one, as in {kernel.short_name}.specialize({parameter.name}={example(parameter)})."
            )
        rest_is_optional = all(each.default or each.is_pack for each in kernel.template[position:])
        if rest_is_optional and not any(chosen[position:]) and not _is_literal(parameter.default):
            break
        resolved[parameter.name or f"#{position}"] = chosen[position] or _substitute(
            parameter.default, resolved
        )
    return resolved


def instance_name(kernel: Declaration, resolved: Mapping[str, str]) -> str:
    return f"{kernel.name}<{', '.join(resolved.values())}>" if kernel.template else kernel.name


def address(kernel: Declaration, resolved: Mapping[str, str]) -> tuple[str, str]:
    """C++ for a pointer to that instance, after the declaration that it needs.

    It is cast to its own type, as another kernel or a host function may have the same name.
    """
    pointer = f"&{instance_name(kernel, resolved)}"
    if kernel.parameters is None:
        return "", pointer
    values = dict(resolved)
    for parameter in kernel.template:
        values.setdefault(parameter.name, _substitute(parameter.default, values))
    parameters = ", ".join(_substitute(each.written, values) for each in kernel.parameters)
    alias = f"using labkit_pointer = void (*)({parameters.replace('__grid_constant__', '')});"
    for namespace in reversed(kernel.namespaces):  # where the types have the meaning that they had
        alias = f"{namespace} {{ {alias} }}"
    return alias, f"static_cast<{kernel.name.removesuffix(kernel.short_name)}labkit_pointer>({pointer})"


def _is_literal(tokens: Tokens) -> bool:
    return len(tokens) == 1 and (tokens[0].isdecimal() or tokens[0] in ("true", "false"))


def _substitute(tokens: Tokens, values: Mapping[str, str]) -> str:
    words = [
        token if previous == "::" else values.get(token, token) for previous, token in pairwise(("", *tokens))
    ]
    return " ".join(words).replace("> >", ">>")  # a shift is read as two brackets


def _takes_a_name(parameter: Declared) -> bool:
    """Whether it stands for a function, an object or a template."""
    is_function = "(" in parameter.type and parameter.type[-1] == ")" and parameter.type[0] != "decltype"
    return is_function or parameter.type[0] == "template" or parameter.type[-1] in ("*", "&")


def example(parameter: Declared) -> str:
    if parameter.is_type:
        return "'float32'"
    return "'its_name'" if _takes_a_name(parameter) else "4"


def _cuda_type(dtype: Any) -> str:
    return dtypes.INFO[dtypes.as_dtype(dtype)].cuda_type


def _spell(parameter: Declared, value: Any) -> str:
    if isinstance(value, str):
        # Any other text is C++: a functor, an enumerator.
        with suppress(TypeError):
            return _cuda_type(value) if parameter.is_type else value
        return value
    if parameter.is_type:
        return _cuda_type(value)
    if _takes_a_name(parameter):
        raise TypeError(f"The template parameter {parameter.name} takes a C++ name as text, not {value!r}.")
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    try:
        return str(operator.index(value))
    except TypeError:
        raise TypeError(f"The template parameter {parameter.name} takes an integer, not {value!r}.") from None


def deduced_from(kernel: Declaration, parameter: Declared) -> list[int]:
    """The positions of the arguments that may give it its type: the arrays, then the scalars."""
    types = [each.type for each in kernel.parameters or ()]
    patterns = ((parameter.name, "*"), (parameter.name,))
    return [position for pattern in patterns for position, each in enumerate(types) if each == pattern]


def _deduce(kernel: Declaration, parameter: Declared, arguments: Sequence[Any]) -> str | None:
    """The first array that the type describes decides, then the first NumPy scalar. Python's are weak."""
    passed = (arguments[each] for each in deduced_from(kernel, parameter) if each < len(arguments))
    for argument in passed:
        dtype: DType | None = getattr(argument, "dtype", None)
        if dtype is not None:
            return _cuda_type(dtype)
    return None
