from importlib import import_module
from pathlib import Path

import pytest
from bs4 import BeautifulSoup

import labkit as lk
from labkit.report.figure import Plot
from tests.made_up_runs import product_row, row, run_of, size_sweep, verdict

ROOT = Path(__file__).parents[2]


@pytest.fixture
def explorer():
    """Imported late: the GPU tests are collected where there may be no ipywidgets."""
    return import_module("labkit.report.explorer")


class Page:
    def __init__(self, run):
        bar, self.view = run.explore().children
        self.controls = {control.description: control for control in bar.children}

    def choose(self, **choices):
        for name, value in choices.items():
            self.controls[name].value = value

    def options(self, name):
        return list(self.controls[name].options)

    def select(self, selector):
        return BeautifulSoup(self.view.value, "html.parser").select(selector)

    def table(self, name):
        return [[cell.text for cell in line.select("td")] for line in self.select(f".lk-{name} tbody tr")]


def case(name, times, **columns):
    return [row(impl, time, case=name, name=name, **columns) for impl, time in times.items()]


@pytest.fixture
def page(tmp_path):
    run = run_of(
        *case("won", {"labkit": 10, "cupy": 30, "torch": 20}),
        *case("permuted", {"labkit": 40, "cupy": 80, "torch": 20}, layout="dense; permuted:1,0"),
        *case("masked", {"labkit": 12, "cupy": 10}, op="masked_fill", dtype="float16; bool; scalar"),
        *case("alone", {"labkit": 20}, op="abs", shape="1000; 1"),
    )
    return Page(lk.load(run.save(tmp_path)))


def test_it_opens_on_the_losses_and_the_worst_layout(page):
    headline = page.select("strong")[0].text
    assert all(fact in headline for fact in ("labkit", "2 of 3", "fastest peer"))
    assert [line[:4] for line in page.table("losses")] == [
        ["permuted", "100.0%", "torch", "transposed"],
        ["masked", "20.0%", "cupy", "dense"],
    ]
    assert [(line[0], line[3]) for line in page.table("layouts")] == [
        ("transposed", "25.0"),
        ("broadcast", "50.0"),
        ("dense", "83.3"),
    ]


def test_a_norms_weight_is_no_broadcast_and_a_random_case_says_what_it_is():
    case = lk.Case("f32[64x33]; f32[33]", name="long_rows.6")
    page = Page(lk.sweep(lk.rms_norm, cases=[case], backend="host", rounds=3))
    ((layout, *_, worst, _, _),) = page.table("layouts")
    assert (layout, worst) == ("dense", "long_rows.6 (rms_norm float32[64x33]; float32[33])")


def test_a_case_that_is_bound_by_its_launch_does_not_make_a_layout_the_worst():
    tiny, large = row(time_us=1000, size=1), row(time_us=200, size=10**4, layout="cropped")
    page = Page(run_of(tiny, large))
    assert [(line[0], line[3]) for line in page.table("layouts")] == [("cropped", "50.0")]
    assert "64 MB" in page.view.value


def test_it_says_what_is_amiss_in_the_whole_run():
    text = Page(run_of(*size_sweep(), verdicts=[verdict(False)], unfinished=True)).view.value
    assert "rejected: labkit as add" in text
    assert "cut short" in text


def test_the_baseline_can_be_chosen(page):
    assert page.options("baseline") == ["fastest peer", "cupy", "torch"]
    page.choose(baseline="cupy")
    assert [line[0] for line in page.table("losses")] == ["masked"]


def test_choices_narrow_each_other(page):
    page.choose(dtype="float16")
    assert page.options("op") == ["all", "masked_fill"]
    assert page.options("layout") == ["all", "dense"]
    assert page.options("baseline") == ["fastest peer", "cupy"]
    page.choose(dtype="all", op="abs")
    assert page.options("baseline") == []
    assert "has no baseline" in page.view.value


def test_another_impl_drops_the_choices_that_it_lacks():
    page = Page(run_of(row("labkit"), row("mine", op="abs", sweep=1)))
    page.choose(op="add")
    page.choose(impl="mine")
    assert (page.controls["op"].value, page.table("rows")[0][0]) == ("all", "abs")


def test_each_metric_has_its_own_plot(explorer):
    rows = [product_row(impl, size / 100, size=size) for size in (1000, 4000) for impl in ("labkit", "cupy")]
    page, pictures = Page(run_of(*rows)), set()
    for metric in explorer.METRICS:
        page.choose(metric=metric)
        pictures.add(page.select("img")[0]["src"])
    assert len(pictures) == len(explorer.METRICS)


def test_an_empty_run_says_so():
    assert "no rows" in Page(run_of()).view.value


def test_a_baseline_that_an_op_has_forced_does_not_stick(page):
    page.choose(op="masked_fill")
    page.choose(op="abs")
    page.choose(op="all")
    assert page.controls["baseline"].value == "fastest peer"
    page.choose(baseline="torch")
    page.choose(op="masked_fill")
    page.choose(op="all")
    assert page.controls["baseline"].value == "torch"


def test_only_what_has_figures_is_offered():
    page = Page(run_of(row("labkit"), row("torch", status="unsupported")))
    assert page.options("baseline") == []
    assert "speed-up" not in page.options("metric")


@pytest.mark.slow
def test_no_choice_on_the_published_run_is_empty(monkeypatch):
    monkeypatch.chdir(ROOT / "notebooks")  # where `make lab` starts a kernel
    monkeypatch.setattr(Plot, "png", b"")
    page = Page(lk.load("reports"))
    for metric in page.options("metric"):
        page.choose(metric=metric)
        assert page.select("img"), metric
    page.choose(metric="speed-up")
    for baseline in page.options("baseline"):
        page.choose(baseline=baseline)
        assert page.select("img"), baseline
        assert page.table("layouts")
        assert "has no baseline" not in page.view.value
    page.choose(dtype="float16")
    assert "masked_fill" in page.options("op")
    for layout in page.options("layout")[1:]:
        page.choose(op="all", layout=layout)
        for op in page.options("op")[:4]:
            page.choose(op=op)
            assert {line[0] for line in page.table("layouts")} == {layout}
