"""`labkit run` with odd parameters, folders and outputs, and with a cluster that goes away."""

import json
import logging
import tempfile
import time
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import labkit as lk
from labkit.batch import pools
from labkit.batch.device_worker import JobResult, PickledJob, Task
from labkit.cli import main


def printed(name):
    cells = nbformat.read(f"out/{name}.ipynb", as_version=4).cells
    return [output for cell in cells for output in cell.get("outputs", ())]


def test_parameters_keep_their_types_under_a_long_tmpdir(notebook, tmp_path, monkeypatch):
    long = tmp_path / ("é" * 60)
    long.mkdir()
    monkeypatch.setenv("TMPDIR", str(long))
    monkeypatch.setattr(tempfile, "tempdir", None)
    defaults = {"block": (8, 8), "tile_shape": (1,), "params": None, "depth": 3, "sizes": [1], "scale": 0.5}
    declared = "\n".join(f"{name} = {value}" for name, value in defaults.items())
    path = notebook("mine", f"print([{', '.join(defaults)}])", parameters=declared)
    Path("p.json").write_text(json.dumps({"depth": 10.0, "sizes": [1.0, 2.5], "scale": 2.0}))
    given = ["-p", "block", "(16, 16)", "-p", "tile_shape", "(4,)", "-p", "params", "axis=(0, 1)"]
    assert main(["run", path, "-o", "out", "-f", "p.json", *given]) == 0
    assert printed("mine")[0].text == "[(16, 16), (4,), {'axis': (0, 1)}, 10, [1, 2.5], 2.0]\n"


def test_outputs_that_outrun_papermill_all_arrive(notebook, monkeypatch):
    """The reader stands still until the cell has sent more than ZeroMQ would queue."""
    process, limits = NotebookClient.process_message, set()

    def stalled(self, message, *place):
        limits.add(self.iopub_timeout)
        while message["msg_type"] == "display_data" and not Path("sent").exists():
            time.sleep(0.01)
        return process(self, message, *place)

    monkeypatch.setattr(NotebookClient, "process_message", stalled)
    cell = """
        try:
            for i in range(2500):
                display({"text/plain": str(i)}, raw=True)
        finally:
            open("sent", "w").close()
    """
    assert main(["run", notebook("loud", cell), "-o", "out"]) == 0
    assert [output.data["text/plain"] for output in printed("loud")] == list(map(str, range(2500)))
    assert Path("out/index.html").exists()
    assert min(limits) >= 600


@pytest.mark.parametrize("lost", ["last worker", "scheduler"])
def test_a_cluster_that_goes_away_stops_the_run(monkeypatch, lost):
    dask, distributed = map(pytest.importorskip, ("dask", "distributed"))
    monkeypatch.setattr(pools, "POLL_S", 0.05)
    monkeypatch.setattr(pools, "_on_device", lambda method, *arguments: JobResult())
    quiet = {"dashboard_address": f"{pools.LOOPBACK}:0", "silence_logs": logging.CRITICAL}
    with distributed.LocalCluster(
        n_workers=1, threads_per_worker=1, processes=False, host=pools.LOOPBACK, protocol="tcp", **quiet
    ) as cluster:
        pool = pools.DaskPool(cluster.scheduler_address)
        monkeypatch.setattr(pools, "CONNECT_LIMIT_S", 0.2)
        pool.client._timeout = 0.2  # for which it tries to reach a lost scheduler
        task = Task(b"", 1)
        results = pool.run(enumerate([PickledJob(task, ("a",), "host")] * 20))
        assert next(results)[1].rows == []
        cluster.sync((cluster.scheduler if lost == "scheduler" else cluster.workers[0]).close)
        for waits in (lambda: list(results), lambda: pool.call("host", task), pool.provenances):
            with pytest.raises(lk.BackendError, match=f"{lost} is gone"):
                waits()
        pool.client.close()
        monkeypatch.setitem(dask.config.get("distributed.comm.timeouts"), "connect", "1s")  # to close


def test_a_later_cell_replaces_only_the_kernel_that_it_defines_again(notebook):
    fill = "__global__ void {}(int* out) {{ *out = {}; }}\n"
    path = notebook(
        "mine",
        "%load_ext labkit",
        "%%cuda\n" + fill.format("kept", 1) + fill.format("redefined", 2),
        "%%cuda\n" + fill.format("redefined", 3),
        "import numpy as np\nout = np.zeros(2, 'int32')",
        "kept[1, 1](out)\nredefined[1, 1](out[1:])\nprint(out)",
    )
    assert main(["run", path, "-o", "out"]) == 0
    assert printed("mine")[0].text == "[1 3]\n"
