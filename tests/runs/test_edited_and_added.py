"""Neither editing a run's table nor adding runs may make a pass or a speed-up."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import labkit as lk
from labkit.text.markdown import escape, to_html
from tests.made_up_runs import row, run_of, size_sweep, verdict

PLANTED = Path(__file__).parents[1] / "fixtures" / "planted"


def edited(folder, edit):
    edit(pd.read_csv(folder / "results.csv")).to_csv(folder / "results.csv", index=False)
    return lk.load(folder)


def summary(run, folder):
    return run.report(folder).with_name("summary.md").read_text()


def test_a_table_without_its_failed_rows_is_no_pass(tmp_path):
    run = run_of(row(), row("cupy", 20), row(size=7, status="wrong"), row("cupy", size=7))
    filtered = edited(run.save(tmp_path / "run"), lambda table: table.query("elements != 7"))
    assert not filtered.ok
    assert not (run_of(row()) + filtered).ok
    assert not lk.load(filtered.save(tmp_path / "copy")).ok
    assert lk.compare(filtered, "cupy", "labkit").slower_than(5)
    text = summary(filtered, tmp_path / "run")
    assert "**Incomplete.**" in text
    assert "lacks 2 rows" in text


def pasted(table):
    table.iloc[1] = table.iloc[0]
    return table


def cell(row, column, value):
    def edit(table):
        table.loc[row, column] = value
        return table

    return edit


@pytest.mark.parametrize(
    "edit",
    [
        pasted,
        cell(1, "status", "unsupported"),
        cell(1, "peer", True),
        lambda table: cell(1, "time_us", 10.0)(cell(1, "status", "ok")(table)),
        lambda table: cell(1, "case", table.case[1])(pasted(table.copy())),
    ],
)
def test_no_edit_makes_a_wrong_row_pass(tmp_path, edit):
    run = edited(run_of(row(), row(size=7, status="wrong")).save(tmp_path / "run"), edit)
    assert not run.ok
    assert not (run_of(row()) + run).ok
    assert not edited(run.save(tmp_path / "copy"), lambda table: table.drop(columns="unverified")).ok


@pytest.mark.parametrize(
    "edit",
    [
        cell(1, "time_us", 9.0),
        cell(1, "pct_of_copy", 99.0),
        cell(1, "status", "ok"),
        cell(1, "max_ulp", 0),
        cell(1, "warning", ""),
        lambda table: table.assign(impl=["after", "before"]),
        lambda table: pd.concat([table, table.tail(1).assign(case="another")]),
    ],
)
def test_an_edited_table_is_no_pass_and_no_speed_up(tmp_path, edit):
    after = row("after", 20, status="inexact", max_ulp=9, warning="throttled")
    run = edited(run_of(row("before"), after).save(tmp_path), edit)
    assert not run.ok
    assert lk.compare(run, "before", "after").to_markdown().startswith("**Not a pass:**")
    assert "**Unverified.**" in summary(run, tmp_path)


@pytest.mark.parametrize(
    "edit",
    [
        pasted,
        cell(0, "time_us", 100.0),
        cell(0, "status", "unsupported"),
        lambda table: table.assign(status="ok"),
        lambda table: table.assign(status="ok", time_us=table.time_us.fillna(1)),
    ],
)
def test_edits_show_in_a_run_of_the_first_release(tmp_path, edit):
    folder = shutil.copytree(PLANTED.with_name("run-v1"), tmp_path / "run")
    assert edited(folder, lambda table: table.round(1)).ok
    assert not edited(folder, edit).ok


def test_a_run_without_its_own_record_is_no_pass(tmp_path):
    folder = run_of(row(), verdicts=[verdict(False)]).save(tmp_path / "run")
    shutil.copy(run_of(row(time_us=12)).save(tmp_path / "other") / "run.json", folder)
    assert not lk.load(folder).ok
    (folder / "run.json").unlink()
    assert not lk.load(folder).ok
    assert not lk.load(lk.load(folder / "results.csv").save(tmp_path / "copy")).ok

    (run_of(verdicts=[verdict(False)]).save(tmp_path / "checks") / "run.json").unlink()
    with pytest.raises(ValueError, match=r"no run\.json"):
        lk.load(tmp_path / "checks")


def test_what_a_spreadsheet_does_to_names_and_figures_is_undone(tmp_path):
    def saved_again(table):  # in which the impl 007 has become 7
        return table.round(1).drop(columns=["notebook", "sweep", "peer"]).iloc[::-1]

    rows = row("007", 1.26, notebook="n", sweep=1), row("008", 2.5, notebook="n", sweep=1, peer=True)
    run = run_of(*rows)
    loaded = edited(run.save(tmp_path), saved_again)
    assert (loaded.rows, loaded.ok) == (run.rows, True)


def test_samples_do_not_overrule_other_times(tmp_path):
    folder = run_of(row("before", 20), row("after", 10)).save(tmp_path)
    comparison = lk.compare(edited(folder, lambda table: table.assign(time_us=[20, 40])), "before", "after")
    assert list(comparison.df.speedup) == [0.5]
    assert "interleaved rounds" not in comparison.to_markdown()


@pytest.mark.parametrize("decimals", [0, 1, 2])
def test_rounded_times_keep_their_samples(tmp_path, decimals):
    folder = run_of(row(time_us=1.2345)).save(tmp_path)
    assert edited(folder, lambda table: table.round(decimals)).rows[0]["samples_us"] == [1.2345] * 24


def test_sorting_changes_no_figure(tmp_path):
    run = run_of(row("mine", 30, notebook="n", sweep=1), row("mine", 10, notebook="n", sweep=2))
    assert edited(run.save(tmp_path), lambda table: table.sort_values("time_us")).rows == run.rows
    alone = lk.load(shutil.copy(tmp_path / "results.csv", tmp_path / "alone.csv"))
    assert list(lk.compare(run, alone).df.speedup) == [1, 1]


def test_a_profile_whose_columns_are_gone_is_left_out(tmp_path):
    folder = shutil.copytree(PLANTED, tmp_path / "run")
    bare = edited(folder, lambda table: table[["case", "impl", "status", "time_us"]])
    assert not bare.profiles
    assert bare.report(folder).exists()


def test_a_profile_repeats_what_is_doubtful_in_a_row():
    profile = lk.load(PLANTED).profiles[0]
    profile.rows[0].update(status="inexact", max_ulp=8000, warning="The GPU was throttled.")
    for said in ("at 8000 ULP", "The GPU was throttled"):
        assert said in repr(profile)
        assert said in profile.to_markdown()


def test_a_sweep_that_timed_nothing_fails_any_sum():
    good, idle = run_of(row()), run_of(row(op="mul", status="unsupported"), row("cupy", op="mul"))
    assert not (good + idle).ok
    assert not (idle + good).ok


def test_added_runs_keep_their_losses(tmp_path):
    slow = run_of(row("mine", 30), row("cupy", 10))
    fast = run_of(row("other", 5, op="mul"), row("cupy", 10, op="mul"))
    assert "200.0%" in summary(slow + fast, tmp_path)


def test_a_comparison_names_every_added_runs_commit():
    first, second = (
        run_of(row("before", size=size), row("after", size=size), commit=commit, command=f"make {commit}")
        for size, commit in ((10, "aaa"), (20, "bbb"))
    )
    text = lk.compare(first + second, "before", "after").to_markdown()
    assert "commit aaa and bbb" in text
    assert "make aaa\nmake bbb" in text


def test_saving_leaves_no_report_of_another_outcome(tmp_path):
    good = run_of(row())
    assert "**Passed.**" in summary(good, tmp_path)
    (good + run_of(row(status="wrong"))).save(tmp_path)
    assert "**Failed.**" in (tmp_path / "summary.md").read_text()


@pytest.mark.parametrize("name", ["summary.md", "index.html", "plots/add-speedup.png"])
def test_a_report_overwrites_no_file_of_the_users(tmp_path, name):
    (tmp_path / "plots").mkdir()
    (tmp_path / name).write_text("Made with `labkit report`.")
    run = run_of(*size_sweep())
    with pytest.raises(FileExistsError, match=name):
        run.report(run.save(tmp_path))
    assert (tmp_path / name).read_text() == "Made with `labkit report`."


@pytest.mark.parametrize("name", ["- x", "+ x", "1. x", "12) x"])
def test_a_name_does_not_start_a_list(name):
    assert to_html(escape(name)) == f"<p>{name}</p>\n"
