"""A run under controls: where an impl loses, to whom, and on which layouts."""

from collections.abc import Callable
from functools import partial
from typing import Any

import ipywidgets as widgets

from labkit.report import charts, heatmaps
from labkit.report.figure import Plot
from labkit.report.render import overview, render
from labkit.report.roofline import roofline
from labkit.report.sections import FASTEST_PEER, OF_LIMIT, Section, distinct, layout_kind, split
from labkit.runs.results import Run
from labkit.runs.rows import Row, device_label, grouped, is_timed

Case = dict[str, Row]  # its rows by impl

ALL = "all"
_MOST_PLOTTED = 40
# A metric is offered if some row has this column. Without products, the limit is copy speed.
_COLUMNS = {
    "bandwidth": "gbps",
    "percent of copy": "pct_of_copy",
    "percent of limit": "peak_tflops",
    "TFLOP/s": "tflops",
    "roofline": "tflops",
    "time": "time_us",
    "host time": "host_us",
    "error in ULP": "max_ulp",
}
# What a case answers to, by control. It has a dtype if any operand has.
_FILTERS: dict[str, Callable[[Row], list[str]]] = {
    "sweep": lambda row: [row["section"]],
    "op": lambda row: [row["op"]],
    "dtype": lambda row: row["dtype"].split("; "),
    "layout": lambda row: [layout_kind(row)],
}


def _chart(metric: charts.Metric, section: Section) -> Plot | None:
    if charts.is_size_sweep(section) and len({row["section"] for row in section.rows}) == 1:
        return charts.against_size(section, metric)
    # Of many cases, the slowest in GB/s would only be the smallest.
    is_crowded = len(section.cases) > _MOST_PLOTTED and not metric.is_time
    return charts.by_case(section.large if is_crowded else section, metric, _MOST_PLOTTED)


METRICS: dict[str, Callable[[Section], Plot | None]] = {
    "bandwidth": partial(_chart, charts.BANDWIDTH),
    "percent of copy": partial(_chart, charts.PERCENT_OF_COPY),
    "percent of limit": partial(_chart, charts.PERCENT_OF_LIMIT),
    "TFLOP/s": partial(_chart, charts.TFLOPS),
    "roofline": roofline,
    "time": partial(_chart, charts.TIME),
    "host time": partial(_chart, charts.HOST_TIME),
    "speed-up": partial(heatmaps.speedup, most=_MOST_PLOTTED),
    "error in ULP": heatmaps.ulp,
}


class _Box(widgets.VBox):
    def __repr__(self) -> str:
        """What a notebook shows if it was saved without its widgets' state."""
        return "The explorer needs a live kernel. Run this cell again."


class Explorer:
    """Each control offers only what has cases under the others' choices, so no choice is empty."""

    def __init__(self, run: Run) -> None:
        rows = [row | {"section": section.title} for section in split(run.rows) for row in section.rows]
        self._cases, self._meta, self._whole = Section(rows).cases, run.meta, overview(run)
        self._controls = {name: _dropdown(name) for name in ("impl", *_FILTERS, "baseline", "metric")}
        self._view, self._is_drawing = widgets.HTML(layout={"min_width": "0"}), False
        own = Section(rows).own
        self._offer("impl", own, "labkit" if "labkit" in own else next(reversed(own), None))
        # What the reader has picked. A value that other choices have forced gives way to it again.
        self._picked = {"metric": "percent of limit"} if Section(rows).rating is OF_LIMIT else {}
        self._redraw()
        for control in self._controls.values():
            control.observe(self._redraw, "value")
        bar = widgets.HBox([*self._controls.values()], layout={"flex_flow": "row wrap", "grid_gap": "0 16px"})
        self.widget = _Box([bar, self._view])

    def _redraw(self, change: Any = None) -> None:
        if self._is_drawing:  # new options change a control's value
            return
        if change:
            self._picked[change.owner.description] = change.new
        self._is_drawing = True
        try:
            self._narrow()
            self._view.value = (
                self._html() if self._chosen() else "This run has no rows of an impl under test."
            )
        finally:
            self._is_drawing = False

    def _narrow(self) -> None:
        for name in reversed(_FILTERS):  # another impl may lack what was chosen
            if not self._chosen():
                self._offer(name, [ALL])
        for name, values_of in _FILTERS.items():
            rows = (case[self._value("impl")] for case in self._chosen(but=name))
            self._offer(name, [ALL, *sorted({value for row in rows for value in values_of(row)} - {""})])
        impl = self._value("impl")
        timed = (row for case in self._chosen() if is_timed(case[impl]) for row in case.values())
        others = [row for row in timed if row["impl"] != impl and is_timed(row)]
        fastest = [FASTEST_PEER] if any(row["peer"] for row in others) else []
        self._offer_again("baseline", [*fastest, *distinct(row["impl"] for row in others)])
        shown = [row for section in self._sections() for row in section.timed]
        has = {name: any(row[column] is not None for row in shown) for name, column in _COLUMNS.items()}
        has["speed-up"] = bool(others)
        self._offer_again("metric", [name for name in METRICS if has[name]])

    def _chosen(self, but: str = "") -> list[Case]:
        impl = self._value("impl")
        wanted = {
            name: self._value(name)
            for name in _FILTERS
            if name != but and self._value(name) not in (ALL, None)
        }
        return [
            case
            for case in self._cases
            if impl in case and all(value in _FILTERS[name](case[impl]) for name, value in wanted.items())
        ]

    def _sections(self) -> list[Section]:
        impl, baseline = self._value("impl"), self._value("baseline")
        rows = [
            row
            for case in self._chosen()
            for row in case.values()
            if row["impl"] in (impl, baseline) or row["peer"]
        ]
        return [
            Section(group, subject=impl, baseline=baseline or "")
            for group in grouped(rows, device_label).values()
        ]

    def _html(self) -> str:
        sections, metric = self._sections(), self._value("metric")
        shown = [(section, metric and METRICS[metric](section)) for section in sections]
        chosen = overview(Run([row for section in sections for row in section.rows], self._meta))
        return render("explorer.html", **chosen, whole=self._whole, shown=shown)

    def _value(self, name: str) -> Any:
        return self._controls[name].value

    def _offer_again(self, name: str, options: list[str]) -> None:
        self._offer(name, options)
        picked = self._picked.get(name)
        self._controls[name].value = picked if picked in options else next(iter(options), None)

    def _offer(self, name: str, options: list[str], default: str | None = None) -> None:
        """The choice stays if it can. A control with nothing to choose is greyed out."""
        control = self._controls[name]
        chosen = control.value if control.value in options else default or next(iter(options), None)
        if list(control.options) != options:
            control.options = options
        control.value, control.disabled = chosen, len(options) < 2


def _dropdown(name: str) -> Any:
    layout = {"width": "auto", "max_width": "min(100%, 260px)"}
    return widgets.Dropdown(description=name, layout=layout, style={"description_width": "initial"})
