"""`labkit run` in a folder that a kill, a full disk or an edit has left behind."""

import errno
import os
from itertools import count
from pathlib import Path

import pytest

import labkit as lk
from labkit.batch import runner
from labkit.batch.execution import Execution
from labkit.batch.recorder import BatchRecorder
from labkit.cli import main
from labkit.runs.folder import Journal
from tests.made_up_runs import row


@pytest.fixture(autouse=True)
def one_row_for_each_notebook(monkeypatch):
    """Wrong in the notebook called "bad"."""

    def execute(notebook, parameters, settings):
        status = "wrong" if notebook.name == "bad" else "ok"
        Journal(settings.folder).append_rows([row(status=status, notebook=notebook.name, sweep=1, key="k")])
        return Execution(keys={1: ["k"]})

    monkeypatch.setattr(runner, "execute", execute)
    monkeypatch.setattr("labkit.report.page.suitable_plots", lambda section: [])


@pytest.mark.parametrize("call", ["fsync", "replace"])
def test_a_run_goes_on_whichever_write_filled_the_disk(notebook, monkeypatch, capsys, call):
    real, path = getattr(os, call), notebook("good")
    for failing in count():
        calls, command = count(), ["run", path, "--resume", "-o", f"out{failing}"]

        def write(*arguments, calls=calls, failing=failing):
            if next(calls) == failing:
                raise OSError(errno.ENOSPC, "No space left on device")
            real(*arguments)

        monkeypatch.setattr(os, call, write)
        if main(command) == 0:
            break
        assert "No space left" in capsys.readouterr().err
        assert main(command) == 0
        assert lk.load(f"out{failing}").ok
    assert failing >= 5


def test_the_drafts_of_a_killed_run_are_not_other_files(notebook):
    Path("out/.saving-x").mkdir(parents=True)
    Path("out/.saving-x/0").write_text('{"noteb')
    assert main(["run", notebook("good"), "-o", "out"]) == 0
    assert not list(Path("out").glob(".*"))


@pytest.mark.parametrize("lost", ["run.json", "the wrong row", "the status"])
def test_resuming_one_notebook_does_not_bury_the_failure_of_another(notebook, lost):
    good = notebook("good")
    assert main(["run", good, notebook("bad"), "-o", "out"]) == 1
    table = Path("out/results.csv")
    if lost == "run.json":
        Path("out/run.json").unlink()
    elif lost == "the wrong row":
        table.write_text("".join(table.read_text().splitlines(keepends=True)[:-1]))
    else:
        table.write_text(table.read_text().replace("wrong", "ok"))
    assert main(["run", good, "--resume", "-o", "out"]) == 1
    assert main(["run", "--resume", "-o", "out"]) == 1
    assert sorted(row["status"] for row in lk.load("out").rows) == ["ok", "wrong"]


def test_an_edited_row_is_measured_again(notebook):
    assert main(["run", notebook("good"), "-o", "out"]) == 0
    recorder = runner.Settings("good", "out", "", "", 1, None), None, None
    assert BatchRecorder(*recorder).saved
    table = Path("out/results.csv")
    table.write_text(table.read_text().replace(",10.0,", ",5.0,"))
    assert not BatchRecorder(*recorder).saved
    assert main(["run", "--resume", "-o", "out"]) == 0
    assert [row["time_us"] for row in lk.load("out").rows] == [10]


def test_ctrl_c_between_notebooks_is_an_interruption_until_the_run_is_resumed(notebook, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(runner, "execute", interrupt)
        assert main(["run", notebook("good"), "-o", "out"]) == 130
    assert (lk.load("out").meta["interrupted"], lk.load("out").ok) == (True, False)
    assert main(["run", "--resume", "-o", "out"]) == 0
