"""Plots of one metric: against size, case by case, and step by step."""

import math
from collections import Counter
from collections.abc import Callable
from itertools import accumulate
from statistics import geometric_mean, median
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import SubFigure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, StrMethodFormatter

from labkit.report import figure as style
from labkit.report.figure import CEILING, FONT_SIZE, INK, MUTED, Plot, first_of, literal, subtitle
from labkit.report.sections import OF_LIMIT, OTHER_PASSES, Rating, Section, in_common, labeller
from labkit.runs.rows import Row, grouped, is_timed, worst_first
from labkit.runs.speedup import ratio_text
from labkit.text.markdown import count

KIND = ("op", "layout", "params", "values", "dtype")
SERIES = (*KIND, "broadcast")  # what stays fixed while the size grows
DESCRIPTION = (*KIND, "shape")
MAX_PANELS, MAX_CASES, MAX_STEP_PANELS = 36, 150, 4
_NOTE_LENGTH = 38  # characters


class Metric(NamedTuple):
    column: str
    title: str
    unit: str
    ceiling: Callable[[Row], float | None] = lambda row: None
    is_time: bool = False  # spans decades, and less is better
    ceiling_name: str = "copy"


BANDWIDTH = Metric("gbps", "Bandwidth", "GB/s", lambda row: row["copy_gbps"])
PERCENT_OF_COPY = Metric("pct_of_copy", "Percent of copy speed", "% of copy speed", lambda row: 100)
PERCENT_OF_LIMIT = Metric(
    "pct_of_limit", "Percent of the limit", "% of the limit", lambda row: 100, ceiling_name="copy or peak"
)
TFLOPS = Metric("tflops", "Speed of products", "TFLOP/s")
TIME = Metric("time_us", "Time", "µs", is_time=True)
HOST_TIME = Metric("host_us", "Host time a call", "µs", is_time=True)


def percent_of(section: Section) -> Metric:
    return PERCENT_OF_LIMIT if section.rating is OF_LIMIT else PERCENT_OF_COPY


def is_size_sweep(section: Section) -> bool:
    series = grouped(section.timed, labeller(section.rows, SERIES)).values()
    return not section.is_suite and any(len({row["bytes"] for row in rows}) >= 3 for rows in series)


def against_size(section: Section, metric: Metric = BANDWIDTH) -> Plot | None:
    """A panel for each op, layout and dtype, with a line for each impl."""
    rows = [row for row in section.timed if row["bytes"] and row[metric.column]]
    if not rows:
        return None
    panels = grouped(rows, labeller(rows, SERIES))
    shown = list(panels.items())[:MAX_PANELS]
    across = _panels_across([panel[0]["op"] for _, panel in shown], len({row["dtype"] for row in rows}))
    down = math.ceil(len(shown) / across)
    ceiling, styles = _ceiling(rows, metric), style.styles(section.impls)

    def draw(figure: SubFigure) -> None:
        grid = style.panels(figure, len(shown), across, sharex=True, sharey=True)
        for axes, (label, panel) in zip(grid, shown, strict=True):
            for impl, line in grouped(panel, lambda row: row["impl"]).items():
                x, y = zip(*sorted((row["bytes"], row[metric.column]) for row in line), strict=True)
                axes.plot(
                    x, y, **styles[impl], markersize=3.5, linewidth=1.4, zorder=2 + (impl in section.own)
                )
            if ceiling:
                axes.axhline(ceiling, **CEILING)
            style.panel_title(axes, label or "same shapes", 130 // across, y=1)
        grid[0].set_xscale("log")
        mark_log_axis(grid[0].xaxis, [row["bytes"] for row in rows])
        grid[0].xaxis.set_major_formatter(EngFormatter("B"))
        _scale(grid[0], "y", metric, rows)
        for axes in grid:
            style.tidy(axes, grid="both")
            axes.tick_params(axis="x", labelbottom=True, labelsize=FONT_SIZE - 1, labelcolor=MUTED)
        for axes in grid[-across:]:
            axes.set_xlabel("bytes read and written")
        for axes in grid[::across]:
            axes.set_ylabel(metric.unit)
        _legend(figure, styles, rows, metric)

    facts = subtitle(section.device, *in_common(rows, SERIES), first_of(len(shown), len(panels), "panels"))
    return Plot("bandwidth", f"{metric.title} against size", facts, max(3.4, 0.7 + 1.8 * down), draw)


def by_case(section: Section, metric: Metric, most: int = MAX_CASES) -> Plot | None:
    """A line for each case, with a marker for each impl. Of too many cases, the worst are kept."""
    rows = [row for row in section.timed if row[metric.column]]
    if not rows:
        return None

    def merit(case: dict[str, Row]) -> float:
        judged = [case[impl] for impl in section.judged if impl in case]
        if not all(map(is_timed, judged)):
            return -math.inf
        values = filter(None, (row[metric.column] for row in judged))
        return max((-value if metric.is_time else value for value in values), default=math.inf)

    cases = section.cases
    if len(cases) > most:
        cases = sorted(cases, key=merit)[:most]
        # The axis, the legend and the subtitle are of the cases that are drawn.
        drawn = {id(row) for case in cases for row in case.values()}
        rows = [row for row in rows if id(row) in drawn] or rows
    label = case_labeller(section)
    ceiling, styles = _ceiling(rows, metric), style.styles(section.impls)

    def draw(figure: SubFigure) -> None:
        axes = figure.subplots()
        for impl in section.impls:
            points = [
                (case[impl][metric.column], y)
                for y, case in enumerate(cases)
                if impl in case and is_timed(case[impl]) and case[impl][metric.column]
            ]
            size, layer = (30, 3) if impl in section.own else (18, 2)
            if points:
                xs, ys = zip(*points, strict=True)
                axes.scatter(xs, ys, **styles[impl], s=size, linewidths=0, zorder=layer)
        for y, case in enumerate(cases):
            if untimed := [row for row in worst_first(case.values()) if not is_timed(row)]:
                _margin_note(
                    axes, y, _why_untimed(untimed), style.status_colour(x["status"] for x in untimed)
                )
            elif gap := next(iter(case.values())).get("gap"):
                _margin_note(axes, y, literal(gap, 36), MUTED)
        if ceiling:
            axes.axvline(ceiling, **CEILING)
        axes.set_yticks(range(len(cases)), [literal(label(next(iter(case.values())))) for case in cases])
        _scale(axes, "x", metric, rows)
        style.tidy(axes, grid="both", xlabel=metric.unit, ylim=(len(cases) - 0.4, -0.6))
        axes.tick_params(axis="x", labeltop=len(cases) > 20)
        axes.tick_params(axis="y", labelsize=FONT_SIZE - 1)
        _legend(figure, styles, rows, metric)

    total = len(section.cases)
    extent = f"the worst {len(cases)} of {total:,} cases" if total > len(cases) else count(total, "case")
    extent += section.only
    facts = subtitle(section.device, *in_common(rows, ("suite", *DESCRIPTION)), extent)
    line_height = 0.16 if len(cases) > 20 else 0.24
    return Plot("cases", f"{metric.title}, case by case", facts, 1.1 + line_height * len(cases), draw)


def _why_untimed(rows: list[Row]) -> str:
    """As many as fit in the margin, from the first."""
    notes = [f"{literal(row['impl'], 20)}: {row['status']}" for row in rows]
    shown = max(1, sum(length <= _NOTE_LENGTH for length in accumulate(len(note) + 2 for note in notes)))
    return ", ".join(notes[:shown]) + (f", and {len(notes) - shown} more" if len(notes) > shown else "")


def steps(section: Section) -> Plot | None:
    """A bar for each impl in the order given, with its gain over the one before. The peers follow."""
    metric = percent_of(section)
    rows = [row for row in section.timed if row[metric.column]]
    if not rows:
        return None
    label, cases = case_labeller(section), section.cases
    if len(cases) <= MAX_STEP_PANELS:
        panels = [(label(next(iter(case.values()))), Section(list(case.values()))) for case in cases]
    else:
        scope = section.scope if len(section.shared.cases) == len(cases) else section.shared_scope
        panels = [(f"Geometric mean of {scope}; a dot for each", section)]
    across = min(2, len(panels))
    down = math.ceil(len(panels) / across)

    def draw(figure: SubFigure) -> None:
        grid = style.panels(figure, len(panels), across, sharey=True)
        ceiling = _ceiling(rows, metric)
        for axes, (title, panel) in zip(grid, panels, strict=True):
            _draw_steps(axes, panel, section.impls, section.rating)
            style.tidy(axes, grid="x", xlabel=metric.unit, ylim=(len(section.impls) - 0.5, -0.5))
            if ceiling:
                axes.axvline(ceiling, **CEILING)
            if len(cases) > 1:  # else the subtitle has said it all
                style.panel_title(axes, title, 120 // across)
            _scale(axes, "x", metric, rows)
            axes.minorticks_off()

    caveat = "no guide to a GPU" if rows[0]["backend"] == "host" else ""
    facts = subtitle(section.device, caveat, *in_common(rows, DESCRIPTION), "gains are over the bar before")
    return Plot("steps", "What each step bought", facts, down * (0.8 + 0.3 * len(section.impls)), draw)


def _draw_steps(axes: Axes, section: Section, impls: list[str], rating: Rating) -> None:
    previous = None
    for y, impl in enumerate(impls):
        rows = [case[impl] for case in section.cases if impl in case]
        percents = section.shared.percents(impl, rating)
        untimed = [row["status"] for row in worst_first(rows) if not is_timed(row)]
        notes = []
        if percents:
            mean = geometric_mean(percents)
            axes.barh(y, mean, height=0.66, color="#3d94c6" if impl in section.own else "#b6bcc4")
            if len(percents) > 1:
                axes.scatter(percents, [y] * len(percents), s=7, color=INK, alpha=0.5, linewidths=0, zorder=3)
            notes.append(f"{mean:.0f}%" if mean >= 10 else f"{mean:.2g}%")
            if impl in section.own:
                if previous and (gains := section.speedups(impl, previous)):
                    # The two may share more cases than the bars stand for.
                    scope = f" on {count(len(gains), 'case')}" if len(gains) != len(percents) else ""
                    notes.append(f"{ratio_text(geometric_mean(gain for _, gain in gains))}×{scope}")
                elif previous:  # both have bars, so they were timed on the same cases
                    notes.append(OTHER_PASSES)
                previous = impl
        if untimed:
            worst = untimed[0]
            notes.append(worst if len(rows) == 1 else f"{worst} in {untimed.count(worst)} of {len(rows)}")
        _margin_note(axes, y, "   ".join(notes), style.status_colour(untimed) if untimed else INK)
    axes.set_yticks(range(len(impls)), [literal(impl) for impl in impls])


def _margin_note(axes: Axes, y: int, text: str, colour: str) -> None:
    axes.text(1.015, y, text, transform=axes.get_yaxis_transform(), va="center", size=FONT_SIZE, color=colour)


def case_labeller(section: Section) -> Callable[[Row], str]:
    described = labeller(section.rows, DESCRIPTION)
    return lambda row: row["name"] or described(row) or row["case"]


def _panels_across(ops: list[str], dtypes: int) -> int:
    """A column for each dtype, or else a line for each op, where that works out. `ops` has each panel's."""
    for across in (dtypes, math.gcd(*Counter(ops).values())):
        if 2 <= across <= 4 and len(ops) % across == 0:
            return across
    return 2 if len(ops) == 4 else min(len(ops), 3)


def _ceiling(rows: list[Row], metric: Metric) -> float | None:
    ceilings = [ceiling for row in rows if (ceiling := metric.ceiling(row))]
    return median(ceilings) if ceilings else None


def _scale(axes: Axes, name: str, metric: Metric, rows: list[Row]) -> None:
    axis, values = getattr(axes, f"{name}axis"), [row[metric.column] for row in rows]
    values += filter(None, [_ceiling(rows, metric)])
    # A kernel on the host can be a thousand times as slow as NumPy, which would flatten all else.
    if metric.is_time or (rows[0]["backend"] == "host" and max(values) > 10 * min(values)):
        axes.set(**{f"{name}scale": "log", f"{name}lim": (min(values) / 2, max(values) * 1.3)})
        mark_log_axis(axis, values)
    else:
        axes.set(**{f"{name}lim": (0, 1.06 * max(values))})
        axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 2.5, 5, 10]))
    axis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))


def mark_log_axis(axis: Axis, values: list[float]) -> None:
    narrow = max(values) < 50 * min(values)
    axis.set_major_locator(LogLocator(subs=(1, 2, 5), numticks=12) if narrow else LogLocator(numticks=6))


def _legend(figure: SubFigure, styles: dict[str, dict[str, Any]], rows: list[Row], metric: Metric) -> None:
    drawn = {row["impl"] for row in rows}
    entries = [(impl, marker | {"linewidth": 0}) for impl, marker in styles.items() if impl in drawn]
    if ceiling := _ceiling(rows, metric):
        name = f"copy, {ceiling:,.0f} GB/s" if metric is BANDWIDTH else metric.ceiling_name
        entries.append((name, CEILING))
    style.legend(figure, entries)
