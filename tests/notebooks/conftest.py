import json
import os
import sys
from pathlib import Path

import pytest

import labkit


@pytest.fixture
def jupyter_environment(tmp_path):
    """Variables under which Jupyter ignores the user's set-up, and its kernel is this Python and labkit."""
    home = tmp_path / "jupyter"
    kernel = home / "data" / "kernels" / "python3"
    kernel.mkdir(parents=True)
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    spec = {"argv": argv, "display_name": "Python 3", "language": "python"}
    (kernel / "kernel.json").write_text(json.dumps(spec))
    import_path = [str(Path(labkit.__file__).parents[1]), os.environ.get("PYTHONPATH")]
    return {
        "JUPYTER_PATH": str(home / "data"),
        "JUPYTER_DATA_DIR": str(home / "data"),
        "JUPYTER_CONFIG_DIR": str(home / "config"),
        "JUPYTER_RUNTIME_DIR": str(home / "runtime"),
        "IPYTHONDIR": str(home / "ipython"),
        "PYTHONPATH": os.pathsep.join(filter(None, import_path)),
    }
