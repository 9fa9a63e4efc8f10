"""`labkit run` as a real process: stopped in every way, and resumed."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import labkit as lk
from labkit.batch.pools import worker_environments
from labkit.cli import main

# The third case waits for a file, so that a test can act while the run is at a known place.
GATED_SWEEP = """
    import os, time
    from pathlib import Path
    import labkit as lk

    def gated(x, y):
        while x.size == 3 and not os.path.exists("open"):
            Path(f"waiting.{os.getpid()}").touch()
            time.sleep(0.05)
        return x + y

    impls = {"gated": gated, "plain": lambda x, y: x + y}
    run = lk.sweep("add", impls, shapes=range(1, cases + 1), dtypes="f32", peers=[], backend="host")
"""


@pytest.fixture
def at_the_gate(notebook, start):
    def run(*options):
        command = start("run", notebook("gated", GATED_SWEEP, parameters="cases = 2"), "-o", "out", *options)
        command.wait_until(lambda: any(Path().glob("waiting.*")))
        return command

    return run


def sizes(run):
    return [row["elements"] for row in run.rows if row["impl"] == "gated" and row["status"] == "ok"]


def test_sigkill_loses_no_row_and_leaves_no_process(at_the_gate, start, capsys):
    command = at_the_gate("-p", "cases", "4")
    assert main(["run", "--resume", "-o", "out"]) == 2
    assert "Another labkit run is at work" in capsys.readouterr().err
    command.kill()
    command.finish()
    before = lk.load("out")
    assert sizes(before) == [1, 2]

    Path("open").touch()
    assert main(["run", "--resume", "-o", "out"]) == 0
    after = lk.load("out")
    assert sizes(after) == [1, 2, 3, 4]
    assert after.rows[:4] == before.rows
    assert after.finished


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["Ctrl-C", "SIGTERM"])
def test_a_stop_loses_no_row_and_still_writes_the_report(at_the_gate, notebook, number):
    command = at_the_gate(notebook("later", "pass"), "-p", "cases", "4")
    os.killpg(command.pid, number)
    output = command.finish()
    assert command.returncode == 130
    assert "labkit run --resume -o out" in output
    assert "Traceback" not in output
    run = lk.load("out")
    assert (sizes(run), run.finished, run.meta["pending_notebooks"]) == ([1, 2], False, ["gated", "later"])
    assert (run.ok, run.meta["interrupted"], run.meta["failed_notebooks"]) == (False, True, {})
    for text in (output, Path("out/index.html").read_text(), Path("out/summary.md").read_text()):
        assert "Interrupted." in text
        assert "Failures" not in text


@pytest.mark.skipif(not hasattr(psutil, "RLIMIT_FSIZE"), reason="needs Linux's limits on another process")
def test_a_full_disk_loses_no_finished_row(at_the_gate):
    command = at_the_gate("-p", "cases", "4")
    # A limit on file size makes writes fail as a full disk does, in mid-line, and needs no root.
    room = Path("out/journal.jsonl").stat().st_size + 100
    for process in [psutil.Process(command.pid), *command.descendants()]:
        process.rlimit(psutil.RLIMIT_FSIZE, (room, room))
    Path("open").touch()
    output = command.finish()
    assert command.returncode != 0
    assert "File too large" in output
    assert "labkit run --resume -o out" in output
    assert sizes(lk.load("out")) == [1, 2]

    assert main(["run", "gated.ipynb", "--resume", "-o", "out"]) == 0  # its parameters are remembered
    assert sizes(lk.load("out")) == [1, 2, 3, 4]


@pytest.mark.slow
def test_a_dask_cluster_listens_on_loopback_and_survives_a_killed_worker(at_the_gate, checkout_env):
    checkout_env["CUDA_VISIBLE_DEVICES"] = ""  # two host workers, also on a machine with one GPU
    command = at_the_gate("-p", "cases", "12", "--workers", "2")
    listening = set()
    for process in [psutil.Process(command.pid), *command.descendants()]:
        with suppress(psutil.NoSuchProcess):
            listening |= {c.laddr.ip for c in process.net_connections() if c.status == psutil.CONN_LISTEN}
    assert listening == {"127.0.0.1"}

    (waiting,) = Path().glob("waiting.*")
    psutil.Process(int(waiting.suffix[1:])).parent().kill()
    command.wait_until(lambda: len(list(Path().glob("waiting.*"))) == 2)  # another worker has the case
    Path("open").touch()
    output = command.finish()
    assert command.returncode == 0, output
    run = lk.load("out")
    assert sizes(run) == list(range(1, 13))
    assert run.df["worker"].nunique() == 2
    assert (run.df.groupby("case")["worker"].nunique() == 1).all()


def test_each_worker_has_a_gpu_of_its_own(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,2,7")
    assert [env["CUDA_VISIBLE_DEVICES"] for env in worker_environments(2, gpus=3)] == ["5", "2"]
    with pytest.raises(ValueError, match="share a GPU"):
        worker_environments(4, gpus=3)
