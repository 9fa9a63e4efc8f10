"""Pickling of what `triton.jit` and `triton.constexpr_function` make, which holds locks and compiled code.

Autotuners and heuristics hold nothing of the kind but the function that they wrap.
"""

import ast
import linecache
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

_KINDS = ("JITCallable", "JITFunction", "InterpretedFunction")
# The constructor's arguments, by the attributes that keep them.
_OPTIONS = {
    "version": "version",
    "do_not_specialize": "do_not_specialize",
    "do_not_specialize_on_alignment": "do_not_specialize_on_alignment",
    "debug": "debug",
    "noinline": "noinline",
    "_repr": "repr",
    "launch_metadata": "launch_metadata",
}


class _Recipe(NamedTuple):
    function: Any
    options: dict[str, Any]
    file: str
    file_lines: list[str]  # a cell's are in no file
    source: str | None  # as Triton read it. The interpreter has yet to
    more_globals: dict[str, Any]
    pre_run_hooks: list[Any]


def reduce_triton_function(value: Any) -> tuple[Any, ...] | None:
    """Its pickle recipe: by name if it can be imported, else from its source. None for anything else."""
    kind = type(value)
    if not any(base.__name__ in _KINDS and base.__module__.startswith("triton.") for base in kind.__mro__):
        return None
    state = vars(value)
    if "fn" not in state:  # a bound method, which holds only its object and its function
        return None
    function = state["fn"]
    module = sys.modules.get(function.__module__)
    if module and module.__name__ != "__main__" and getattr(module, function.__name__, None) is value:
        return getattr, (module, function.__name__)
    file = function.__code__.co_filename
    source = getattr(value, "src", None)
    names = set(_names_outside_bytecode(source or ""))
    recipe = _Recipe(
        function,
        state.get("kwargs") or {option: state[name] for name, option in _OPTIONS.items() if name in state},
        file,
        linecache.getlines(file),
        source,
        {name: function.__globals__[name] for name in names & function.__globals__.keys()},
        state.get("pre_run_hooks", []),
    )
    # Made empty and filled in later, since a function that calls itself is among its own globals.
    return object.__new__, (kind,), recipe, None, None, _fill_in


def _names_outside_bytecode(source: str) -> Iterator[str]:
    """Triton looks up the names in annotations and defaults, which cloudpickle leaves behind."""
    for node in ast.walk(ast.parse(source)):
        parts = [
            getattr(node, "annotation", None),
            getattr(node, "returns", None),
            *getattr(node, "defaults", ()),
            *getattr(node, "kw_defaults", ()),
        ]
        for part in filter(None, parts):
            yield from (each.id for each in ast.walk(part) if isinstance(each, ast.Name))


def _fill_in(value: Any, recipe: _Recipe) -> None:
    file, lines = recipe.file, recipe.file_lines
    # cloudpickle may give all cells one file name, under which each would be taken for the last.
    recipe.function.__code__ = recipe.function.__code__.replace(co_filename=file)
    linecache.cache[file] = (sum(map(len, lines)), None, lines, file)
    recipe.function.__globals__.update(recipe.more_globals)
    type(value).__init__(value, recipe.function, **recipe.options)
    if recipe.source and value.src != recipe.source:  # the file was edited since, or the text was patched
        value._unsafe_update_src(recipe.source)
    for hook in recipe.pre_run_hooks:
        value.add_pre_run_hook(hook)
