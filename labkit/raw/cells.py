"""Which cell defined each of a notebook's kernels, and which kernels a cell replaces when it runs."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from labkit.raw.definitions import Definition
from labkit.raw.kernel import Kernel, tie_to_cell


class _Defined(NamedTuple):
    kernel: Kernel
    definition: Definition
    cell_id: str | None
    siblings: Mapping[str, Kernel]  # all of its cell's kernels


class Cells:
    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._defined: dict[str, _Defined] = {}
        self._cell_id: str | None = None  # of the running cell, if the front end tells it

    def begin(self, cell_id: str) -> None:
        """Whatever the cell has become, its old kernels go. The same text brings them back."""
        self._cell_id = cell_id
        for name, defined in list(self._defined.items()):
            if defined.cell_id == cell_id:
                self._retire(name)

    def end(self) -> None:
        self._cell_id = None

    def define(self, kernels: Mapping[str, Kernel]) -> None:
        self.replace(kernels)
        for name, kernel in kernels.items():
            self._defined[name] = _Defined(kernel, tie_to_cell(kernel), self._cell_id, kernels)
        self._namespace.update(kernels)

    def replace(self, names: Collection[str]) -> None:
        """Retire the kernels of these names, which the running cell defines or tried to."""
        retired = set()
        for name in self._defined.keys() & names:
            retired.add(name)
            earlier = self._defined[name]
            if not (earlier.cell_id and self._cell_id):
                # This may be that cell, edited so as to drop the others.
                retired.update(x for x, other in self._defined.items() if other.siblings is earlier.siblings)
        for name in retired:
            self._retire(name)
        for name in names:
            if isinstance(self._namespace.get(name), Kernel):
                del self._namespace[name]

    def _retire(self, name: str) -> None:
        defined = self._defined.pop(name)
        defined.definition.is_replaced = True
        if self._namespace.get(name) is defined.kernel:
            del self._namespace[name]
