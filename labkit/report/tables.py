"""The report's tables."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from statistics import geometric_mean
from typing import Any

from labkit.report.charts import percent_of
from labkit.report.contests import contest_in, is_loss
from labkit.report.sections import Section, brief, layout_kind
from labkit.runs.results import Run
from labkit.runs.rows import (
    MAX_ULP,
    TIMED,
    Row,
    case_label,
    device_label,
    grouped,
    is_failure,
    is_timed,
    limit_label,
    worst_first,
)
from labkit.runs.speedup import ratio_text
from labkit.text.table import Cell, Table, figure, whole

_ERRORS = ("Max ULP", "Bound used")


def ulp_text(distance: int) -> str:
    return "NaN" if distance == MAX_ULP else str(distance) if distance < 100_000 else f"{distance:.0e}"


def scores(section: Section) -> Table:
    """For each impl, its means, its best and its worst. Of one case, its figures."""
    if len(section.cases) == 1:
        return results(section.rows, described=False)

    def score(rows: list[Row]) -> list[Cell | str]:
        rated = [row for row in rows if is_timed(row) and row[column]]
        worst = min(rated, key=lambda row: row[column], default=None)
        means = (each.percents(rows[0]["impl"], section.rating) for each in scopes.values())
        return [
            rows[0]["impl"],
            whole(sum(map(is_timed, rows))),
            *(figure(geometric_mean(percents) if percents else None) for percents in means),
            figure(max((row[column] for row in rated), default=None)),
            figure(worst[column] if worst else None),
            case_label(worst) if worst else "",
            *_errors(rows),
            Cell(tally(row for row in rows if row["status"] != "ok"), alarm=any(map(is_failure, rows))),
        ]

    column, heading = section.rating
    scopes = {f"{heading}, geometric mean": section}
    if len(section.shared.cases) < len(section.cases):  # only means of the same cases can be compared
        scopes = {
            f"{heading}, geometric mean of {section.shared_scope}": section.shared,
            "Of its own cases": section,
        }
    percents = [*scopes, "Best", "Worst", "Worst case"]
    header = ["Impl", "Cases timed", *percents, *_ERRORS, "Not ok"]
    by_impl = grouped(section.rows, lambda row: row["impl"])
    return Table(header, (score(by_impl[impl]) for impl in section.impls))


def speedups(section: Section) -> Table:
    """Each impl under test against each peer, on the cases that both ran."""
    rows: list[list[Cell | str]] = []
    for impl in section.challengers:
        for baseline in section.baselines:
            if gains := section.speedups(impl, baseline):
                worst, lowest = min(gains, key=lambda pair: pair[1])
                mean = mean_ratio([gain for _, gain in gains], len(section.cases))
                rows.append([impl, baseline, mean, ratio(lowest), case_label(worst)])
    if len(section.cases) == 1:
        return Table(["Impl", "Over", "Speed-up"], (row[:3] for row in rows))
    return Table(["Impl", "Over", "Speed-up, geometric mean", "Worst", "Worst case"], rows)


def losses(section: Section) -> Table:
    """The worst comes first."""
    if section.rows[0]["backend"] == "host" and not section.subject:  # it loses to NumPy throughout
        return Table([], [])
    return Table(
        ["Case", "Slower by", "Beaten by", "Impl", "Layout", "Time, µs", "Its time, µs"],
        (
            [
                case_label(row),
                Cell(f"{1 / gain.ratio - 1:.1%}", 1 / gain.ratio, alarm=True),
                best["impl"] + (" (inexact)" if best["status"] == "inexact" else ""),
                "" if section.subject else row["impl"],
                layout_kind(row),
                figure(row["time_us"]),
                figure(best["time_us"]),
            ]
            for row, best, gain in contest_in(section).losses
        ),
    )


def by_layout(section: Section) -> Table:
    """The chosen impl on each kind of layout's large cases, from the kind with its worst case."""

    def percent(row: Row) -> float:
        return row[section.rating.column]

    def line(kind: str, rows: list[Row]) -> list[Cell | str]:
        worst = min(rows, key=percent)
        gains = [gain for row, gain in met if layout_kind(row) == kind]
        return [
            kind,
            whole(len(rows)),
            figure(geometric_mean(map(percent, rows))),
            figure(percent(worst)),
            _in_full(worst),
            mean_ratio(gains, len(rows)) if gains else "",
            _lost(gains) if gains else "",
        ]

    met = section.large.speedups(section.subject, section.baseline)
    rated = (row for row in section.large.timed if row["impl"] == section.subject and percent(row))
    kinds = grouped(sorted(rated, key=percent), layout_kind)
    mean = f"{section.rating.heading}, geometric mean"
    header = ["Layout", "Cases", mean, "Worst", "Worst case", "Speed-up", "Cases lost"]
    return Table(header, (line(kind, rows) for kind, rows in kinds.items()))


def percent_by_case(section: Section) -> Table:
    def cell(row: Row | None) -> Cell:
        if not row:
            return Cell("")
        return figure(row[section.rating.column]) if is_timed(row) else Cell(row["status"])

    return Table(
        [percent_of(section).unit, *section.impls, "Case"],
        (
            [case_label(first), *map(cell, map(case.get, section.impls)), first["case"]]
            for case in section.cases
            if (first := next(iter(case.values())))
        ),
    )


def results(rows: Iterable[Row], described: bool = True) -> Table:
    numbers = {"time_us": "Time, µs", "spread_pct": "Spread, %", "gbps": "GB/s", "pct_of_copy": "% of copy"}
    rows = list(rows)
    has_products = Section(rows).has_products
    numbers |= {"tflops": "TFLOP/s", "pct_of_limit": "% of limit"} if has_products else {"tflops": "TFLOP/s"}
    header = ["Name", "Op", "Shape", "Dtype", "Layout", "Params", "Impl", "Status", *_ERRORS, "Precision"]
    first = 0 if described else header.index("Impl")
    return Table(
        [*header, *numbers.values(), "Limit", "Host, µs", "Warning"][first:],
        (
            [
                row["name"] or ("" if row["op"] else row["case"]),
                row["op"],
                Cell(brief(row["shape"]), row["elements"]),
                brief(row["dtype"]),
                brief(row["layout"]),
                _settings(row),
                row["bare_impl"],
                Cell(row["status"], alarm=is_failure(row)),
                *_errors([row]),
                row["precision"],
                *(figure(row[column]) for column in numbers),
                limit_label(row) if has_products else "",
                figure(row["host_us"]),
                row["warning"],
            ][first:]
            for row in rows
        ),
    )


def _settings(row: Row) -> str:
    values = "" if row["values"] in ("", "plain") else f"{row['values']} values"
    return f"{row['params']} {values}".strip()


def problems(rows: Iterable[Row]) -> Table:
    return Table(
        ["Notebook", "Case", "Impl", "Status", "Cause"],
        (
            [
                row.get("notebook", ""),
                case_label(row),
                row["impl"],
                Cell(row["status"], alarm=True),
                row["detail"],
            ]
            for row in rows
        ),
    )


def peer_problems(rows: Iterable[Row]) -> Table:
    return problems(
        row for row in rows if row["status"] not in (*TIMED, "unsupported") and not is_failure(row)
    )


def verdicts(records: Iterable[Mapping[str, Any]]) -> Table:
    """Rejections come first."""

    def word(record: Mapping[str, Any]) -> Cell:
        if record["ok"] or record.get("expected"):
            return Cell("passed" if record["ok"] else "wrong on purpose")
        undecided = "inconclusive" if record.get("passed") else "nothing checked"
        return Cell(undecided if record.get("failed") == 0 else "rejected", alarm=True)

    return Table(
        ["Notebook", "Op", "Impl", "Device", "Verdict", "Passed", "Failed", "Skipped", *_ERRORS],
        (
            [
                *(str(record.get(name, "")) for name in ("notebook", "op", "impl")),
                device_label({"backend": "", "device": "", **record}),
                word(record),
                *(whole(record.get(name)) for name in ("passed", "failed", "left_out")),
                *_errors([record]),
            ]
            for record in sorted(records, key=lambda record: (bool(record.get("expected")), record["ok"]))
        ),
    )


def provenance(run: Run) -> Table:
    def spelled(value: Any) -> str:
        if isinstance(value, Mapping):
            return ", ".join(f"{name} {spelled(inner)}" for name, inner in value.items())
        return "; ".join(map(spelled, value)) if isinstance(value, list) else str(value)

    meta: dict[str, Any] = run.meta | {"failed_notebooks": None, "pending_notebooks": None}  # said at the top
    # A batch's record is that of its last sweep, and the others may have taken more or fewer rounds.
    rounds = sorted({len(row["samples_us"]) for row in run.rows} - {0})
    if rounds and isinstance(meta.get("timing"), Mapping):
        meta["timing"] = {**meta["timing"], "rounds": " or ".join(map(str, rounds))}
    return Table(
        ["Item", "Value"],
        ([name, spelled(value)] for name, value in meta.items() if value not in (None, "", {})),
    )


def _in_full(row: Row) -> str:
    """A random suite's names, such as "views.3", do not say what ran."""
    is_vague = row["name"] and row["op"] not in row["name"]
    return f"{row['name']} ({row['case']})" if is_vague else case_label(row)


def _lost(gains: list[float]) -> Cell:
    lost = sum(map(is_loss, gains))
    return Cell(f"{lost} of {len(gains)}", lost)


def ratio(gain: float) -> Cell:
    return Cell(f"{ratio_text(gain)}×", gain, alarm=is_loss(gain))


def mean_ratio(gains: Sequence[float], cases: int) -> Cell:
    """It says so if it covers fewer than the `cases` that the reader has been told of."""
    mean = ratio(geometric_mean(gains))
    return mean._replace(text=f"{mean.text} on {len(gains):,} of {cases:,}") if len(gains) < cases else mean


def tally(rows: Iterable[Row]) -> str:
    """Such as "1 wrong, 2 unsupported"."""
    statuses = Counter(row["status"] for row in worst_first(rows))
    return ", ".join(f"{number} {status}" for status, number in statuses.items())


def _errors(records: Sequence[Mapping[str, Any]]) -> list[Cell]:
    """For the columns "Max ULP" and "Bound used"."""
    distance, used = largest_errors(records)
    return [_ulp(distance), Cell("" if used is None else share_text(used), used)]


def largest_errors(records: Sequence[Mapping[str, Any]]) -> tuple[int | None, float | None]:
    """In ULP, and as a share of the derived bound. A right sum that cancels is any number of ULP off."""
    distances, shares = [], []
    for record in records:
        if record.get("bound_used") is not None and record.get("status", "ok") == "ok":
            shares.append(record["bound_used"])
        elif record.get("max_ulp") is not None:
            distances.append(record["max_ulp"])
    return max(distances, default=None), max(shares, default=None)


def share_text(share: float) -> str:
    return f"{share:.0%}"


def _ulp(distance: int | None) -> Cell:
    return Cell("" if distance is None else ulp_text(distance), distance)
