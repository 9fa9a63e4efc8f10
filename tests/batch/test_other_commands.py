import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import labkit as lk
from labkit.batch.notebooks import builtin_notebooks
from labkit.cli import main

CHECKOUT = Path(__file__).parents[2]


def save_run(folder, time_us, device="H100", **meta):
    row = {
        "case": "add 64",
        "op": "add",
        "impl": "labkit",
        "backend": "cuda",
        "device": device,
        "status": "ok",
    }
    lk.Run([row | {"time_us": time_us, "copy_gbps": 3000.0, "method": "graph"}], meta).save(folder)


def test_compare_sets_the_exit_status(capsys):
    save_run("old", 100.0)
    save_run("new", 120.0)
    assert main(["compare", "old", "new"]) == 0
    assert "labkit compare old new" in capsys.readouterr().out
    assert main(["compare", "old", "new", "--fail-if-slower", "10%"]) == 1
    assert main(["compare", "old", "new", "--fail-if-slower", "30"]) == 0
    with pytest.raises(SystemExit):
        main(["compare", "old", "new", "--fail-if-slower", "nan"])


def test_compare_fails_on_a_run_that_failed_also_without_a_limit():
    save_run("old", 100.0)
    save_run("new", 50.0, failed_notebooks={"mine": "Cell 3 raised"})
    assert main(["compare", "old", "new"]) == 1
    assert main(["compare", "old", "new", "--fail-if-slower", "5"]) == 1


def test_compare_refuses_another_device_unless_forced(capsys):
    save_run("old", 100.0)
    save_run("new", 100.0, device="A100")
    assert main(["compare", "old", "new"]) == 2
    assert "--force" in capsys.readouterr().err
    assert main(["compare", "old", "new", "--force"]) == 0


def test_init_keeps_an_edited_notebook():
    Path("lab").mkdir()
    Path("lab/sweep.ipynb").write_text("mine")
    assert main(["init", "lab"]) == 0
    assert {path.stem for path in Path("lab").iterdir()} == builtin_notebooks().keys()
    assert Path("lab/sweep.ipynb").read_text() == "mine"


def test_doctor_passes_here(capsys):
    assert main(["doctor"]) == 0
    assert "compiled and ran" in capsys.readouterr().out


def test_doctor_gives_the_fix_for_a_missing_compiler(start, checkout_env):
    checkout_env |= {"CXX": "no-such-compiler", "CUDA_VISIBLE_DEVICES": ""}
    command = start("doctor")
    output = command.finish()
    assert command.returncode == 1
    assert "FAIL C++ compiler" in output
    assert "Fix: install g++" in output


def test_importing_labkit_loads_no_heavy_library(checkout_env):
    code = "import sys, labkit; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], env=checkout_env, text=True).split())
    assert "labkit" in loaded
    assert loaded.isdisjoint({"pandas", "matplotlib", "cupy", "papermill", "IPython", "torch", "distributed"})


def test_the_wheel_is_whole_and_works_away_from_the_checkout(tmp_path, checkout_env):
    builders = pytest.importorskip("hatchling.builders.wheel")
    (wheel,) = builders.WheelBuilder(str(CHECKOUT)).build(directory=str(tmp_path))
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall("site")
        held = set(archive.namelist())
    sources = [path for path in (CHECKOUT / "labkit").rglob("*") if path.is_file() and path.suffix != ".pyc"]
    assert {str(path.relative_to(CHECKOUT)) for path in sources} <= held

    checkout_env["PYTHONPATH"] = f"{tmp_path / 'site'}:{checkout_env['PYTHONPATH']}"
    Path("site/labkit/notebooks/only_in_the_wheel.ipynb").touch()
    subprocess.run([sys.executable, "-m", "labkit", "init", "lab"], env=checkout_env, check=True)
    assert {path.stem for path in Path("lab").iterdir()} == {*builtin_notebooks(), "only_in_the_wheel"}
