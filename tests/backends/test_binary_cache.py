import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from labkit.backends.cache import fetch, fetch_file, folder


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("LABKIT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_an_entry_is_built_once_and_kept_private():
    assert fetch("entry", lambda: b"first") == b"first"
    assert fetch("entry", lambda: b"second") == b"first"
    assert stat.S_IMODE(folder().stat().st_mode) == 0o700
    assert stat.S_IMODE((folder() / "entry").stat().st_mode) == 0o600


@pytest.mark.parametrize("damage", [lambda old: b"", lambda old: old[:-1], lambda old: b"X" + old[1:]])
def test_a_damaged_entry_is_rebuilt(damage):
    path = fetch_file("entry", lambda: b"first")
    path.write_bytes(damage(path.read_bytes()))
    assert fetch_file("entry", lambda: b"second").read_bytes().startswith(b"second")


def test_a_folder_that_others_can_write_to_is_not_trusted():
    fetch("entry", lambda: b"planted")
    folder().chmod(0o777)
    assert fetch("entry", lambda: b"own") == b"own"


def test_an_unusable_folder_does_not_stop_a_build(root):
    root.write_text("a file, where the folder should be")
    assert fetch("entry", lambda: b"built") == b"built"
    assert fetch_file("unusable", lambda: b"built").read_bytes().startswith(b"built")


def test_a_failed_write_does_not_stop_a_build():
    (folder() / "blocked").mkdir()
    assert fetch("blocked", lambda: b"built") == b"built"
    assert fetch_file("blocked", lambda: b"built").read_bytes().startswith(b"built")
    assert [path.name for path in folder().iterdir()] == ["blocked"]


def test_rival_writers_leave_whole_entries():
    def write(turn):
        return fetch(f"entry{turn // 8}", lambda: bytes([turn]) * 200_000)

    with ThreadPoolExecutor(8) as pool:
        assert all(content == content[:1] * 200_000 for content in pool.map(write, range(80)))
    assert len(list(folder().glob("entry*"))) == 10
    assert not list(folder().glob("*.draft"))
    assert all(fetch(f"entry{n}", bytes)[0] // 8 == n for n in range(10))
