import io

import pytest
from matplotlib.text import Text
from PIL import Image

from labkit import Run, compare
from labkit.report.charts import MAX_CASES
from labkit.report.figure import styles
from labkit.report.plots import KINDS, suitable_plots
from labkit.report.sections import split
from labkit.report.tables import scores, speedups
from tests.made_up_runs import AWKWARD_NAMES, HOST, row, run_of, size_sweep


def texts(figure):
    return [text.get_text() for text in figure.findobj(Text)]


def kinds(rows):
    return [[plot.kind for plot in suitable_plots(section)] for section in split(run_of(*rows).rows)]


def test_each_kind_of_sweep_gets_its_own_plots():
    suite = [
        row(impl, size=size, name=f"n{size}", suite="s") for size in (1, 2, 3) for impl in ("labkit", "cupy")
    ]
    study = [row(impl, notebook="study") for impl in ("naive", "tuned")]
    assert kinds(size_sweep() + suite + study) == [
        ["bandwidth", "speedup", "ulp"],
        ["cases", "ulp"],
        ["steps"],
    ]


def test_steps_lead_to_labkit_and_show_errors_only_if_there_are_any():
    assert kinds([row("naive", max_ulp=1), row("labkit")]) == [["steps", "ulp"]]
    assert kinds([row("labkit"), row("unfused")]) == [["cases", "speedup", "ulp"]]


def test_each_way_to_broadcast_gets_a_panel_of_its_own():
    rows = [
        row(size=n, case=shape, shape=shape)
        for n in (10, 100, 1000)
        for shape in (f"{n}x{n}; {n}x{n}", f"{n}x{n}; {n}", f"{n}x{n}; {n}x1")
    ]
    figure = run_of(*rows).plot("bandwidth")
    assert [axes.get_title("left") for axes in figure.axes] == ["same shapes", "*x*; *", "*x*; *x1"]
    assert not any("dense" in text for text in texts(figure))


def test_a_scalar_operand_makes_no_column_of_its_own():
    fills = [each | {"shape": f"{each['shape']}; scalar"} for each in size_sweep(ops=["masked_fill"])]
    (axes,) = run_of(*size_sweep(), *fills).plot("speedup").axes
    assert [label.get_text() for label in axes.get_xticklabels()] == ["10", "1000", "100000"]


def test_bandwidth_has_a_line_for_each_impl_and_the_ceiling():
    figure = run_of(*size_sweep(ops=("add", "abs"))).plot("bandwidth")
    assert [axes.get_title("left") for axes in figure.axes] == ["add", "abs"]
    labkit, cupy, ceiling = figure.axes[0].lines
    assert list(labkit.get_xdata()) == [1e5, 1e7, 1e9]
    assert [line.get_ydata()[0] for line in (labkit, cupy, ceiling)] == pytest.approx([1000, 500, 1000])


@pytest.mark.parametrize(
    ("impls", "title"),
    [
        (("torch", "cupy", "labkit"), "Speed-up of labkit over cupy"),
        (("torch", "numpy", "labkit"), "Speed-up of labkit over numpy"),
        (("before", "after"), "Speed-up of after over before"),
    ],
)
def test_speedup_is_over_the_first_peer_or_else_the_first_impl(impls, title):
    run = run_of(*(row(impl, 2.0**-index) for index, impl in enumerate(impls)))
    assert {title, "2.00"} <= set(texts(run.plot("speedup")))


def test_steps_show_each_gain_over_the_last_right_step():
    run = run_of(row("naive", 40.0), row("broken", status="wrong"), row("tuned", 10.0), row("cupy", 20.0))
    assert [text.get_text() for text in run.plot("steps").axes[0].texts] == [
        "25%",
        "wrong",
        "100%   4.00×",
        "50%",
    ]


def test_means_are_over_the_cases_that_the_impls_share():
    # The second impl is twice as fast, and wrong on the cases where the first is slow.
    right = [row(impl, t, case=f"a{n}") for n in range(3) for impl, t in (("naive", 40.0), ("tuned", 20.0))]
    wrong = [
        row(impl, 4000.0, case=f"b{n}", status=s)
        for n in range(3)
        for impl, s in (("naive", "ok"), ("tuned", "wrong"))
    ]
    run = run_of(*right, *wrong)
    (axes,) = run.plot("steps").axes
    assert [bar.get_width() for bar in axes.patches] == pytest.approx([25, 50])
    assert [text.get_text() for text in axes.texts] == ["25%", "50%   2.00×   wrong in 3 of 6"]
    assert "the 3 shared cases of 6" in axes.get_title("left")
    table = scores(*split(run.rows)).to_markdown()
    for text in (
        "mean of the 3 shared cases of 6",
        "| naive | 6 | 25.0 | 2.50 | 25.0 | 0.250 |",
        "| tuned | 3 | 50.0 |",
    ):
        assert text in table


def test_errors_stand_out_from_many_exact_results():
    exact = [row(op=f"op{number}") for number in range(8)]
    run = run_of(*exact, row(op="power", max_ulp=3), row(op="abs", status="wrong", max_ulp=2**64 - 1))
    (axes,) = run.plot("ulp").axes
    lines = [label.get_text() for label in axes.get_yticklabels()]
    assert lines == ["power · float32", "abs · float32", "the other 8 ops and dtypes"]
    assert [text.get_text() for text in axes.texts] == ["3", "NaN", "0"]


def test_of_too_many_cases_the_worst_are_drawn():
    run = run_of(*(row(time_us=float(n), name=f"n{n}", case=f"n{n}") for n in range(1, MAX_CASES + 2)))
    shown = texts(run.plot("cases"))
    assert f"n{MAX_CASES + 1}" in shown
    assert "n1" not in shown
    assert any(f"the worst {MAX_CASES} of {MAX_CASES + 1} cases" in text for text in shown)


@pytest.mark.parametrize("kind", KINDS)
def test_host_rows_get_a_plot_of_their_own_that_says_host(kind):
    shown = texts((run_of(*size_sweep(tflops=1)) + run_of(*size_sweep(tflops=1, **HOST))).plot(kind))
    assert [text.split(" · ")[0] for text in shown if "H100" in text or "CPU" in text] == [
        "NVIDIA H100",
        "host (Some CPU)",
    ]


def test_a_users_text_is_drawn_as_it_is():
    figure = run_of(
        *(row(name, op=r"$\op$", size=size) for name in AWKWARD_NAMES for size in range(1, 6))
    ).plot()
    assert Image.open(io.BytesIO(figure._repr_png_())).width == 1200  # as a formula, $\frac$ would raise
    (legend,) = (legend for strip in figure.subfigs for legend in strip.legends)
    assert [text.get_text().replace(r"\$", "$") for text in legend.get_texts()][:-1] == AWKWARD_NAMES


def test_what_cannot_be_plotted_says_why():
    with pytest.raises(ValueError, match="Did you mean 'speedup'"):
        run_of(row()).plot("speed-up")
    with pytest.raises(ValueError, match="no case with two timed impls"):
        run_of(row()).plot("speedup")
    with pytest.raises(ValueError, match="no timed row"):
        run_of(row(status="crashed")).plot()


@pytest.mark.parametrize("kind", ["steps", "cases"])
@pytest.mark.parametrize(("where", "scale"), [({}, "linear"), (HOST, "log")])
def test_numpy_does_not_flatten_a_plot_of_the_host(where, scale, kind):
    run = run_of(row("naive", 2e4, **where), row("tuned", 1e4, **where), row("numpy", 20, **where))
    assert run.plot(kind).axes[0].get_xscale() == scale


def named(impl, name, time_us=10, **columns):
    return row(impl, time_us, case=name, name=name, suite="s", **columns)


def test_the_line_of_no_gain_has_the_baselines_name():
    shown = texts(run_of(named("labkit", "a"), named("torch", "a", 20)).plot("speedup"))
    assert "torch" in shown
    assert "copy" not in shown


@pytest.mark.parametrize("suite", [True, False])
@pytest.mark.parametrize("wrong", ["a", "ab"])
def test_of_two_impls_a_wrong_first_stays_the_baseline_and_explains_the_gap(wrong, suite):
    rows = []
    for size, name in enumerate("ab", 1):
        rows += [named("before", name, 20, size=size, status="wrong" if name in wrong else "ok")]
        rows += [named("after", name, size=size)]
    shown = texts(run_of(*(each if suite else each | {"name": ""} for each in rows)).plot("speedup"))
    assert shown[0].startswith("Speed-up of after over before")
    assert shown.count("before: wrong") == len(wrong)


def test_a_plot_a_table_and_a_comparison_give_one_speed_up():
    samples = {"before": [10.0, 20.0, 30.0] * 3, "after": [5.0, 4.0, 15.0] * 3}  # the medians' ratio is 4
    common = {"case": "add 8", "op": "add", "status": "ok", "backend": "cuda"}
    rows = [common | {"impl": n, "time_us": sorted(s)[4], "samples_us": s} for n, s in samples.items()]
    run = Run(rows, {})
    (section,) = split(run.rows)
    assert [gain for _, gain in section.speedups("after", "before")] == [2]
    assert compare(run, "before", "after").df.speedup.tolist() == [2]


def test_a_steps_gain_is_the_tables_though_a_peer_lacks_a_case():
    rows = [named("peer", "0", peer=True), named("peer", "1", peer=True, status="unsupported")]
    for name, gain in zip("01234", (2, 8, 4, 4, 4), strict=True):
        rows += [named("before", name, 10 * gain), named("after", name, 10)]
    run = run_of(*rows)
    assert "4.000×" in compare(run, "before", "after").to_markdown()
    assert any(text.endswith(" 4.00× on 5 cases") for text in texts(run.plot("steps")))


def test_speed_ups_are_over_the_first_right_impl():
    run = run_of(row("draft", status="wrong"), row("naive", 40.0), row("tuned", 10.0))
    assert "| tuned | naive | 4.00× |" in speedups(*split(run.rows)).to_markdown()
    assert "4.00" in texts(run.plot("speedup"))


def test_the_axis_and_the_subtitle_are_of_the_cases_that_are_drawn():
    near = [named(impl, f"n{n}") for n in range(MAX_CASES) for impl in ("labkit", "cupy")]
    figure = run_of(*near, named("labkit", "far"), named("cupy", "far", 10_000)).plot("speedup")
    assert figure.axes[0].get_xlim()[1] < 2
    assert any(f"the worst {MAX_CASES} of {MAX_CASES + 1}" in text for text in texts(figure))


def test_a_long_note_starts_with_what_is_wrong():
    skipped = [named(f"a long name {n}", "a", status="unsupported", peer=True) for n in range(4)]
    figure = run_of(named("labkit", "a"), *skipped, named("torch", "a", status="wrong")).plot("cases")
    (note,) = figure.axes[0].texts
    assert note.get_text() == "torch: wrong, and 4 more"


def test_many_impls_can_be_told_apart():
    peers = ["labkit", "cupy", "numpy", "torch", "torch.compile", "jax"]
    found = list(styles([*peers, *(f"step {n}" for n in range(60))]).values())
    assert len({style["color"] for style in found[:18]}) == 18
    assert len({tuple(style.values()) for style in found}) == len(found)


def test_a_step_from_two_passes_to_one_is_no_gain():
    run = run_of(row("function", 20.0, both_passes=True), row("backward", 10.0))
    assert "100%   one pass against two" in texts(run.plot("steps"))
    assert "one pass against two" in texts(run.plot("speedup"))
