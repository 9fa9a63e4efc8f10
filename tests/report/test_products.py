"""Rows with products and precisions, wherever they are shown."""

import pytest
from matplotlib.collections import PathCollection

import labkit as lk
from labkit.report import tables
from labkit.report.plots import suitable_plots
from labkit.report.sections import split
from tests.made_up_runs import product_row, row, run_of


@pytest.fixture
def run():
    return run_of(
        *(
            each
            for size in (1000, 4000)
            for each in (
                product_row("exact", 80, size=size, products="float32", peak=50),
                product_row("quick", 50, size=size, products="tf32", peak=400, precision="tf32"),
            )
        )
    )


def test_the_table_has_the_precision_the_share_and_what_binds(run):
    table = tables.results(split(run.rows)[0].rows)
    cells = dict(zip(table.header, (cell.text for cell in table.rows[1]), strict=True))
    shown = [cells[name] for name in ("Impl", "Precision", "TFLOP/s", "% of limit", "Limit")]
    assert shown == ["quick", "tf32", "200", "50.0", "tf32 products"]


def test_a_table_without_products_has_none_of_their_columns():
    header = tables.results(split(run_of(row()).rows)[0].rows).header
    assert not {"Precision", "TFLOP/s", "% of limit", "Limit"} & set(header)


def test_means_are_of_the_limit_and_name_the_precision(run):
    (section,) = split(run.rows)
    scores = tables.scores(section)
    assert scores.header[2].startswith("% of limit")
    assert [(line[0].text, line[2].text) for line in scores.rows] == [
        ("exact", "80.0"),
        ("quick (tf32)", "50.0"),
    ]
    assert [cell.text for cell in tables.speedups(section).rows[0][:3]] == ["quick (tf32)", "exact", "5.00×"]


def test_a_peer_whose_precision_varies_says_so():
    rows = [row(), row("torch", precision="tf32"), row(size=10), row("torch", size=10)]
    assert split(run_of(*rows).rows)[0].impls == ["labkit", "torch (tf32 in some cases)"]


def test_a_comparison_says_that_the_precisions_differ(run):
    comparison = lk.compare(run, "exact", "quick")
    text = comparison.to_markdown()
    assert "quick (tf32) over exact" in text
    assert "**Precision:**" in text
    assert "| full | tf32 | 40.0 | 200 | 80.0 (float32 products) | 50.0 (tf32 products) |" in text
    assert comparison.df.after_precision.tolist() == ["tf32", "tf32"]


def test_two_runs_say_so_too():
    text = lk.compare(run_of(row(time_us=20)), run_of(row(precision="fast math"))).to_markdown()
    assert "new (fast math) over old" in text
    assert "**Precision:**" in text


def test_the_roofline_has_each_row_under_its_roof(run):
    (axes,) = run.plot("roofline").axes
    points = {
        tuple(point)
        for dots in axes.findobj(PathCollection)
        for point in dots.get_offsets().round(6).tolist()
    }
    assert points == {(round(x["flops"] / x["bytes"], 6), round(x["tflops"], 6)) for x in run.rows}
    assert {line.get_ydata()[-1] for line in axes.lines} == {50, 400}
    assert "roofline" in [plot.kind for plot in suitable_plots(split(run.rows)[0])]
    with pytest.raises(ValueError, match="TFLOP/s"):
        run_of(row()).plot("roofline")


@pytest.mark.slow
def test_the_report_and_the_explorer_show_them(run, tmp_path):
    summary = run.report(tmp_path).with_name("summary.md").read_text()
    assert all(text in summary for text in ("% of limit", "quick (tf32)", "tf32 products", "roofline.png"))
    from labkit.report.explorer import METRICS, Explorer  # the GPU tests are collected without ipywidgets

    explorer = Explorer(run)
    assert explorer._controls["impl"].value == "quick (tf32)"
    assert list(explorer._controls["metric"].options) == list(METRICS)
    explorer._controls["metric"].value = "roofline"
    assert 'alt="Roofline"' in explorer._view.value


def test_a_row_with_no_share_says_why_and_its_section_falls_back_to_copy_speed():
    from labkit.report.explorer import Explorer

    unrated = row("other", unrated="It masks.", limit="", pct_of_limit=None, size=10)
    run = run_of(product_row("mine", 50), unrated)
    assert split(run.rows)[0].rating.column == "pct_of_copy"
    assert "It masks." in Explorer(run)._whole["cautions"][0]


def test_a_saved_precision_outlives_its_column_and_an_edit_shows(run, tmp_path):
    table = run.save(tmp_path) / "results.csv"
    assert lk.load(tmp_path).rows == run.rows
    run.df.drop(columns=["precision", "pct_of_limit", "limit"]).to_csv(table, index=False)
    assert lk.load(tmp_path).rows == run.rows
    run.df.assign(precision="").to_csv(table, index=False)
    assert not lk.load(tmp_path).ok
