import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import labkit as lk
from labkit.batch import runner
from labkit.batch.execution import INTERRUPTED, Execution
from labkit.cli import main

OWN_KERNEL = '''
    import labkit as lk

    kernel = lk.Kernel("""
    __global__ void twice(const float* x, float* out, int n) {
        if (threadIdx.x < n) out[threadIdx.x] = x[threadIdx.x] * 2;
    }""")

    def by_hand(x):
        out = x.copy()
        kernel[1, 128](x, out, x.size)
        return out

    twice = lk.elementwise("twice", "x + x", inputs="x", reference=lambda x: 2 * x)
    run = lk.sweep(twice, {"by hand": by_hand}, shapes=shapes, dtypes="f32", peers=[], backend="host")
'''


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["sweep", "-p", "shaeps", "64"], "Did you mean 'shapes'?"),
        (["sweep", "-p", "ops", "add,devide"], "Did you mean 'divide'?"),
        (["sweep", "-p", "layouts", "transpose"], "Did you mean 'transposed'?"),
        (["sweep", "-p", "layouts", "Dense"], "Did you mean 'dense'?"),
        (["sweep", "-p", "shapes", "65,536"], "one size or several"),
        (["sweep", "-p", "dtypes", "float"], "ambiguous"),
        (["sweep", "-p", "backend", "cdua"], "Did you mean 'cuda'?"),
        (["sweep", "-p", "backend", "CUDA"], "Did you mean 'cuda'?"),
        (["sweep", "-p", "cases", "given.csv"], "Did you mean 'multiply'?"),
        (["sweep", "-p", "cases", "layouts.csv"], "Did you mean 'strided'?"),
        (["sweep", "-p", "peers", "cuppy"], "Did you mean 'cupy'?"),
        (["sweep", "-p", "params", "dept=10"], "Did you mean 'depth'?"),
        (["sweep", "-p", "ops", "add", "-p", "shapes", "4x8; 4"], "do not broadcast"),
        (["sweep", "-p", "ops", "less", "-p", "dtypes", "c64"], "does not take complex64"),
        (["sweep", "-p", "seed", "abc"], "whole number"),
        (["sweep", "-p", "check", "flase"], "true or false"),
        (["sweep", "-p", "cases", "absent.csv"], "no file at absent.csv"),
        (["sweep", "-f", "given.yaml"], "Did you mean 'dtypes'?"),
        (["swep"], "Did you mean 'sweep'?"),
        (["given.csv"], "not a Jupyter notebook"),
        (["sweep", "-o", "."], "holds other files"),
        (["--resume"], "no run to resume"),
        (["--resume", "-o", "mistyped"], "no run to resume"),
    ],
)
def test_a_bad_request_is_refused_before_anything_is_written(capsys, tmp_path, arguments, cause):
    Path("given.csv").write_text("op,shape\nmultipy,64\n")
    Path("layouts.csv").write_text("op,shape,layout\nadd,64,stride\n")
    Path("given.yaml").write_text("dtype: f16\n")
    assert main(["run", *arguments]) == 2
    assert cause in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["given.csv", "given.yaml", "layouts.csv"]


def test_no_compiler_is_refused_before_anything_is_written(start, checkout_env, tmp_path):
    checkout_env["CXX"] = "no-such-compiler"
    command = start("run", "sweep", "-p", "backend", "host")
    assert "CXX=no-such-compiler" in command.finish()
    assert command.returncode == 2
    assert not any(tmp_path.iterdir())


def test_a_run_of_the_users_own_notebooks(notebook, capsys):
    own = notebook("own {kernel}", OWN_KERNEL, parameters="shapes = [64]")
    shows = notebook(
        "shows",
        """
        import json, sys
        import labkit as lk
        json.dump([flag, tolerance, fill, sizes, label, lk.__file__, sys.executable], open("seen.json", "w"))
        lk.check("add", lambda x, y: x - y, dtypes="f32", backend="host").expect_failure()
        """,
        parameters="flag = True\ntolerance = fill = 0.0\nsizes: list = []  # a=b\nlabel = 'x'",
    )
    Path("given.yaml").write_text("tolerance: 1e-3\nflag: true\n")
    options = "-p flag false -p fill -1e4 -p sizes [1,2] -p label 007 -p shapes [8,16] -f given.yaml"
    assert main(["run", own, *options.split(), shows]) == 0
    assert "Passed. Rows: 1." in capsys.readouterr().out

    (folder,) = Path("reports/runs").iterdir()
    written = {"index.html", "summary.md", "results.csv", "run.json", "own {kernel}.ipynb", "shows.ipynb"}
    assert written <= {path.name for path in folder.iterdir()}
    *values, package, python = json.loads(Path("seen.json").read_text())
    assert values == [False, 0.001, -1e4, [1, 2], "007"]
    assert (package, python) == (lk.__file__, sys.executable)
    run = lk.load(folder)
    assert [(row["shape"], row["status"]) for row in run.rows] == [("8x16", "ok")]
    assert [verdict["ok"] for verdict in run.verdicts] == [False]

    assert main(["run", own, "-o", str(folder)]) == 2
    assert "Add --resume" in capsys.readouterr().err
    assert lk.load(folder).rows == run.rows

    quoted = {"cell_type": "markdown", "metadata": {"tags": ["report"]}, "source": "What it showed."}
    (folder / "shows.ipynb").write_text(json.dumps({"cells": [quoted]}))

    # The kernel covers 128 elements. The old case is stale, and the other notebook's verdict is not.
    assert main(["run", "--resume", own, "-p", "shapes", "129"]) == 1
    assert "FAILED by hand" in capsys.readouterr().out
    resumed = lk.load(folder)
    assert [(row["shape"], row["status"]) for row in resumed.rows] == [("129", "wrong")]
    assert resumed.verdicts == run.verdicts
    assert "What it showed." in (folder / "summary.md").read_text()


def test_each_way_for_a_notebook_to_fail_is_reported_and_the_rest_still_run(notebook, capsys):
    wrong_op = "lk.elementwise('twice', 'x', inputs='x', reference=lambda x: 2 * x)"
    notebooks = [
        notebook("exits", "import sys; sys.exit(0)", "print('never')"),
        notebook("dies", "import os; os._exit(0)"),
        notebook(
            "raises", f"import labkit as lk; lk.check({wrong_op}, dtypes='f32', backend='host')", "1 / 0"
        ),
    ]
    assert main(["run", *notebooks, "-o", "out"]) == 1
    printed, page = capsys.readouterr().out, Path("out/index.html").read_text()
    for cause in ("called sys.exit", "kernel died", "ZeroDivisionError"):
        assert cause in printed
        assert cause in page
    assert "FAILED check of labkit as twice" in printed


def test_a_failed_check_fails_the_run_unless_it_is_marked(notebook, capsys):
    check = "lk.check('add', lambda x, y: x - y, cases=lk.Case('float32[8]; float32[8]'), backend='host')"
    survey = "lk.check_exhaustive('abs', lambda x: x, backend='host')"
    cells = "import labkit as lk", f"{check}.expect_failure().expect_failure()", f"if more: {check}, {survey}"
    assert main(["run", notebook("study", *cells, parameters="more = False"), "-o", "out"]) == 0
    assert "wrong on purpose" in Path("out/summary.md").read_text()
    assert main(["run", "--resume", "-o", "out", "-p", "more", "true"]) == 1
    printed = capsys.readouterr().out
    assert "FAILED check of impl as add: 1 case" in printed
    assert "FAILED check of impl as abs" in printed
    run = lk.load("out")
    assert ([verdict["expected"] for verdict in run.verdicts], run.ok) == ([True, False, False], False)


def test_strict_fails_a_run_that_measured_nothing_and_stays_in_force(notebook, monkeypatch):
    monkeypatch.setattr(runner, "execute", lambda *arguments: Execution())
    assert main(["run", notebook("empty"), "-o", "out"]) == 0
    assert main(["run", "--resume", "--strict", "-o", "out"]) == 1
    assert main(["run", "--resume", "-o", "out"]) == 1


def test_a_sweep_that_times_nothing_or_whose_end_is_caught_is_no_pass(notebook, capsys):
    cells = """
        import contextlib
        import labkit as lk
        from labkit.harness import ambient
        lk.sweep("abs", lk.dense_only(abs), shapes=8, layouts="strided", backend="host")
        ambient.current().executor.run = None
        with contextlib.suppress(TypeError):
            lk.sweep("abs", abs, shapes=8, backend="host")
    """
    assert main(["run", notebook("idle", cells), "-o", "out"]) == 1
    printed = capsys.readouterr().out
    assert re.search("FAILED .*sweep 1 of idle.*unsupported.*dense", printed)
    assert "UNFINISHED idle" in printed


def test_a_run_is_unfinished_until_each_of_its_notebooks_has_run(notebook, monkeypatch):
    def ends(*endings):
        left = list(endings)

        def execute(*arguments):
            assert not Path("out/index.html").exists()  # which a kill now would leave with its old headline
            return Execution(left.pop(0))

        monkeypatch.setattr(runner, "execute", execute)

    first, second = notebook("first"), notebook("second")
    ends(INTERRUPTED)
    assert main(["run", first, second, "-o", "out"]) == 130
    ends("")
    assert main(["run", first, "--resume", "-o", "out"]) == 1
    assert not lk.load("out").finished
    ends("")
    assert main(["run", second, "--resume", "-o", "out"]) == 0


def test_a_worker_opens_the_gpu_for_the_command(monkeypatch, capsys):
    monkeypatch.setattr(runner, "gpu_count", lambda: 1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert main(["run", "sweep"]) == 2
    assert "A worker cannot open the cuda back end" in capsys.readouterr().err


def test_the_command_takes_no_cuda_context(cuda, notebook, checkout_env):
    code = (
        "import sys; from labkit.cli import main; from cuda.bindings import driver\n"
        "assert main(sys.argv[1:]) == 0\n"
        "sys.exit(driver.cuDevicePrimaryCtxGetState(driver.cuDeviceGet(0)[1])[2])"
    )
    path = notebook("small", "import labkit as lk; lk.sweep('add', shapes=64, peers=[])")
    assert subprocess.run([sys.executable, "-c", code, "run", path], env=checkout_env).returncode == 0


def test_joining_an_existing_cluster(notebook):
    from labkit.batch.pools import local_cluster

    own = notebook("own", OWN_KERNEL, parameters="shapes = [64, 100]")
    with local_cluster(1) as address:
        assert main(["run", own, "--scheduler", address, "-o", "out"]) == 0
    assert [(row["status"], "/0" in row["worker"]) for row in lk.load("out").rows] == [("ok", True)] * 2
