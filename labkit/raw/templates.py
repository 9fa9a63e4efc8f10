"""From a kernel template and a launch's dtypes to the name of one instance."""

import operator
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from labkit import dtypes
from labkit.dtypes import DType
from labkit.errors import unknown_name
from labkit.raw.declarations import Declaration, Declared


def spell_arguments(kernel: Declaration, values: Mapping[str, Any]) -> dict[str, str]:
    """Template arguments given in Python, as C++."""
    declared = {parameter.name: parameter for parameter in kernel.template}
    for name in values:
        if name not in declared:
            raise unknown_name(f"template parameter of {kernel.name}", name, declared)
    return {name: _spell(declared[name], value) for name, value in values.items()}


def resolve(kernel: Declaration, given: Mapping[str, str], arguments: Sequence[Any]) -> dict[str, str]:
    """Every template argument: as given, else deduced from the launch's arguments, else the default."""
    resolved: dict[str, str] = {}
    for position, parameter in enumerate(kernel.template):
        value = given.get(parameter.name) or _deduce(kernel, parameter, arguments)
        value = value or " ".join(resolved.get(token, token) for token in parameter.default)
        if not value:
            example = "'float32'" if parameter.is_type else "4"
            raise TypeError(
                f"The template parameter {parameter.name} of {kernel.name} has no value. "
                f"Give it one, as in {kernel.short_name}.specialize({parameter.name}={example})."
            )
        resolved[parameter.name or f"#{position}"] = value
    return resolved


def instance_name(kernel: Declaration, resolved: Mapping[str, str]) -> str:
    return f"{kernel.name}<{', '.join(resolved.values())}>" if resolved else kernel.name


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
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    try:
        return str(operator.index(value))
    except TypeError:
        raise TypeError(f"The template parameter {parameter.name} takes an integer, not {value!r}.") from None


def _deduce(kernel: Declaration, parameter: Declared, arguments: Sequence[Any]) -> str | None:
    """The first array that the type describes decides, then the first NumPy scalar. Python's are weak."""
    for pattern in ((parameter.name, "*"), (parameter.name,)):
        for declared, argument in zip(kernel.parameters or (), arguments, strict=False):
            dtype: DType | None = getattr(argument, "dtype", None)
            if declared.type == pattern and dtype is not None:
                return _cuda_type(dtype)
    return None
