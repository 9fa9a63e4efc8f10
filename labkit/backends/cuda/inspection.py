"""What the compiler made of a kernel, and how two versions differ."""

import difflib
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from labkit.backends.cuda import nvrtc, sass
from labkit.backends.cuda.devices import gpu_arch
from labkit.backends.geometry import parse_geometry
from labkit.backends.includes import Unit
from labkit.errors import BackendError
from labkit.text import listing
from labkit.text.table import Table

REPORT_OPTION = "--ptxas-options=-v"


@dataclass(frozen=True, repr=False)
class Inspection:
    """A compiled kernel's resources and machine code, from `lk.Kernel.inspect`.

    It shows as a table. In a notebook, the listings are folded under it.

    Attributes:
        registers: Registers per thread.
        spill_bytes: Bytes of spill stores plus spill loads, per thread.
        stack_bytes: The size of the stack frame, per thread.
        shared_bytes: Static shared memory per block.
        accesses: The number of SASS memory instructions by kind and width in bits, as in
            `{"global load": {128: 2}}`. It needs `nvdisasm`, as `sass` does.
        occupancy: The share of a multiprocessor's warps that can be resident, with the `block` and
            `shared_bytes` given to `inspect`. It is `None` without a GPU of that architecture.
        ptx: The PTX, as text.
        sass: The SASS, as text. It needs `nvdisasm`: `pip install nvidia-cuda-nvdisasm`.
        log: The compiler's log.
    """

    name: str
    arch: str
    registers: int
    spill_bytes: int  # stored and loaded, by one thread
    stack_bytes: int
    shared_bytes: int  # static
    occupancy: float | None  # None without a GPU of this architecture
    log: str
    _threads: int
    _cubin: nvrtc.Cubin = field(compare=False)

    @property
    def ptx(self) -> str:
        return listing.Listing(self._cubin.ptx)

    @cached_property
    def sass(self) -> str:
        return listing.Listing(sass.disassemble(self._cubin.image, self._cubin.symbol))

    @property
    def accesses(self) -> dict[str, dict[int, int]]:
        """Instructions by kind and width in bits, such as {"global load": {128: 2}}."""
        return sass.count_accesses(self.sass)

    def diff(self, after: "Inspection") -> "Difference":
        """Compare two versions of a kernel, and return an `lk.Difference`.

        Args:
            after: The inspection of the new version, as in `before.inspect().diff(after.inspect())`.
        """
        if not isinstance(after, Inspection):
            raise TypeError(f"diff takes another kernel's inspect(), not {type(after).__name__}.")
        lines = difflib.unified_diff(
            self.sass.splitlines(), after.sass.splitlines(), "before", "after", lineterm=""
        )
        return Difference(self, after, listing.Listing("\n".join(lines)))

    def _figures(self) -> dict[str, str]:
        figures = {
            "kernel": f"{self.name} for {self.arch}",
            "registers": str(self.registers),
            "spills": f"{self.spill_bytes} B",
            "stack": f"{self.stack_bytes} B",
            "static shared memory": f"{self.shared_bytes} B",
        }
        if self._cubin.is_virtual:
            figures["machine code"] = f"as for sm_{self._cubin.capability}; the driver makes its own"
        if self.occupancy is not None:
            figures["occupancy"] = f"{self.occupancy:.0%} with {self._threads} threads a block"
        try:
            figures["instructions"] = str(len(sass.instructions(self.sass)))
        except BackendError as error:
            return figures | {"instructions": str(error)}
        for kind, widths in self.accesses.items():
            figures[f"{kind}s"] = ", ".join(f"{count} × {bits} bits" for bits, count in widths.items())
        return figures

    def __repr__(self) -> str:
        return _table([self._figures()]).to_text()

    def _repr_html_(self) -> str:
        try:
            listings = {"PTX": self.ptx, "SASS": self.sass}
        except BackendError:
            listings = {"PTX": self.ptx}
        folded = "".join(listing.html_listing(title, text) for title, text in listings.items())
        return _html([self._figures()]) + folded


@dataclass(frozen=True, repr=False)
class Difference:
    """Two inspections side by side. It shows both sets of figures, and the change in SASS.

    Attributes:
        before: The `lk.Inspection` of the old version.
        after: That of the new version.
        sass: A unified diff of the SASS. It is empty if the machine code is the same.
    """

    before: Inspection
    after: Inspection
    sass: str  # a unified diff; empty if the machine code is the same

    def _columns(self) -> list[dict[str, str]]:
        return [{"": "before"} | self.before._figures(), {"": "after"} | self.after._figures()]

    def __repr__(self) -> str:
        return f"{_table(self._columns()).to_text()}\n\n{self.sass or 'The SASS is identical.'}"

    def _repr_html_(self) -> str:
        change = (
            listing.html_diff("SASS difference", self.sass) if self.sass else "<p>The SASS is identical.</p>"
        )
        return _html(self._columns()) + change


def _table(columns: list[dict[str, str]]) -> Table:
    labels = dict.fromkeys(label for column in columns for label in column)
    header, *rows = ([label, *(column.get(label, "none") for column in columns)] for label in labels)
    return Table(header, rows)


def _html(columns: list[dict[str, str]]) -> str:
    return f'<div style="width:fit-content">{_table(columns).to_html()}</div>'


def _is_for_this_gpu(arch: str) -> bool:
    try:
        return arch.removesuffix("a") == gpu_arch()
    except BackendError:  # too old for this NVRTC, which still compiles for others
        return False


def inspect_kernel(
    source: str | Unit,
    entry: str,
    options: tuple[str, ...] = (),
    arch: str | None = None,
) -> Inspection:
    """Compile `entry` for `arch`: by default the GPU's, else sm_90."""
    arch = arch or gpu_arch() or nvrtc.DEFAULT_ARCH
    return inspect_cubin(nvrtc.compile_cubin(source, arch, (*options, REPORT_OPTION), entry=entry), entry)


def inspect_cubin(cubin: nvrtc.Cubin, entry: str, block: Any = 256, shared_bytes: int = 0) -> Inspection:
    """Its log must hold ptxas's report. `block` and `shared_bytes` are for the occupancy."""
    launch = parse_geometry((1, block, shared_bytes))
    occupancy = None
    if _is_for_this_gpu(cubin.arch) and launch.threads:
        from labkit.backends.cuda import kernel  # imports CuPy

        occupancy = kernel.CudaKernel(cubin, entry, kernel.runtime.getDevice()).occupancy(launch)

    from_entry = cubin.log.partition(f"Compiling entry function '{cubin.symbol}'")[2]
    report = from_entry.partition("Compiling entry")[0]
    if "registers" not in report:
        raise BackendError(f"The compiler did not report the resources of {entry}:\n{cubin.log}")

    def total(unit: str) -> int:
        return sum(map(int, re.findall(rf"(\d+) {unit}", report)))

    return Inspection(
        name=entry,
        arch=cubin.arch,
        registers=total("registers"),
        spill_bytes=total("bytes spill"),
        stack_bytes=total("bytes stack frame"),
        shared_bytes=total("bytes smem"),
        occupancy=occupancy,
        log=cubin.log,
        _threads=launch.threads,
        _cubin=cubin,
    )
