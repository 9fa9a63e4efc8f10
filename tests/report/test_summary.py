"""The report's first screen, and what a loaded run keeps for its report."""

import json
import re
from pathlib import Path

import numpy as np

import labkit as lk
from labkit.report.contests import against_peers
from labkit.report.page import write_report
from labkit.report.sections import split
from labkit.report.summary import summary
from labkit.report.tables import losses, results, speedups, verdicts
from tests.made_up_runs import HOST, row, run_of

PUBLISHED = Path(__file__).parents[2] / "reports"


def case(name, **times):
    return [row(impl, time, case=name, name=name, suite="s") for impl, time in times.items()]


def test_each_case_is_won_lost_or_too_close_against_its_fastest_peer():
    noisy = row("mine", case="noisy", name="noisy", suite="s", samples_us=[4, 5, 11] * 8)
    run = run_of(
        *case("won", mine=10, cupy=40, torch=20),
        *case("lost", mine=30, cupy=40, torch=20),
        *case("level", mine=10, cupy=10.1, torch=20),
        noisy,
        *case("noisy", cupy=10),
    )
    (contest,) = against_peers(split(run.rows))
    assert [match.row["name"] for match in contest.wins] == ["won"]
    assert [match.row["name"] for match in contest.losses] == ["lost"]
    ((impl, score),) = summary(split(run.rows))["scores"]
    assert impl == "mine"
    assert all(fact in score for fact in ("1 won", "2 too close", "1 lost", "50.0% slower than torch"))


def test_three_equal_operands_are_named_once():
    label = "attention " + "; ".join(["bfloat16[4x8x64]"] * 3)
    ((_, score),) = summary(split(run_of(*case(label, mine=30, torch=20)).rows))["scores"]
    assert "Largest loss: attention 3 × bfloat16[4x8x64], 50.0% slower" in score


def test_the_host_wins_nothing():
    assert against_peers(split(run_of(row("mine", 1.0, **HOST), row("numpy", **HOST)).rows)) == []


def test_a_wrong_case_and_a_wrong_peer_are_on_the_first_screen():
    wrong = [row(impl, case="b", name="b", suite="s", status="wrong") for impl in ("mine", "torch")]
    found = summary(split(run_of(*case("a", mine=10, torch=20), *wrong).rows))
    assert "| s | mine | 2 | 1 wrong |" in found["sweeps"].to_markdown()
    assert found["wrong_peers"] == "torch on b"


def test_the_summary_the_chapters_and_the_explorer_count_the_same_losses():
    run = lk.load(PUBLISHED)
    sections = split(run.rows)
    contests = against_peers(sections)
    assert sum(len(losses(each)) for each in sections) == sum(len(each.losses) for each in contests) > 0
    contest = next(each for each in contests if each.impl == "labkit")
    view = run.explore().children[1].value
    assert f"loses {len(contest.losses)} of {len(contest.matches)} cases" in view


def test_a_right_sum_shows_its_share_of_the_bound_and_a_wrong_one_its_ulp():
    op = lk.declare("total", reference=lambda x: x.sum(-1), inputs="x[m, n]", outputs="y[m]")
    cases = [lk.Case("f32[64x500]", values="signed")]
    impls = {"right": lambda x: x.sum(-1), "wrong": lambda x: x.sum(-1) * np.float32(1.5)}
    right, wrong = (lk.check(op, impl, cases=cases, backend="host") for impl in impls.values())
    assert ("max ULP" in str(right), "bound used" in str(right), "max ULP" in str(wrong)) == (
        False,
        True,
        True,
    )
    assert "Max ULP" not in verdicts([right.record()]).header
    first, second = split(lk.sweep(op, impls, cases=cases, backend="host", rounds=1).rows)[0].rows
    assert 0 <= first["bound_used"] <= 1
    assert [name for name in ("Max ULP", "Bound used") if name in results([first]).header] == ["Bound used"]
    assert [name for name in ("Max ULP", "Bound used") if name in results([second]).header] == ["Max ULP"]


def saved_with_a_study(folder, text, **meta):
    cell = {"cell_type": "markdown", "metadata": {"tags": ["report"]}, "source": text}
    run = run_of(row(), **meta)
    run.save(folder)
    (notebook := folder.with_suffix(".ipynb")).write_text(json.dumps({"cells": [cell]}))
    write_report(run, folder, [notebook])
    return folder


def test_loaded_runs_keep_their_notebooks_chapters_but_take_no_other_runs(tmp_path):
    first, second = (lk.load(saved_with_a_study(tmp_path / name, f"The {name}.")) for name in ("one", "two"))
    assert re.findall(r"The (one|two)\.", (first + second).report(tmp_path / "both").read_text()) == [
        "one",
        "two",
    ]
    (tmp_path / "one").rename(tmp_path / "old")
    saved_with_a_study(tmp_path / "one", "A later run.", created="2027-01-01T00:00:00Z")
    assert "A later run." not in first.report(tmp_path / "again").read_text()


def test_too_few_rounds_win_nothing():
    rows = [row("mine", samples_us=[5, 5, 5]), row("torch", samples_us=[10, 10, 10])]
    (contest,) = against_peers(split(run_of(*rows).rows))
    assert (len(contest.matches), contest.wins) == (1, [])


def test_a_peer_of_one_pass_does_not_hide_a_loss_to_a_peer_of_two():
    rows = [row("mine", 30.0, both_passes=True), row("torch", 20.0, both_passes=True), row("cupy", 5.0)]
    (contest,) = against_peers(split(run_of(*rows).rows))
    assert [match.rival["impl"] for match in contest.losses] == ["torch"]


def sweep_of(notebook, **times):
    return [
        row(impl, time, size=size, notebook=notebook, sweep=1)
        for size in (10, 100, 1000)
        for impl, time in times.items()
    ]


def test_an_impls_total_has_the_sweeps_whose_line_shows_another():
    rows = sweep_of("a.ipynb", mine=5, torch=10) + sweep_of("b.ipynb", naive=90, mine=50, other=5, torch=10)
    scores = dict(summary(split(run_of(*rows).rows))["scores"])
    assert list(scores) == ["mine", "other"]  # a step that no line shows gets no sentence
    assert "in 6 cases: 3 won, 0 too close to call, 3 lost" in scores["mine"]


def test_a_name_that_is_a_peer_elsewhere_does_not_meet_itself():
    own = [each | {"peer": each["impl"] == "cupy"} for each in sweep_of("a.ipynb", torch=5, cupy=10)]
    scores = dict(summary(split(run_of(*own, *sweep_of("b.ipynb", mine=5, torch=10)).rows))["scores"])
    assert "in 3 cases" in scores["torch"]


def test_a_speed_up_says_if_it_covers_only_some_cases():
    rows = sweep_of("a.ipynb", mine=5, torch=10)
    assert "| 2.00× |" in summary(split(run_of(*rows).rows))["sweeps"].to_markdown()
    rows = [x | {"status": "error"} if x["peer"] and x["elements"] > 10 else x for x in rows]
    sections = split(run_of(*rows).rows)
    for table in (summary(sections)["sweeps"], speedups(*sections)):
        assert "| 2.00× on 1 of 3 |" in table.to_markdown()
