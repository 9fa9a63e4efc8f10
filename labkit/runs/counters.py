"""A launch's hardware counters, as a run saves them, and their table."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from labkit.runs.rows import Row
from labkit.text.table import Cell, Table, figure, whole

SECTOR_BYTES = 32


class Counters(NamedTuple):
    """Percentages are of the unit's peak over the whole launch. What the GPU does not count is 0."""

    kernel: str
    time_us: float = 0
    blocks: float = 0
    threads: float = 0  # of a block
    registers: float = 0  # of a thread
    multiprocessors: float = 0
    occupancy_pct: float = 0  # achieved
    dram_pct: float = 0
    l2_pct: float = 0
    l1_pct: float = 0
    issue_pct: float = 0
    instructions: float = 0  # of a warp each
    dram_read_bytes: float = 0
    dram_written_bytes: float = 0
    load_requests: float = 0
    load_sectors: float = 0
    load_used_bytes: float = 0  # of a sector
    store_requests: float = 0
    store_sectors: float = 0
    store_used_bytes: float = 0
    local_load_sectors: float = 0
    local_store_sectors: float = 0
    shared_wavefronts: float = 0
    bank_conflicts: float = 0
    pipe: str = ""  # the busiest of those that do arithmetic
    pipe_pct: float = 0
    stall: str = ""  # what warps wait for most
    stall_pct: float = 0  # of all their waiting

    @property
    def counts_dram(self) -> bool:
        """With the caches flushed, any launch moves something."""
        return bool(self.dram_read_bytes or self.dram_written_bytes)

    @property
    def local_bytes(self) -> float:
        return (self.local_load_sectors + self.local_store_sectors) * SECTOR_BYTES


def launches_of(row: Row) -> list[Counters]:
    """A later release may save more fields."""
    saved = row["profile"]["launches"]
    return [Counters(**{name: each[name] for name in Counters._fields if name in each}) for each in saved]


def ratio(part: float, total: float) -> float:
    return part / total if total else 0


def _per(part: float, total: float) -> Cell:
    return figure(part / total if total else None)


def _percent(value: float) -> Cell:
    return Cell(f"{value:.0f}", value)


def _of_dram(x: Counters, cell: Cell) -> Cell:
    return cell if x.counts_dram else Cell("not counted")


_LINES: dict[str, Callable[[Counters, Row], Cell]] = {
    "Kernel": lambda x, _: Cell(x.kernel if len(x.kernel) <= 32 else f"{x.kernel[:31]}…"),
    "Time, µs": lambda x, _: figure(x.time_us),
    "Blocks × threads": lambda x, _: Cell(f"{x.blocks:,.0f} × {x.threads:.0f}", x.blocks),
    "DRAM, % of peak": lambda x, _: _of_dram(x, _percent(x.dram_pct)),
    "L2, % of peak": lambda x, _: _percent(x.l2_pct),
    "L1, % of peak": lambda x, _: _percent(x.l1_pct),
    "Issue slots, % taken": lambda x, _: _percent(x.issue_pct),
    "DRAM read / needed": lambda x, row: _of_dram(x, _per(x.dram_read_bytes, row["profile"]["read_bytes"])),
    "DRAM written / needed": lambda x, row: _of_dram(
        x, _per(x.dram_written_bytes, row["profile"]["written_bytes"])
    ),
    "Sectors a load": lambda x, _: _per(x.load_sectors, x.load_requests),
    "Sectors a store": lambda x, _: _per(x.store_sectors, x.store_requests),
    "Occupancy, %": lambda x, _: _percent(x.occupancy_pct),
    "Registers": lambda x, _: whole(round(x.registers)),
    "Spills, bytes moved": lambda x, _: whole(round(x.local_bytes)),
    "Main stall": lambda x, _: Cell(f"{x.stall}, {x.stall_pct:.0f}%" if x.stall else ""),
}


def counter_table(rows: Sequence[Row]) -> Table:
    """A column for each launch of each impl."""
    columns = [
        (row["impl"] if len(launches) == 1 else f"{row['impl']} ({number})", launch, row)
        for row in rows
        if "profile" in row and (launches := launches_of(row))
        for number, launch in enumerate(launches, 1)
    ]
    lines: list[list[Cell | str]] = [
        [label, *(cell(launch, row) for _, launch, row in columns)] for label, cell in _LINES.items()
    ]
    return Table(["Counter", *(title for title, _, _ in columns)], lines if columns else [])
