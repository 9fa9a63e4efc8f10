"""From the name that a user gives to one of a source's kernels."""

from collections.abc import Iterable, Sequence

from labkit.backends.includes import Unit
from labkit.errors import unknown_name
from labkit.raw.declarations import Declaration, declared_kernels, find_kernels, has_kernel_macro
from labkit.raw.whole_file import WholeFile


def own_kernels(unit: Unit) -> list[Declaration]:
    """Those of the source itself, without its headers'."""
    if isinstance(unit, WholeFile):
        return _distinct(unit.own_kernels)
    return list(find_kernels(unit.text).values())


def find_kernel(unit: Unit, name: str | None) -> Declaration:
    """A name may lack its namespaces. That of an overload has its parameters: "scale(float*, int)"."""
    kernels = _distinct(unit.kernels) if isinstance(unit, WholeFile) else _as_written(unit)
    candidates = (own_kernels(unit) or kernels) if name is None else _named(kernels, name)
    if len(candidates) > 1:
        listed = ", ".join(_names(candidates))
        raise ValueError(f"The source defines several kernels: {listed}. Choose one with name=.")
    if candidates:
        return candidates[0]
    if name is None:
        raise ValueError("The source defines no __global__ function. If a macro does, pass name=.")
    may_be_hidden = not isinstance(unit, WholeFile) and any(map(has_kernel_macro, unit.texts))
    if "<" in name.partition("(")[0] or may_be_hidden:  # only the compiler can tell
        return Declaration(name)
    if "(" not in name and _named(_as_written(unit), name):
        raise ValueError(
            f"The kernel {name} is under an #if that is false with these options and this target."
        )
    raise unknown_name("kernel", name, _names(kernels))


def _as_written(unit: Unit) -> list[Declaration]:
    """Before the preprocessor, two of one name are more likely the sides of an #if than overloads."""
    texts = (*unit.texts[1:], unit.text)
    return list({name: kernel for text in texts for name, kernel in find_kernels(text).items()}.values())


def _distinct(kernels: Iterable[Declaration]) -> list[Declaration]:
    """Templates that differ only in an enable_if count as one: the compiler chooses among those."""
    return list({kernel.label: kernel for kernel in kernels}.values())


def _named(kernels: Sequence[Declaration], given: str) -> list[Declaration]:
    name, bracket, parameters = (part.strip() for part in given.partition("("))
    named = [kernel for kernel in kernels if kernel.name == name]
    named = named or [kernel for kernel in kernels if kernel.name.endswith(f"::{name}")]
    if not bracket:
        return named
    wanted = [each.label[1:] for each in declared_kernels(f"__global__ void f({parameters} {{}}")]
    return [kernel for kernel in named if kernel.label.removeprefix(kernel.name) in wanted]


def _names(kernels: Sequence[Declaration]) -> list[str]:
    names = [kernel.name for kernel in kernels]
    return [kernel.label if names.count(kernel.name) > 1 else kernel.name for kernel in kernels]
