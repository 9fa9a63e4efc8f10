"""Which rows belong in one plot or table, and what to call them."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import PurePath
from typing import NamedTuple

from labkit.runs.rows import (
    Row,
    case_label,
    device_label,
    grouped,
    is_failure,
    is_timed,
    is_under_test,
    precisions_of,
    rows_by_case,
    same_passes,
    sweep_id,
    with_precision,
)
from labkit.runs.speedup import speedup
from labkit.text.markdown import count

FASTEST_PEER = "fastest peer"
OTHER_PASSES = "one pass against two"
LARGE_BYTES = 64_000_000
# By a layout's name. A case is of the first kind that any of its arrays has.
_LAYOUT_KINDS = {
    "transposed": "transposed",
    "permuted": "transposed",
    "strided": "strided",
    "reversed": "strided",
    "view": "strided",
    "cropped": "cropped",
    "offset": "misaligned",
}


class Rating(NamedTuple):
    column: str
    heading: str


OF_COPY, OF_LIMIT = Rating("pct_of_copy", "% of copy"), Rating("pct_of_limit", "% of limit")


@dataclass
class Section:
    """Rows of one device, notebook and suite, with the same impls under test."""

    rows: list[Row]
    title: str = ""
    subject: str = ""  # the one impl to judge, if the reader has chosen one
    baseline: str = ""  # and what to hold it against: an impl, or FASTEST_PEER
    only: str = ""  # how its cases were picked from more, to follow their count

    @cached_property
    def timed(self) -> list[Row]:
        return list(filter(is_timed, self.rows))

    @cached_property
    def cases(self) -> list[dict[str, Row]]:
        return rows_by_case(self.rows)

    @cached_property
    def shared(self) -> "Section":
        """The cases with a time for every impl that has any. Means over other cases cannot be compared."""
        impls = {row["impl"] for row in self.timed}
        cases = [case for case in self.cases if all(impl in case and is_timed(case[impl]) for impl in impls)]
        return Section([row for case in cases for row in case.values()])

    @cached_property
    def large(self) -> "Section":
        """The cases that a launch's own cost does not hold back, or all if there are none."""
        rows = [row for row in self.rows if (row["bytes"] or 0) >= LARGE_BYTES]
        if len(rows) in (0, len(self.rows)):
            return self
        return replace(self, rows=rows, only=f" of {LARGE_BYTES // 10**6} MB or more")

    @property
    def shared_scope(self) -> str:
        return f"the {count(len(self.shared.cases), 'shared case')} of {len(self.cases):,}"

    @cached_property
    def own(self) -> list[str]:
        """The impls under test, in the order given."""
        return distinct(row["impl"] for row in self.rows if is_under_test(row))

    @cached_property
    def impls(self) -> list[str]:
        return distinct([*self.own, *(row["impl"] for row in self.rows)])

    @cached_property
    def baselines(self) -> list[str]:
        """What speed is held against, CuPy or NumPy first: the peers, or else the first right impl."""
        if self.baseline:
            return [self.baseline]
        peers = distinct(row["impl"] for row in self.timed if row["peer"])
        if peers:
            return sorted(peers, key=lambda peer: peer not in ("cupy", "numpy"))
        failed = {row["impl"] for row in self.rows if is_failure(row)}
        timed = [impl for impl in self.impls if any(row["impl"] == impl for row in self.timed)]
        right = [impl for impl in timed if impl not in failed]
        # A baseline must leave another impl to hold against it.
        return next((impls for impls in (right, timed) if len(impls) > 1), self.impls)[:1]

    @property
    def judged(self) -> list[str]:
        return [self.subject] if self.subject else self.own

    @property
    def challengers(self) -> list[str]:
        return [impl for impl in self.judged if impl not in self.baselines]

    @property
    def device(self) -> str:
        return device_label(self.rows[0])

    @property
    def scope(self) -> str:
        return case_label(self.rows[0]) if len(self.cases) == 1 else count(len(self.cases), "case")

    @property
    def notebook(self) -> str:
        return PurePath(self.rows[0].get("notebook", "")).stem

    @property
    def is_suite(self) -> bool:
        return all(row["name"] for row in self.rows)

    @property
    def has_products(self) -> bool:
        """Without any, the limit is copy speed."""
        return any(row["products"] or row["unrated"] for row in self.rows)

    @cached_property
    def rating(self) -> Rating:
        """The limit, where that differs from copy speed and every row has one, so that means compare."""
        limits = {row["limit"] for row in self.timed}
        return OF_LIMIT if "products" in limits and "" not in limits else OF_COPY

    def percents(self, impl: str, rating: Rating) -> list[float]:
        """For each case in which `impl` was timed."""
        return [row[rating.column] for row in self.timed if row["impl"] == impl and row[rating.column]]

    def speedups(self, impl: str, baseline: str) -> list[tuple[Row, float]]:
        """`impl`'s row and its speed-up, for each pair of `timed_pairs`."""
        return [(row, speedup(base, row).ratio) for row, base in self.timed_pairs(impl, baseline)]

    def timed_pairs(self, impl: str, baseline: str) -> list[tuple[Row, Row]]:
        """The rows of both, for each case in which both were timed, for the same work."""
        pairs = ((case[impl], baseline_row(case, impl, baseline)) for case in self.cases if impl in case)
        timed = ((row, base) for row, base in pairs if base and is_timed(row) and is_timed(base))
        return [(row, base) for row, base in timed if same_passes(row, base)]


def baseline_row(case: dict[str, Row], impl: str, baseline: str) -> Row | None:
    if baseline in case or baseline != FASTEST_PEER:
        return case.get(baseline)
    peers = (row for row in case.values() if row["peer"] and is_timed(row))
    # A peer that runs fewer passes would be the fastest, and hide a loss to one that runs as many.
    return min(peers, key=lambda row: (not same_passes(row, case[impl]), row["time_us"]), default=None)


def layout_kind(row: Row) -> str:
    names = re.findall("[a-z]+", f"{row['layout']} {row['case'].partition(' out=')[2]}")
    if kind := next((kind for name, kind in _LAYOUT_KINDS.items() if name in names), ""):
        return kind
    return "broadcast" if ";" in facet(row, "shape") and not row["by_rows"] else "dense"


def split(rows: Sequence[Row]) -> list[Section]:
    rows = _with_precisions(rows)
    under_test = {key: frozenset(Section(group).own) for key, group in grouped(rows, sweep_id).items()}
    groups = grouped(
        rows, lambda row: (device_label(row), sweep_id(row)[0], row["suite"], under_test[sweep_id(row)])
    )
    sections = [Section(group) for group in groups.values()]
    seen: Counter[str] = Counter()
    for section in sections:
        subject = _subject(section)
        seen[subject] += 1
        section.title = subject if seen[subject] == 1 else f"{subject} ({seen[subject]})"
    return sections


def _with_precisions(rows: Sequence[Row]) -> list[Row]:
    """An impl's name takes on its precision, so that no table, speed-up or plot can leave that out."""
    by_impl = grouped(rows, lambda row: (sweep_id(row), row["impl"]))
    names = {key: with_precision(own[0]["impl"], precisions_of(own)) for key, own in by_impl.items()}
    return [row | {"impl": names[sweep_id(row), row["impl"]], "bare_impl": row["impl"]} for row in rows]


def _subject(section: Section) -> str:
    ops = distinct(row["op"] for row in section.rows)
    about = section.rows[0]["suite"] or (", ".join(ops) if len(ops) <= 3 else f"{len(ops)} ops")
    return ": ".join(distinct(filter(None, [section.notebook, about]))) or "results"


def distinct(values: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(values))


def brief(operands: str) -> str:
    """What all operands have in common, said once: "float16; float16" as "float16"."""
    alike = set(operands.split("; "))
    return alike.pop() if len(alike) == 1 else operands


def facet(row: Row, column: str) -> str:
    """A column's text for a label. "broadcast" is derived: the shapes with their sizes starred out."""
    if column not in ("shape", "broadcast"):
        return brief(row[column])
    shapes = "; ".join(shape for shape in row["shape"].split("; ") if shape != "scalar")  # the dtype says so
    if column == "shape":
        return brief(shapes)
    pattern = re.sub(r"\d+", lambda size: "1" if size[0] == "1" else "*", shapes)
    return pattern if ";" in brief(pattern) else ""


def labeller(rows: Sequence[Row], columns: Sequence[str]) -> Callable[[Row], str]:
    """Names a row by those of the columns that tell the rows apart."""
    varying = [column for column in columns if len({facet(row, column) for row in rows}) > 1] or columns[:1]
    return lambda row: " · ".join(filter(None, (facet(row, column) for column in varying)))


def in_common(rows: Sequence[Row], columns: Sequence[str]) -> list[str]:
    """What a labeller leaves out, for a title. Defaults go unsaid: "dense" would hide any broadcasting."""
    unsaid = ("", "plain", "dense")
    values = ({facet(row, column) for row in rows} for column in columns)
    return [value for found in values if len(found) == 1 and (value := found.pop()) not in unsaid]
