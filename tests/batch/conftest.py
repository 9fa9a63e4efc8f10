import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from textwrap import dedent

import nbformat
import psutil
import pytest

import labkit

PATIENCE_S = 180  # only ever waited out by a test that is failing


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def notebook(tmp_path):
    def write(name, *cells, parameters=""):
        first = nbformat.v4.new_code_cell(dedent(parameters), metadata={"tags": ["parameters"]})
        rest = [nbformat.v4.new_code_cell(dedent(cell)) for cell in cells]
        # labkit must use its own interpreter, whichever kernel the notebook was saved with.
        kernel = {"name": "someone-elses", "display_name": "Other", "language": "python"}
        path = tmp_path / f"{name}.ipynb"
        nbformat.write(nbformat.v4.new_notebook(cells=[first, *rest], metadata={"kernelspec": kernel}), path)
        return str(path)

    return write


@pytest.fixture
def checkout_env(in_tmp_path):
    """The environment of a child process that imports the labkit under test."""
    path = [str(Path(labkit.__file__).parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(path)}


class Command(subprocess.Popen):
    """The `labkit` command as a terminal starts it, in a process group of its own."""

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE_S
        while not condition():
            assert self.poll() is None, self.communicate()[0]
            assert time.monotonic() < deadline
            time.sleep(0.05)

    def descendants(self):
        return psutil.Process(self.pid).children(recursive=True)

    def finish(self):
        """Its output, which ends only once every process that it started is gone."""
        return self.communicate(timeout=PATIENCE_S)[0]


@pytest.fixture
def start(checkout_env):
    commands = []

    def start(*arguments):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        command = [sys.executable, "-m", "labkit", *arguments]
        commands.append(Command(command, env=checkout_env, start_new_session=True, **pipes))
        return commands[-1]

    yield start
    for command in commands:
        if command.poll() is None:
            for process in [*command.descendants(), command]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            command.communicate()
