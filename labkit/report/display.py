"""A run as a cell's output."""

from labkit.report.plots import suitable_plots
from labkit.report.render import overview, render
from labkit.report.sections import split
from labkit.runs.results import Run

MAX_SECTIONS, MAX_ROWS = 4, 200  # a cell's output is saved in its notebook


def run_html(run: Run) -> str:
    """The table, and the plots that suit it."""
    sections = split(run.rows)
    shown = [(section, suitable_plots(section)) for section in sections[:MAX_SECTIONS]]
    return render(
        "cell.html", **overview(run), shown=shown, hidden=len(sections) - len(shown), max_rows=MAX_ROWS
    )
