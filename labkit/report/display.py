"""A run in a notebook: as a cell's output, and under controls."""

from collections.abc import Callable
from functools import partial
from typing import Any

from labkit.report import charts, heatmaps
from labkit.report.figure import Plot
from labkit.report.plots import suitable_plots
from labkit.report.render import overview, render
from labkit.report.sections import Section, brief, distinct, split
from labkit.runs.results import Run

MAX_SECTIONS, MAX_ROWS = 4, 200  # a cell's output is saved in its notebook
FILTERS = ("op", "dtype", "layout")


def _chart(metric: charts.Metric, section: Section) -> Plot | None:
    return (charts.against_size if charts.is_size_sweep(section) else charts.by_case)(section, metric)


METRICS: dict[str, Callable[[Section], Plot | None]] = {
    "bandwidth": partial(_chart, charts.BANDWIDTH),
    "percent of copy": partial(_chart, charts.PERCENT_OF_COPY),
    "time": partial(_chart, charts.TIME),
    "host time": partial(_chart, charts.HOST_TIME),
    "speed-up": heatmaps.speedup,
    "error in ULP": heatmaps.ulp,
}


def run_html(run: Run, metric: str | None = None) -> str:
    """The table and the plots that suit it; or one metric's plot, which then goes above the table."""

    def plots(section: Section) -> list[Plot]:
        return list(filter(None, [METRICS[metric](section)])) if metric else suitable_plots(section)

    sections = split(run.rows)
    shown = [(section, plots(section)) for section in sections[: None if metric else MAX_SECTIONS]]
    hidden = len(sections) - len(shown)
    return render(
        "cell.html", **overview(run), shown=shown, hidden=hidden, max_rows=MAX_ROWS, exploring=bool(metric)
    )


def explorer(run: Run) -> Any:
    try:
        import ipywidgets as widgets
    except ImportError as error:
        raise ImportError(
            "explore() needs ipywidgets: pip install ipywidgets. run.plot() does not."
        ) from error

    def control(name: str, options: list[Any]) -> Any:
        return widgets.Dropdown(
            description=name,
            options=options,
            layout={"width": "auto"},
            style={"description_width": "initial"},
        )

    def choices(column: str) -> list[tuple[str, str | None]]:
        return [
            ("all", None),
            *((value, value) for value in distinct(brief(row[column]) for row in run.rows)),
        ]

    filters = {column: control(column, choices(column)) for column in FILTERS}
    if run.rows:
        filters["op"].index = 1  # one op draws at once; all of them can take seconds
    metric, view = control("metric", list(METRICS)), widgets.HTML()

    def redraw(change: object = None) -> None:
        chosen = {column: box.value for column, box in filters.items() if box.value is not None}
        rows = [
            row for row in run.rows if all(brief(row[column]) == value for column, value in chosen.items())
        ]
        view.value = run_html(Run(rows, {}), metric.value) if rows else "No rows match this choice."

    controls = [*filters.values(), metric]
    for box in controls:
        box.observe(redraw, "value")
    redraw()
    return widgets.VBox(
        [widgets.HBox(controls, layout={"flex_flow": "row wrap", "grid_gap": "0 16px"}), view]
    )
