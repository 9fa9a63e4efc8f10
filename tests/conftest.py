"""Fixtures for the two back ends. `--require-gpu` turns a missing GPU from a skip into a failure."""

import compileall
import fcntl
import os
import signal
import sys
from pathlib import Path

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import labkit
from labkit import BackendError
from labkit.backends import get_backend
from labkit.harness import ambient

# Or the first test to use JAX takes three quarters of the GPU from all the others.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
# Or each of the many processes that the tests start has a thread spin on every core.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# A background job inherits "ignore", and the tests that interrupt would then fail.
signal.signal(signal.SIGINT, signal.default_int_handler)

HIDDEN = str(Path(__file__).with_name("hidden"))
sys.path.insert(0, HIDDEN)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), HIDDEN]))


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, rather than skip, what needs a GPU")


def _open(name, request):
    try:
        return get_backend(name)
    except BackendError as error:
        (pytest.fail if request.config.getoption("--require-gpu") else pytest.skip)(str(error))


@pytest.fixture(scope="session", params=["host", "cuda"])
def backend(request):
    return _open(request.param, request)


@pytest.fixture(scope="session")
def cuda(request):
    return _open("cuda", request)


@pytest.fixture(scope="session")
def host(request):
    return _open("host", request)


@pytest.fixture
def much_memory(tmp_path_factory):
    """Tests with huge cases take turns, or together they would leave the others no GPU memory."""
    with (tmp_path_factory.getbasetemp().parent / "huge.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@pytest.fixture
def install_harness():
    """Sets the harness for the length of a test."""
    before = ambient.current()
    yield lambda **parts: ambient.install(ambient.Harness(**parts))
    ambient.install(before)


@pytest.fixture
def shell(tmp_path):
    """IPython, with `%%cuda`."""
    config = Config(HistoryManager={"enabled": False})
    shell = InteractiveShell.instance(config=config, ipython_dir=str(tmp_path))
    shell.run_cell("%load_ext labkit\nbase = 10").raise_error()
    yield shell
    shell.restore_sys_module_state()
    InteractiveShell.clear_instance()


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: runs on the cuda back end")
    config.addinivalue_line("markers", "slow: left to `make test-slow`, unless it runs on a GPU")
    if sys.dont_write_bytecode and not hasattr(config, "workerinput"):
        compileall.compile_dir(Path(labkit.__file__).parent, quiet=2)  # or every child process compiles it


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        on_cuda = hasattr(item, "callspec") and item.callspec.params.get("backend") == "cuda"
        if on_cuda or "cuda" in item.fixturenames:
            item.add_marker("gpu")
