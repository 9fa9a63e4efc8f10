"""What the user's own code calls an object, so that a replay line can be pasted there."""

import inspect
import sys
from collections.abc import Iterator
from typing import Any

import labkit
from labkit.api.gradient import Gradient
from labkit.api.op import Op

UNNAMED: list[object] = []  # kept for the replay lines that had no other way to name them


class Names:
    """Those at the top level of the notebook, or else of the module that has called labkit."""

    def __init__(self) -> None:
        frame = inspect.currentframe()
        while frame and frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "labkit":
            frame = frame.f_back
        assert frame
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        top_level = shell.user_ns if shell else frame.f_globals
        self._variables = {name: x for name, x in list(top_level.items()) if not _is_output(name)}
        self._locals = {} if shell else dict(frame.f_locals)  # as in a test, where the line is pasted too

    @property
    def package(self) -> str:
        return next((name for name, x in self._variables.items() if x is labkit), "__import__('labkit')")

    def of(self, wanted: object) -> str:
        if isinstance(wanted, str):
            return repr(wanted)
        if isinstance(wanted, Op) and wanted.is_builtin:
            return f"{self.package}.{wanted.name}"
        if found := next(self._spellings(wanted), ""):
            return found
        if isinstance(wanted, Gradient):
            wrt = f", wrt={' '.join(wanted.wrt)!r}" if wanted.wrt else ""
            return f"{self.package}.grad({self.of(wanted.primal)}{wrt})"
        UNNAMED.append(wanted)
        return f"{self.package}.Verdict.unnamed[{len(UNNAMED) - 1}]"

    def _spellings(self, wanted: object) -> Iterator[str]:
        """A plain variable comes last, as it may be a loop's, and stand for something else by now."""
        own_name = getattr(wanted, "__name__", "").replace("<lambda>", "impl")
        if (self._variables | self._locals).get(own_name) is wanted:
            yield own_name
        for name, container in self._variables.items():
            yield from (f"{name}[{key!r}]" for key, x in _items(container) if x is wanted)
        yield from (name for name, x in self._variables.items() if x is wanted)


def _is_output(name: str) -> bool:
    """IPython's `_`, `_3` and `Out` do not last."""
    return name in ("Out", "_oh") or not name.strip("_0123456789")


def _items(container: Any) -> list[tuple[object, object]]:
    if type(container) is dict:
        return [(key, x) for key, x in container.items() if type(key) in (str, int)]
    return list(enumerate(container[:1000])) if type(container) in (list, tuple) else []
