"""The binary cache keeps to its size, whoever writes to it."""

import os
import subprocess
import sys

import numpy as np
import pytest

from labkit import limits
from labkit.backends import eviction
from labkit.backends.cache import fetch, fetch_file, folder
from labkit.backends.host import compiler, sandbox
from labkit.backends.launch import Launch
from labkit.raw.kernel import Kernel

LIMIT = 2**20
ENTRY = bytes(20_000)
STORE = "__global__ void store(int* out) { *out = 7; }"
WRITER = f"""
import sys
from labkit import limits
from labkit.backends.cache import fetch

limits.CACHE_BYTES = {LIMIT}
for turn in range(400):
    number = turn * int(sys.argv[1]) % 200
    content = bytes([number]) * 20_000
    assert fetch(f"entry{{number}}", lambda: content) == content
"""


@pytest.fixture(autouse=True)
def small_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LABKIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(limits, "CACHE_BYTES", LIMIT)


def held_bytes():
    return sum(path.stat().st_size for path in folder().iterdir())


@pytest.mark.parametrize("get", [fetch, fetch_file])
def test_what_was_used_longest_ago_goes_first(get):
    get("favourite", lambda: ENTRY)
    for number in range(150):
        get(f"entry{number}", lambda: ENTRY)
        os.utime(folder() / f"entry{number}", (number + 1, number + 1))  # the clock may be coarse
        os.utime(folder() / "favourite", (0, 0))
        get("favourite", lambda: pytest.fail("it was evicted"))
        assert held_bytes() <= LIMIT
    kept = sorted(int(path.name.removeprefix("entry")) for path in folder().glob("entry*"))
    assert kept == list(range(kept[0], 150))
    assert held_bytes() > LIMIT * 0.8


def test_a_cache_that_is_found_too_large_is_trimmed_with_its_abandoned_drafts():
    for number in range(100):
        (folder() / f"{number}.draft").write_bytes(ENTRY)
    fetch("entry", lambda: b"new")
    assert held_bytes() <= LIMIT
    assert fetch("entry", lambda: b"again") == b"new"


def test_most_writes_do_not_list_the_folder(monkeypatch):
    listings, scandir = [], os.scandir
    monkeypatch.setattr(eviction.os, "scandir", lambda path: listings.append(path) or scandir(path))
    for number in range(100):
        fetch(f"entry{number}", lambda: b"small")
    assert 0 < len(listings) < 10


def test_rival_processes_get_the_right_bytes_and_keep_to_the_size():
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, step]) for step in ("1", "3", "7")]
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    assert LIMIT / 2 < held_bytes() <= LIMIT + len(writers) * len(ENTRY)


@pytest.fixture
def evict_after_fetch(monkeypatch):
    """Has the next library vanish between its fetch and its use, as a rival's trim may make it."""
    pending = []

    def fetch_and_lose(name, build):
        path = fetch_file(name, build)
        if pending:
            pending.pop()
            path.unlink()
        return path

    monkeypatch.setattr(compiler, "fetch_file", fetch_and_lose)
    return lambda: pending.append(True)


def test_a_users_kernel_outlives_the_eviction_of_its_library_and_the_runtime(host, evict_after_fetch, capsys):
    kernel = Kernel(STORE)
    for _ in range(2):  # first the kernel's own library, then that of a new sandbox
        out = np.zeros(1, "int32")
        evict_after_fetch()
        kernel[1, 1](out)
        assert out[0] == 7
        sandbox._close()
    for path in folder().iterdir():
        path.unlink()
    out[0] = 0
    kernel[1, 1](out)
    assert out[0] == 7
    assert not capsys.readouterr().out


def test_labkits_own_kernel_outlives_the_eviction_of_its_library(host, evict_after_fetch):
    out = np.zeros(1, "int32")
    evict_after_fetch()
    source = 'struct None {}; extern "C" __global__ void store(int* out, None) { *out = 8; }'
    host.run(Launch(source, "store", 1, 1, b"\0"), out)
    assert out[0] == 8
