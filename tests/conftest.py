"""Fixtures for the two back ends. `--require-gpu` turns a missing GPU from a skip into a failure."""

import fcntl
import os

import pytest

from labkit import BackendError
from labkit.backends import get_backend
from labkit.harness import ambient

# Or the first test to use JAX takes three quarters of the GPU from all the others.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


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


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: runs on the cuda back end")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        on_cuda = hasattr(item, "callspec") and item.callspec.params.get("backend") == "cuda"
        if on_cuda or "cuda" in item.fixturenames:
            item.add_marker("gpu")
