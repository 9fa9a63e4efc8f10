"""A kernel whose source was replaced never runs."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest
from IPython.core.error import UsageError

import labkit as lk
from labkit.harness.worker import Fault, Worker

STORE = "__global__ void store(int* out) { *out = 1; }\n"
FILL = "template <int N = 0> __global__ void fill(int* out) { *out = N + 1; }\n"
CELL = f"%%cuda\n{STORE}{FILL}"
EDITED = CELL.replace("1;", "2;")
with_and_without_ids = pytest.mark.parametrize("cell_id", ["first", None])


def run(shell, cell, cell_id=None):
    shell.run_cell(cell, cell_id=cell_id).raise_error()
    return dict(shell.user_ns)


def stored(backend, launch):
    out = backend.upload(np.zeros(1, "int32"))
    launch(out)
    return backend.download(out)[0]


def assert_stale(backend, launch):
    out = backend.upload(np.zeros(1, "int32"))
    with pytest.raises(lk.LaunchError, match="stale"):
        launch(out)
    assert backend.download(out)[0] == 0


@with_and_without_ids
def test_however_it_was_kept_it_runs_only_while_its_text_is_the_cells(shell, backend, cell_id):
    fill = run(shell, CELL, cell_id)["fill"]
    saved = pickle.dumps(fill)
    kept = [
        fill[1, 1],
        fill.specialize(N=0)[1, 1],
        copy.deepcopy(fill)[1, 1],
        lambda out: fill.specialize().specialize(N=0)[1, 1](out),
        lambda out: pickle.loads(saved)[1, 1](out),
    ]
    run(shell, CELL, cell_id)
    assert [stored(backend, launch) for launch in kept] == [1] * 5
    edited = run(shell, EDITED, cell_id)["fill"][1, 1]
    assert stored(backend, edited) == 2
    for launch in kept:
        assert_stale(backend, launch)
    with pytest.raises(lk.LaunchError, match="stale"):
        fill.inspect()
    run(shell, CELL, cell_id)
    assert [stored(backend, launch) for launch in kept] == [1] * 5
    assert_stale(backend, edited)


def test_a_launch_on_tensors_like_the_last_is_refused_too(shell, backend):
    torch = pytest.importorskip("torch")
    out = torch.zeros(1, dtype=torch.int32, device="cuda" if backend.name == "cuda" else "cpu")
    launch = run(shell, CELL)["store"][1, 1]
    for _ in range(3):
        launch(out)
    run(shell, EDITED)
    with pytest.raises(lk.LaunchError, match="stale"):
        launch(out)


@with_and_without_ids
@pytest.mark.parametrize(
    "edited",
    [
        f"%%cuda\n{FILL}",
        CELL.replace("store", "renamed"),
        CELL.replace("%%cuda", "%%cuda -DX=1"),
        CELL.replace("%%cuda", "%%cuda --host-timeout soon"),
        CELL.replace("1;", "typo;"),
        CELL.replace("{", ""),
        f"# a note\n{EDITED}",
        f"%%capture\n{EDITED}",
    ],
)
def test_any_edit_replaces_all_of_the_cell(shell, host, cell_id, edited):
    store = run(shell, CELL, cell_id)["store"]
    shell.run_cell(edited, cell_id=cell_id)
    assert_stale(host, store[1, 1])
    assert shell.user_ns.get("store") is not store


@pytest.mark.parametrize(
    "edited", ["%%cuda\n__global__ void other() {}", "%%cuda\n", f"%%cdua\n{STORE}", "1"]
)
def test_a_cell_that_keeps_no_name_is_known_by_its_id(shell, host, edited):
    store = run(shell, CELL, "first")["store"]
    run(shell, "%reload_ext labkit")
    shell.run_cell(edited, cell_id="second")
    assert stored(host, store[1, 1]) == 1
    shell.run_cell(edited, cell_id="first")
    assert_stale(host, store[1, 1])
    assert "store" not in shell.user_ns


def test_another_cell_replaces_only_the_kernel_that_it_defines(shell, host):
    old = run(shell, CELL, "first")
    new = run(shell, f"%%cuda\n{STORE.replace('1', '3')}", "second")["store"]
    assert_stale(host, old["store"][1, 1])
    assert stored(host, old["fill"][1, 1]) == 1
    run(shell, f"%%cuda\n{FILL}", "first")
    assert stored(host, new[1, 1]) == 3


@pytest.mark.parametrize(
    "mention",
    [
        "// like __global__ void store(int* out) {}\n",
        "/* void store(out) {\n} */",
        'printf("__global__ void store(%d) {", 1);',
        "store(out);",
        "(void)store((int*)(void*)out);",
        "store<<<1, 1>>>(out);",
        "} __global__ void store(int*); void helper() {",
    ],
)
@pytest.mark.parametrize("brace", ["{", ""])
def test_a_broken_cell_leaves_a_kernel_that_it_only_mentions(shell, host, mention, brace):
    run(shell, CELL)
    broken = f"%%cuda\n__global__ void other(int* out) {brace} {mention} typo; }}"
    assert isinstance(shell.run_cell(broken).error_in_exec, lk.CompileError)
    assert stored(host, shell.user_ns["store"][1, 1]) == 1


def test_a_kernel_from_text_keeps_its_code(shell, host):
    run(shell, CELL)
    own = lk.Kernel(STORE + FILL, "store")
    run(shell, EDITED)
    assert stored(host, own[1, 1]) == 1


def test_a_stale_kernel_is_neither_passed_nor_timed(shell, host):
    cell = "%%cuda\n__global__ void negate(const float* x, float* y) { y[blockIdx.x] = -x[blockIdx.x]; }"
    negate = run(shell, cell)["negate"]
    impl = lk.impl(lambda x, out: negate[x.size, 1](x, out), dense=True)
    check = partial(lk.check, lk.negative, impl, cases=[lk.Case("f32[8]")], backend="host")
    assert check().ok
    run(shell, cell.replace("-x", "x"))
    assert not check().ok
    (row,) = lk.sweep(lk.negative, {"kept": impl}, shapes=8, backend="host").rows
    assert row["time_us"] is None
    assert "stale" in row["detail"]
    with pytest.raises(ValueError, match="stale"):
        lk.tune(lk.negative, lambda n: impl, grid={"n": [1]}, shapes=8, backend="host")


def test_a_worker_follows_the_notebook(shell, host):
    store = run(shell, CELL)["store"]

    def launch():
        out = np.zeros(1, "int32")
        store[1, 1](out)
        return out[0]

    worker = Worker()
    try:
        assert worker.call(launch, timeout=120) == 1
        run(shell, EDITED)
        with pytest.raises(Fault, match="stale"):
            worker.call(launch, timeout=120)
        run(shell, CELL)
        assert worker.call(launch, timeout=120) == 1
    finally:
        worker.stop()


@pytest.mark.parametrize(
    ("source", "edited"), [("cell", "value.cuh"), ("file", "value.cuh"), ("file", "store.cu")]
)
def test_an_edited_file_makes_its_kernels_stale_from_the_next_cell(
    shell, host, tmp_path, monkeypatch, source, edited
):
    monkeypatch.chdir(tmp_path)
    text = '#include "value.cuh"\n__global__ void store(int* out) { *out = VALUE * 1; }'
    (tmp_path / "store.cu").write_text(text)
    (tmp_path / "value.cuh").write_text("#define VALUE 1")
    cell = f"%%cuda\n{text}" if source == "cell" else "import labkit\nstore = labkit.Kernel('store.cu')"
    old, from_text = run(shell, cell)["store"][1, 1], lk.Kernel(text)[1, 1]
    file = tmp_path / edited
    original = file.read_text()
    monkeypatch.chdir("/")

    file.write_text(original.replace("1", "2"))
    run(shell, "pass")
    assert_stale(host, old)
    assert stored(host, from_text) == 1
    file.unlink()
    run(shell, "pass")
    assert_stale(host, old)
    file.write_text(original)
    run(shell, "pass")
    assert stored(host, old) == 1
    file.unlink()
    run(shell, "pass")
    assert stored(host, old) == 1


@pytest.mark.parametrize("above", ["# a note", "// it's a note", "/* a\n note */", "import os\n", "%time 1"])
def test_a_line_above_the_magic_is_named_as_the_cause(shell, above):
    error = shell.run_cell(f"{above}\n{CELL}").error_before_exec
    assert isinstance(error, UsageError)
    assert "first line" in str(error)


@pytest.mark.parametrize(
    "cell",
    [f"\n\n{CELL}", f"%%time\n{CELL}", f"text = '''\n{CELL}'''", "# %%cuda\n1", f"%%writefile x\n\n{CELL}"],
)
def test_a_magic_that_is_in_its_place_or_only_quoted_is_let_be(shell, host, cell, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store = run(shell, CELL)["store"]
    run(shell, cell)
    assert stored(host, store[1, 1]) == 1
