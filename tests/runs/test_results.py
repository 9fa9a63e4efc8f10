import csv
import json
import os

import numpy as np
import pytest

from labkit.runs.folder import Journal, read_folder
from labkit.runs.results import Run, load
from labkit.runs.rows import COLUMNS
from tests.made_up_runs import AWKWARD_NAMES, HOST, row, run_of, verdict


@pytest.fixture
def run():
    return run_of(
        row("labkit", samples_us=[1.234, 1.25, 1.2], guarded=True),
        row("cupy", 2500.5, status="inexact", max_ulp=2**53 + 1),
        row("mine", status="wrong", max_ulp=2**64 - 1, detail="got nan\nwanted 1.0"),
        row("theirs", status="unsupported"),
        verdicts=[verdict(max_ulp=2**64 - 1)],
    )


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def save_again_in_german(path):
    """As Excel does there, after a sort and with a title added."""

    def respelled(column, cell):
        if COLUMNS[column] is bool:
            return {"True": "WAHR", "False": "FALSCH"}[cell]
        if COLUMNS[column] is int and len(cell) > 11:
            cell = f"{int(cell):.5E}"
        elif COLUMNS[column] is not str and cell:
            cell = f"{COLUMNS[column](cell):,}"
        return cell if COLUMNS[column] is str else cell.translate(str.maketrans(".,", ",."))

    with path.open(newline="", encoding="utf-8") as file:
        header, *records = csv.reader(file)
    body = [[respelled(*pair) for pair in zip(header, record, strict=True)] for record in reversed(records)]
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";").writerows([["Messung"], [], header, *body, [""] * len(header)])


def test_a_run_comes_back_exactly(run, tmp_path):
    loaded = load(run.save(tmp_path / "new" / "folder"))
    assert (loaded.rows, loaded.meta, loaded.verdicts) == (run.rows, run.meta, run.verdicts)
    assert set(contents(tmp_path / "new" / "folder")) == {"results.csv", "run.json"}


def test_df_keeps_large_distances_beside_missing_ones(run):
    assert list(run.df.columns) == list(COLUMNS)
    assert run.df["max_ulp"].tolist()[:3] == [0, 2**53 + 1, 2**64 - 1]
    assert run.df["max_ulp"].isna().tolist() == [False, False, False, True]
    assert run.df["time_us"].isna().tolist() == [False, False, True, True]


def test_numpy_values_and_empty_runs_are_saved(tmp_path):
    run = run_of(row(max_ulp=np.uint64(2**64 - 1), gbps=np.float32("nan")), seed=np.int64(3))
    loaded = load(run.save(tmp_path / "numpy"))
    assert (loaded.rows[0]["max_ulp"], loaded.rows[0]["gbps"], loaded.meta["seed"]) == (2**64 - 1, None, 3)
    assert load(Run([], {}).save(tmp_path / "empty")).df.shape == (0, len(COLUMNS))


def test_a_users_text_is_no_formula_and_comes_back(tmp_path):
    run = run_of(*map(row, AWKWARD_NAMES))
    with (run.save(tmp_path) / "results.csv").open(newline="", encoding="utf-8") as file:
        assert not [cell for record in csv.reader(file) for cell in record if cell.startswith(("=", "-"))]
    assert load(tmp_path).rows == run.rows


def test_a_huge_or_binary_log_does_not_spoil_the_table(tmp_path):
    run_of(row(status="error", detail="log\0" + "x" * 200_000)).save(tmp_path)
    assert load(tmp_path).rows[0]["detail"].startswith("log\ufffdxxx")


def test_saving_never_overwrites_another_run(run, tmp_path):
    before = contents(run.save(tmp_path))
    for other in (run_of(row(time_us=3.0)), Run(run.rows, run.meta), Run(run.rows, {}, run.verdicts)):
        with pytest.raises(FileExistsError, match="another run"):
            other.save(tmp_path)
    assert contents(tmp_path) == before


def test_a_run_may_be_saved_again_or_with_more_rows(run, tmp_path):
    run.save(tmp_path)
    run.save(tmp_path)
    assert len(load((run + run_of(row(op="abs"))).save(tmp_path)).rows) == 5


def test_a_save_that_fails_changes_nothing(run, tmp_path, monkeypatch):
    before, synced = contents(run.save(tmp_path)), []

    def full_at_the_second_file(descriptor):
        if synced:
            raise OSError("No space left on device")
        synced.append(descriptor)

    monkeypatch.setattr(os, "fsync", full_at_the_second_file)
    with pytest.raises(OSError, match="No space"):
        (run + run_of(row(op="abs"))).save(tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("left", ["its claim", "its table", "an empty page", "half a plot"])
def test_a_save_or_report_that_was_killed_can_be_repeated(tmp_path, left):
    run = run_of(row(), row("cupy", 20))
    plot = next((run.report(run.save(tmp_path)).parent / "plots").iterdir())
    for name in ("run.json", "index.html", "summary.md"):
        (tmp_path / name).unlink()
    if left == "its claim":
        (tmp_path / "results.csv").write_text("")
    elif left == "an empty page":
        (tmp_path / "summary.md").touch()
    elif left == "half a plot":
        plot.write_bytes(plot.read_bytes()[:100])
    run.report(run.save(tmp_path))
    assert load(tmp_path).rows == run.rows
    assert "**Passed.**" in (tmp_path / "summary.md").read_text()


def test_a_save_over_a_half_written_record_names_it(run, tmp_path):
    (run.save(tmp_path) / "run.json").write_text('{"format_version": 1, "me')
    with pytest.raises(FileExistsError, match=r"run\.json is damaged"):
        run.save(tmp_path)


def test_a_spreadsheets_copy_loads_in_its_folder(run, tmp_path):
    save_again_in_german(run.save(tmp_path) / "results.csv")
    assert load(tmp_path).rows == run.rows


def test_a_spreadsheets_copy_loads_alone(run, tmp_path):
    path = (run.save(tmp_path) / "results.csv").rename(tmp_path / "Kopie.CSV")
    save_again_in_german(path)
    loaded = load(path)
    assert [row["time_us"] for row in loaded.rows] == [None, None, 2500.5, 1.234]
    assert loaded.rows[1]["max_ulp"] == 18446700000000000000
    assert (loaded.rows[3]["guarded"], loaded.rows[3]["samples_us"], loaded.meta) == (True, [], {})


@pytest.mark.parametrize(
    ("text", "time_us"),
    [
        ("case,impl,status,time_us\na,b,OK,1.234\n", 1.234),
        ('case,impl,status,time_us\na,b,ok,"1,234.5"\n', 1234.5),
        ("case;impl;status;time_us;gbps\na;b;ok;1,234;0,5\n", 1.234),
        ("case;impl;status;time_us;gbps\na;b;ok;1,234;0.5\n", 1234),
        ("case;impl;status;time_us\na;b;ok;1\u202f234,5\n", 1234.5),
    ],
)
def test_the_decimal_mark_is_taken_from_the_whole_table(tmp_path, text, time_us):
    (tmp_path / "results.csv").write_text(text, encoding="utf-8")
    assert load(tmp_path).rows[0]["time_us"] == time_us


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            "case;impl;status;time_us\na;b;ok;1,234\n",
            "line 2, column time_us: '1,234' could be 1234 or 1.234",
        ),
        (
            "case;impl;status;time_us\na;b;ok;1,5\na;c;ok;1.5\n",
            "line 3, column time_us: '1.5' is not a number",
        ),
        ("case;impl;status;time_us\na;b;ok;12. Mai\n", "'12. Mai' is not a number"),
        ("case,impl,status,time_us,peer\na,b,ok,1,maybe\n", "neither true nor false"),
        ("case,impl,status,time_us\na,b,wrng,1\n", "Did you mean 'wrong'"),
        ("case,impl,status,time_us\na,b,ok,1\nTotal,,,1\n", "line 3, column impl.*totals"),
        ("case,impl,status,time_us,gbps\na,b,ok,12", "cut short"),
        ("op,shape\nadd,4\n", "no column case, impl, status, time_us"),
    ],
)
def test_a_doubtful_table_is_refused_with_the_cause(tmp_path, text, cause):
    (tmp_path / "results.csv").write_text(text)
    with pytest.raises(ValueError, match=cause):
        load(tmp_path)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("run.json", '{"format_version": 3}', "format version 3.*Upgrade"),
        ("journal.jsonl", '{"format_version": 3}\n', "format version 3.*Upgrade"),
        ("run.json", '{"format_version": 1, "me', "run.json is damaged"),
        ("run.json", '{"format_version": 1}', "run.json is damaged"),
        ("run.json", "[]", "run.json is damaged"),
    ],
)
def test_a_newer_or_damaged_record_is_refused(run, tmp_path, name, text, cause):
    (run.save(tmp_path) / name).write_text(text)
    with pytest.raises(ValueError, match=cause):
        load(tmp_path)


def test_no_run_there(tmp_path):
    with pytest.raises(FileNotFoundError, match="holds no run"):
        load(tmp_path)
    with pytest.raises(FileNotFoundError, match="no such folder"):
        load(tmp_path / "typo")


def test_a_journal_loads_wherever_it_is_cut_and_goes_on(tmp_path):
    journal = Journal(tmp_path)
    journal.append_rows([row("first")])
    whole = journal.path.stat().st_size
    journal.append_rows([row("second"), row("third")])
    written = journal.path.read_bytes()
    for length in range(whole, len(written), 97):
        journal.path.write_bytes(written[:length])
        assert [row["impl"] for row in load(tmp_path).rows] == ["first"]
        journal.append_rows([row("resumed")])
        assert [row["impl"] for row in load(tmp_path).rows] == ["first", "resumed"]


def test_a_journal_replaces_rows_and_resumes_a_finished_folder(tmp_path):
    journal = Journal(tmp_path)
    journal.append_meta({"seed": 1})
    journal.append_verdict(verdict())
    journal.append_rows([row(status="crashed", notebook="a", sweep=1), row(notebook="a", sweep=2)])
    journal.finish(read_folder(tmp_path)._replace(meta={"seed": 1}))
    assert load(tmp_path).finished
    assert json.loads((tmp_path / "run.json").read_text())["format_version"] == 2

    journal.append_verdict(verdict())
    journal.append_rows([row(time_us=5.0, notebook="a", sweep=1)])
    resumed = load(tmp_path)
    assert [row["time_us"] for row in resumed.rows] == [5.0, 10.0]
    assert (resumed.finished, resumed.meta["seed"], resumed.verdicts) == (False, 1, [verdict()])
    assert not load(tmp_path / "results.csv").finished
    with pytest.raises(FileExistsError):
        run_of(row()).save(tmp_path)


def test_a_journal_holds_a_marked_verdict_once(tmp_path):
    for expected in (False, True):
        Journal(tmp_path).append_verdict(verdict(False, expected=expected))
    assert load(tmp_path).verdicts == [verdict(False, expected=True)]


def test_a_mark_on_one_check_does_not_cover_its_twin_in_a_resumed_run(tmp_path):
    twins = [verdict(False, notebook="study", expected=expected) for expected in (False, True)]
    journal = Journal(run_of(verdicts=twins).save(tmp_path))
    journal.append_meta({})
    journal.finish(read_folder(tmp_path)._replace(meta={}))
    assert (load(tmp_path).verdicts, load(tmp_path).ok) == (twins, False)


def test_adding_runs_keeps_every_row_and_both_origins(tmp_path):
    both = run_of(row(time_us=1.0)) + run_of(row(time_us=2.0, **HOST), commit="def5678")
    loaded = load(both.save(tmp_path))
    assert [row["samples_us"][0] for row in loaded.rows] == [1.0, 2.0]
    assert (loaded.meta["commit"], loaded.meta["added"]) == ("abc1234", [{"commit": "def5678"}])
    assert repr(loaded) == "<Run of 2 cases on NVIDIA H100, host (Some CPU): 2 ok>"


@pytest.mark.parametrize(
    ("run", "ok"),
    [
        (run_of(row(), row("mine", status="unsupported"), row("cupy", status="wrong")), True),
        (run_of(row(status="wrong")), False),
        (run_of(row("cupy", status="crashed")), False),
        (run_of(verdicts=[verdict(False, impl="mine")]), False),
        (run_of(verdicts=[verdict(False, notebook="study")]), False),
        (run_of(verdicts=[verdict(False, notebook="study", impl="naive", tolerated=True)]), True),
        (run_of(verdicts=[verdict(False, notebook="study", impl="naive", expected=False)]), False),
        (run_of(verdicts=[verdict(False, notebook="study", impl="naive", expected=True)]), True),
        (run_of(row(), failed_notebooks={"tour": "Cell 3 raised"}), False),
        (
            run_of(verdicts=[verdict(False, notebook="study", impl="naive", tolerated=True)], strict=True),
            False,
        ),
        (run_of(verdicts=[verdict(False, notebook="study", expected=True)], strict=True), True),
        (run_of(verdicts=[verdict(False, notebook="study", tolerated=True, passed=0, failed=0)]), False),
        (run_of(row(), interrupted=True), False),
        (run_of(row(status="unsupported")), False),
        (run_of(row(status="unsupported"), row("cupy")), False),
        (run_of(row(sweep=1), row(status="unsupported", sweep=2)), False),
        (run_of(row("cupy", status="wrong")), False),
        (run_of(), True),
        (run_of(strict=True), False),
    ],
)
def test_ok(run, ok):
    assert run.ok is ok
