import importlib
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

import labkit as lk
from labkit.batch import keys

CELL = """
import functools
import numpy as np
import labkit as lk

kernel = lk.Kernel("__global__ void k(float* x) { x[0] = 1; }", options="-DUNROLL=2")
TABLE = np.arange(5000)

class Launcher:
    def __init__(self, block):
        self.block = block

    @functools.cache
    def blocks(self, size):
        return size // self.block

launcher = Launcher(256)

def helper(x, depth=3):
    return helper(x, depth - 1) if depth else x * TABLE[7]

def make(scale):
    def impl(x, bias):
        if x.dtype.name in {"float16", "float32", "float64", "bfloat16"}:
            kernel[launcher.blocks(x.size), 32](x)
        return [helper(part) * scale + bias for part in x]
    return impl

op = lk.elementwise("twice", "x + x", inputs="x", reference=lambda x: x * 2)
impls = {"mine": functools.partial(make(0.5), bias=9), "labkit": op, "add": lambda x: lk.add(x, x)}
run = lk.sweep(op, impls, shapes="64", dtypes="f32", layouts="dense", peers=[], backend="host", seed=0)
"""
META = {"backend": "cuda", "device": "H100", "driver": "13.0", "toolchain": "NVRTC 13.0", "created": "today"}


@pytest.fixture
def key_of(install_harness):
    def key_of(cell=CELL, meta=META):
        install_harness(recorder=SimpleNamespace(sweep=lambda jobs, _: keys.job_keys(jobs, [meta])))
        namespace = {"__name__": "__main__"}
        exec(cell, namespace)
        return namespace["run"]

    return key_of


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("x[0] = 1", "x[0] = 2"),
        ("UNROLL=2", "UNROLL=4"),
        ("arange(5000)", "arange(5001)"),
        ("Launcher(256)", "Launcher(128)"),
        ("size // self.block", "size % self.block"),
        ("depth=3", "depth=4"),
        ("* scale +", "* scale -"),
        ("make(0.5)", "make(0.25)"),
        ("bias=9", "bias=8"),
        ("lk.add(x, x)", "lk.subtract(x, x)"),
        ('"x + x"', '"x * T(2)"'),
        ("x * 2)", "x * 3)"),
        ('shapes="64"', 'shapes="65"'),
        ('layouts="dense"', 'layouts="offset"'),
        ("seed=0", "seed=1"),
        ("seed=0", "seed=0, rounds=7"),
    ],
)
def test_an_edit_changes_the_key(key_of, old, new):
    assert CELL.count(old) == 1
    assert key_of() == key_of() != key_of(CELL.replace(old, new))


def test_the_machine_changes_the_key_and_the_date_does_not(key_of):
    assert key_of(meta=META | {"created": "tomorrow"}) == key_of()
    for name in ("device", "driver", "toolchain"):
        assert key_of(meta=META | {name: "another"}) != key_of()


def test_comments_and_line_numbers_do_not_change_the_key(key_of):
    assert key_of(CELL.replace("    def impl", "    # why\n\n    def impl")) == key_of()


def test_another_process_finds_the_same_key(key_of, checkout_env):
    prologue = (
        "from labkit.batch import keys; from labkit.harness import ambient\n"
        f"ambient.current().recorder.sweep = lambda jobs, _: keys.job_keys(jobs, [{META}])"
    )
    command = [sys.executable, "-c", f"{prologue}{CELL}print(run)"]
    printed = subprocess.check_output(command, env=checkout_env | {"PYTHONHASHSEED": "1"}, text=True)
    assert printed.strip() == str(key_of())


def test_labkits_own_kernel_sources_are_in_the_key(key_of, monkeypatch, tmp_path):
    found = set()
    for text in ("// before", "// after"):
        package = tmp_path / text[3:]
        (package / "engine").mkdir(parents=True)
        (package / "engine/kernel.cuh").write_text(text)
        (package / "dtypes.py").touch()
        monkeypatch.setattr(keys, "_PACKAGE", package)
        found.update(key_of())
    assert len(found) == 2


@pytest.mark.parametrize(
    "cell",
    ["import mine\ndef impl(x): return mine.scale(x)", "def impl(x):\n import mine\n return mine.scale(x)"],
)
def test_the_users_own_modules_are_in_the_key(monkeypatch, tmp_path, cell):
    monkeypatch.syspath_prepend(tmp_path)

    def digest(factor):
        Path("mine.py").write_text(f"def scale(x): return x * {factor}")
        importlib.invalidate_caches()
        namespace = {"__name__": "__main__"}
        exec(cell, namespace)
        try:
            return keys.digest(namespace["impl"])
        finally:
            sys.modules.pop("mine", None)

    assert digest(2) == digest(2) != digest(30)


def test_what_cannot_be_read_is_never_taken_for_unchanged():
    lock = threading.Lock()
    assert keys.digest([lk.add, lock]) != keys.digest([lk.add, lock])
    assert keys.digest([lk.add]) == keys.digest([lk.add])
