"""labkit installs beside the Jupyter packages that Colab pins, leaves them alone, and works with them."""

import json
import os
import subprocess
import venv
from pathlib import Path

import nbformat
import pytest

import labkit as lk

PINS = {
    "ipython": "7.34.0",
    "ipykernel": "6.17.1",
    "ipywidgets": "7.7.1",
    "jupyter_client": "7.4.9",
    "traitlets": "5.7.1",
}
CELLS = [
    "import labkit as lk\n%load_ext labkit",
    """%%cuda
    template <class T> __global__ void add(const T* x, const T* y, T* out, int n) {
      for (int i = threadIdx.x; i < n; i += blockDim.x) out[i] = x[i] + y[i];
    }""",
    """
    assert "const T* y" in get_ipython().object_inspect_text("add")
    mine = lk.dense_only(lambda x, y, *, out: add[1, 32](x, y, out, out.size))
    lk.check("add", mine, cases=lk.Case("float32[99]; float32[99]"), backend="host").require()
    run = lk.sweep("add", {"mine": mine}, shapes="64, 128", peers="numpy", backend="host", rounds=2)
    """,
    "run",
    "explorer = run.explore()\nexplorer",
    """
    bar, view = explorer.children
    before = view.value
    bar.children[-1].value = "time"
    assert view.value != before
    """,
]
# As a user's kernel, which `labkit run` does not start.
PLAIN_KERNEL = "-m papermill --kernel python3 --language python job.ipynb plain.ipynb"


def shown(path):
    outputs = [each for cell in nbformat.read(path, 4).cells for each in cell.outputs]
    return {kind for each in outputs for kind in each.get("data", ())}


@pytest.mark.slow
def test_the_wheel_keeps_colabs_versions_and_runs_the_main_job(tmp_path, notebook):
    builders = pytest.importorskip("hatchling.builders.wheel")
    (wheel,) = builders.WheelBuilder(str(Path(__file__).parents[2])).build(directory=str(tmp_path))
    venv.create("colab", with_pip=True)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["PATH"] = f"{tmp_path / 'colab/bin'}{os.pathsep}{os.environ['PATH']}"
    environment |= {"JUPYTER_DATA_DIR": str(tmp_path / "jupyter"), "IPYTHONDIR": str(tmp_path / "ipython")}

    def python(*arguments):
        command = [tmp_path / "colab/bin/python", *arguments]
        return subprocess.check_output(command, env=environment, text=True, timeout=900)

    python("-m", "pip", "install", "--quiet", *(f"{name}=={pin}" for name, pin in PINS.items()))
    python("-m", "pip", "install", "--quiet", wheel)
    listed = json.loads(python("-m", "pip", "list", "--format=json"))
    assert {each["name"].replace("-", "_"): each["version"] for each in listed}.items() >= PINS.items()

    job = notebook("job", *CELLS)
    python(*PLAIN_KERNEL.split())
    assert shown("plain.ipynb") >= {"text/html", "application/vnd.jupyter.widget-view+json"}
    python("-m", "labkit", "run", job, "--output", "saved")
    assert [row["status"] for row in lk.load("saved").rows] == ["ok"] * 4
