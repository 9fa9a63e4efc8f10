import pytest
from bs4 import BeautifulSoup
from matplotlib import pyplot

from labkit.report.display import METRICS
from labkit.runs.results import load
from tests.made_up_runs import row, run_of, size_sweep


def test_a_run_shows_its_table_and_each_plot_once():
    figures_before = pyplot.get_fignums()
    page = BeautifulSoup(run_of(row("<b>x"), row("cupy"))._repr_html_(), "html.parser")
    assert len(page.select("tbody tr")) == 2
    assert page.find("td", string="<b>x")
    assert [image["alt"].split()[0] for image in page.select("img")] == ["Percent", "Speed-up", "Largest"]
    assert pyplot.get_fignums() == figures_before  # a notebook shows whatever pyplot holds


def test_the_controls_of_a_saved_gpu_run_change_table_and_plot(tmp_path):
    pytest.importorskip("ipywidgets")
    run = run_of(*size_sweep(), *size_sweep(ops=["abs"], dtypes=["float16"]))
    controls, view = load(run.save(tmp_path)).explore().children
    op, dtype, layout, metric = controls.children
    assert [label for label, _ in layout.options] == ["all", "dense"]

    def shown(selector):
        return BeautifulSoup(view.value, "html.parser").select(selector)

    assert {cell.text for cell in shown("td:first-child")} == {"add"}
    dtype.value = "float16"
    assert view.value == "No rows match this choice."
    op.value = "abs"
    assert {cell.text for cell in shown("td:first-child")} == {"abs"}
    pictures = set()
    for metric.value in METRICS:
        pictures.add(shown("img")[0]["src"])
    assert len(pictures) == len(METRICS)
