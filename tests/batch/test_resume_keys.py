"""Which rows `labkit run --resume` reuses, and which it measures again."""

import os
import shutil
import subprocess
import sysconfig
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import labkit as lk
from labkit.batch import keys, reads
from labkit.cli import main

pytestmark = pytest.mark.slow

PRELUDE = """
    import os
    import numpy as np
    import labkit as lk

    def sweep(impl, shapes=8):
        return lk.sweep("abs", {"mine": impl}, shapes=shapes, dtypes="f32", peers=[], backend="host")
"""


@pytest.fixture
def resume(monkeypatch):
    """Runs a notebook into one folder, and says of each row whether it was reused."""
    monkeypatch.setattr("labkit.report.page.suitable_plots", lambda section: [])

    def resume(path, *options, status=0):
        before = lk.load("out").rows if Path("out").exists() else []
        assert main(["run", path, "--resume", "-o", "out", *options]) == status
        return [row in before for row in lk.load("out").rows]

    return resume


@pytest.fixture
def elsewhere(tmp_path_factory, monkeypatch):
    """A folder of the user's on the import path, away from the notebook."""
    folder = tmp_path_factory.mktemp("elsewhere")
    monkeypatch.syspath_prepend(folder)
    return folder


def append(path, text="\n"):
    Path(path).parent.mkdir(exist_ok=True)
    with open(path, "a") as file:
        file.write(text)


def test_an_unchanged_run_resumes_in_a_new_job(notebook, resume, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("LABKIT_CACHE_DIR", str(tmp_path_factory.mktemp("cold")))
    append("mine.py", "def impl(x): return abs(x)")
    path = notebook(
        "study",
        PRELUDE,
        "import mine; lk.check('abs', cases=lk.Case('float32[8]'), backend='host')",
        "sweep(mine.impl).plot().savefig('plot.png')",
        "%%writefile later.cu\n__global__ void idle() {}",
        "lk.Kernel('later.cu'); print(os.getpid(), file=open('log.txt', 'a')); sweep(lk.abs)",
    )
    assert resume(path) == [False, False]
    for name in ("slurm-7.out", "unrelated.py", "data/unread.npy", "far/below/kernel.cu"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    os.utime("mine.py")
    for name in ("SLURM_JOB_ID", "CUDA_VISIBLE_DEVICES", "TRITON_CACHE_DIR"):
        monkeypatch.setenv(name, "7")
    assert resume(path) == [True, True]


def test_an_edit_redoes_the_sweeps_from_its_cell_on(notebook, resume):
    def study(second):
        return notebook("study", PRELUDE, "sweep(abs)", second, parameters="block = 1")

    resume(study("sweep(abs)"))
    assert resume(study("sweep(np.abs)")) == [True, False]
    assert resume(study("sweep(np.abs)"), "-p", "block", "2") == [False, False]


def test_what_the_notebook_has_read_is_in_the_key_wherever_it_lies(notebook, resume, elsewhere, monkeypatch):
    append(elsewhere / "mine.py", "import os\nBLOCK = os.getenv('BLOCK')")
    append(elsewhere / "top.cu", '#include "inner.cuh"\n__global__ void idle() {}')
    append(elsewhere / "inner.cuh")
    np.save(elsewhere / "table.npy", [1])
    append("include/unseen.cuh")
    monkeypatch.setenv("PLACE", str(elsewhere))
    cell = """
        import mine
        place, unroll = os.environ["PLACE"], os.environ.get("UNROLL")
        kernel, table = lk.Kernel(f"{place}/top.cu"), np.load(f"{place}/table.npy")
        sweep(lambda x: abs(x) + 0 * len(mine.__name__))
    """
    path = notebook("study", PRELUDE, cell)
    assert (resume(path), resume(path)) == ([False], [True])
    changes = {
        "a module": lambda: append(elsewhere / "mine.py"),
        "a header": lambda: append(elsewhere / "inner.cuh"),
        "data": lambda: np.save(elsewhere / "table.npy", [2]),
        "a header that only a compiler would read": lambda: append("include/unseen.cuh"),
        "a variable that a cell names": lambda: monkeypatch.setenv("UNROLL", "4"),
        "a variable that a module names": lambda: monkeypatch.setenv("BLOCK", "4"),
    }
    for name, change in changes.items():
        change()
        assert resume(path) == [False], name


def test_files_of_one_name_are_told_apart(notebook, resume):
    def write(**contents):
        for folder, text in contents.items():
            Path(folder).mkdir(exist_ok=True)
            Path(folder, "block.txt").write_text(text)

    write(new="1", old="2")
    append("src/k.cxx")
    cell = "[open(f'{each}/block.txt', 'a+').close() for each in ('new', 'old')]; sweep(abs)"
    path = notebook("study", PRELUDE, "%%writefile k.cxx\n// another", cell)
    assert (resume(path), resume(path)) == ([False], [True])
    write(new="2", old="1")
    assert resume(path) == [False]
    append("src/k.cxx")
    assert resume(path) == [False]


@pytest.mark.parametrize("load", ["import mine", "import ctypes; ctypes.CDLL(os.environ['LIBRARY'])"])
def test_a_rebuilt_extension_is_measured_again(notebook, resume, elsewhere, monkeypatch, load):
    headers, library = sysconfig.get_path("include"), elsewhere / "mine.so"
    if not Path(headers, "Python.h").exists():
        pytest.skip("needs Python's headers")
    source = """#include <Python.h>
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "mine"};
    PyMODINIT_FUNC PyInit_mine() { return PyModule_Create(&definition); }"""
    command = ["c++", "-shared", "-fPIC", f"-I{headers}", "-xc++", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)
    monkeypatch.setenv("LIBRARY", str(library))
    path = notebook("study", PRELUDE, load, "sweep(abs)")
    assert (resume(path), resume(path)) == ([False], [True])
    append(library)
    assert resume(path) == [False]


def test_a_file_that_only_a_worker_reads(notebook, resume, elsewhere):
    """Under the working directory it is compared. Elsewhere the run's folder may not name it."""
    append("near.py", "impl = abs")
    append(elsewhere / "far.py", "impl = abs")
    cells = [f"sweep(lambda x: __import__('{name}').impl(x))" for name in ("near", "far")]
    path = notebook("study", PRELUDE, *cells)
    assert (resume(path), resume(path)) == ([False, False], [True, False])
    assert [row["worker_files"] for row in lk.load("out").rows] == ["near.py", ".../far.py"]
    append("near.py")
    assert resume(path) == [False, False]


def test_a_module_that_is_edited_during_the_run_is_measured_again(notebook, resume):
    append("mine.py", "SCALE = 1\n")
    path = notebook(
        "study",
        PRELUDE,
        "from mine import SCALE",
        "print('SCALE = 22', file=open('mine.py', 'w'), flush=True)",
        "sweep(lambda x: abs(x) * SCALE)",
    )
    resume(path)
    assert resume(path, status=1) == [False]


def test_a_fault_is_retried_and_only_new_times_redo_later_sweeps(notebook, resume):
    cell = """
        def flaky(x):
            return abs(x) if x.size == 8 or os.path.exists("fixed") else os._exit(1)

        sweep(flaky, shapes="8, 16")
    """
    path = notebook("study", PRELUDE, cell, "sweep(abs)")
    resume(path, status=1)
    assert resume(path, status=1)[::2] == [True, True]
    Path("fixed").touch()
    assert resume(path) == [True, False, False]


@pytest.mark.parametrize("impl", ["needs_room", "lk.Peer('numpy', needs_room)"])
def test_what_a_full_disk_stopped_is_retried(notebook, resume, impl):
    cell = """
        def needs_room(x):
            if not os.path.exists("room"):
                raise OSError(28, "No space left on device")
            return abs(x)
    """
    path = notebook("study", PRELUDE, cell, f"sweep({impl})")
    resume(path, status=1)
    (first,) = lk.load("out").rows
    Path("room").touch()
    resume(path)
    (second,) = lk.load("out").rows
    assert (second["status"], second["key"]) == ("ok", first["key"])


META = {"backend": "cuda", "device": "H100", "driver": "13.0", "toolchain": "NVRTC 13.0", "created": "today"}


@pytest.fixture
def key_of(notebook, install_harness):
    install_harness(recorder=SimpleNamespace(sweep=lambda jobs, _: jobs))
    path = Path(notebook("study"))

    def key_of(op="abs", name="mine", case="float32[8]", meta=META, **options):
        case = lk.Case(case) if isinstance(case, str) else case
        jobs = lk.sweep(op, {name: abs}, cases=[case], peers=[], backend="host", **options)
        return keys.Keys(path).of_jobs(jobs, [meta])

    return key_of


@pytest.mark.parametrize(
    "change",
    [
        {"op": "negative"},
        {"name": "other"},
        {"case": "float32[9]"},
        {"case": "float32[8] offset"},
        {"case": lk.Case("float32[8]", seed=1)},
        {"rounds": 7},
        *({"meta": META | {name: "another"}} for name in ("device", "driver", "toolchain")),
    ],
    ids=str,
)
def test_the_job_and_the_machine_are_in_the_key(key_of, change):
    assert key_of() == key_of(meta=META | {"created": "tomorrow"}) != key_of(**change)


def test_the_users_own_values_are_in_the_key(key_of):
    ones = lk.Case.of(np.ones(8, "f"))
    assert key_of(case=ones) == key_of(case=replace(ones)) != key_of(case=lk.Case.of(np.zeros(8, "f")))


def test_a_librarys_settings_are_in_the_key(key_of, monkeypatch):
    before = key_of()
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert key_of() != before


def test_labkits_sources_and_each_installed_build_are_in_the_key(key_of, monkeypatch, elsewhere):
    monkeypatch.setattr(keys, "PACKAGE", elsewhere / "labkit")
    monkeypatch.setattr(keys, "INSTALLED", [str(elsewhere)])
    found = []
    for name in ["labkit/kernel.cuh", "mine-1.0.dist-info/RECORD"] * 2:
        append(elsewhere / name)
        found += key_of()
    assert len(set(found)) == 4


def test_a_large_file_is_known_by_its_size_and_date(monkeypatch):
    monkeypatch.setattr(reads, "LARGE_BYTES", 1)
    append("weights", "ab")
    before = reads.file_fingerprint("weights")
    assert reads.file_fingerprint(shutil.copy2("weights", "copy")) == before
    os.utime("weights", (0, 0))
    assert reads.file_fingerprint("weights") != before
