"""From the name that a user gives to one of a source's kernels."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from labkit.backends.includes import Unit
from labkit.errors import unknown_name
from labkit.raw.declarations import Declaration, declared_kernels, find_kernels, has_kernel_macro
from labkit.raw.whole_file import WholeFile


def own_kernels(unit: Unit) -> list[Declaration]:
    """Those of the source itself, without its headers'."""
    if isinstance(unit, WholeFile):
        return _with_overloads(unit.own_kernels)
    return list(find_kernels(unit.text).values())


def find_kernel(unit: Unit, name: str | None) -> Declaration:
    """A name may lack its namespaces. That of an overload has its parameters: "scale(float*, int)"."""
    kernels = _with_overloads(unit.kernels) if isinstance(unit, WholeFile) else _as_written(unit)
    candidates = own_kernels(unit) or kernels if name is None else _named(kernels, name)
    if len(candidates) > 1:
        listed = ", ".join(map(_label, candidates))
        raise ValueError(f"The source defines several kernels: {listed}. Choose one with name=.")
    if candidates:
        return next(kernel for kernel in kernels if _key(kernel) == _key(candidates[0]))
    if name is None:
        raise ValueError("The source defines no __global__ function. If a macro does, pass name=.")
    may_be_hidden = not isinstance(unit, WholeFile) and any(map(has_kernel_macro, unit.texts))
    if "<" in name.partition("(")[0] or may_be_hidden:  # only the compiler can tell
        return Declaration(name)
    if "(" not in name and _named(_as_written(unit), name):
        raise ValueError(
            f"The kernel {name} is under an #if that is false with these options and this target."
        )
    raise unknown_name("kernel", name, map(_label, kernels))


def _as_written(unit: Unit) -> list[Declaration]:
    """Before the preprocessor, two of one name are more likely the sides of an #if than overloads."""
    texts = (*unit.texts[1:], unit.text)
    return list({name: kernel for text in texts for name, kernel in find_kernels(text).items()}.values())


def _with_overloads(declared: Iterable[Declaration]) -> list[Declaration]:
    """Templates that differ only in an enable_if count as one: the compiler chooses among those."""
    kernels = {_key(kernel): kernel for kernel in declared}.values()
    names = [kernel.name for kernel in kernels]
    return [replace(kernel, is_overloaded=names.count(kernel.name) > 1) for kernel in kernels]


def _key(kernel: Declaration) -> tuple[object, ...]:
    return kernel.name, kernel.parameter_types


def _named(kernels: Sequence[Declaration], label: str) -> list[Declaration]:
    name, bracket, parameters = label.partition("(")
    if bracket:
        wanted = [each.parameter_types for each in declared_kernels(f"__global__ void f({parameters} {{}}")]
        kernels = [kernel for kernel in kernels if kernel.parameter_types in wanted]
    exact = [kernel for kernel in kernels if kernel.name == name.strip()]
    return exact or [kernel for kernel in kernels if f"::{kernel.name}".endswith(f"::{name.strip()}")]


def _label(kernel: Declaration) -> str:
    if not kernel.is_overloaded:
        return kernel.name
    parameters = ", ".join(" ".join(words).replace(" *", "*") for words in kernel.parameter_types)
    return f"{kernel.name}({parameters})"
