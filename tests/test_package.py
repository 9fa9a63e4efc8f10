"""What tools see of the package: its types, its names and its dependencies."""

import ast
import os
import re
import subprocess
import sys
import tomllib
from collections import Counter
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

import labkit as lk

ROOT = Path(__file__).parents[1]
NODES = [node for path in ROOT.glob("labkit/**/*.py") for node in ast.walk(ast.parse(path.read_text()))]

PROGRAM = """
import numpy as np
import labkit as lk
from labkit import *

run: lk.Run = lk.sweep(lk.add, {"a": np.add}, shapes=[8, (4, 4), "2^10"], dtypes=[np.float16, "f32"])
verdict: Verdict = check("add", lk.dense_only(np.add), dtypes=np.dtype("int8"))
failure: lk.Failure = verdict.failures[0]
lk.Kernel("")[(1, 2), 32](np.ones(3), lk.add(np.ones(3), 1))
lk.chekc(1, 2, 3)  # error
lk.check(lk.add, 3)  # error
lk.sweep("add", shapes=1.5)  # error
lk.add.explain(1, 2).inspect().registres  # error
"""

# The program uses none of these, and reading them would be most of mypy's work.
UNREAD = (
    "IPython bs4 dask distributed ipykernel ipywidgets jax jinja2 jupyter_client matplotlib mistune nbclient "
    "nbformat pandas papermill PIL torch"
)


def test_mypy_takes_a_right_program_and_finds_the_mistakes(tmp_path):
    pytest.importorskip("mypy")
    config, unread = tmp_path / "mypy.ini", ",".join(f"{name}.*" for name in UNREAD.split())
    config.write_text(
        f"[mypy]\nfollow_imports = silent\ncache_dir = {os.devnull}\n"
        f"[mypy-{unread}]\nfollow_imports = skip\nfollow_imports_for_stubs = true\n"
    )
    command = [sys.executable, "-m", "mypy", f"--config-file={config}", "-c", PROGRAM]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    marked = [number for number, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# error")]
    assert list(map(int, re.findall(r":(\d+): error", printed))) == marked, printed


def test_an_editor_completes_names_without_running_anything():
    jedi = pytest.importorskip("jedi")
    script = jedi.Script("import labkit as lk\nlk.sw", project=jedi.Project(ROOT))
    assert [each.name for each in script.complete()] == ["sweep"]


def test_every_public_name_loads():
    assert all(callable(getattr(lk, name)) for name in dir(lk))
    assert dir(lk) == sorted([*lk.__all__, "sum", "max", "min", "any", "all", "round"])


def test_no_two_classes_share_a_name():
    names = Counter(node.name for node in NODES if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_the_dependencies_are_what_is_imported():
    def normal(requirement):
        return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")

    modules = {node.module for node in NODES if isinstance(node, ast.ImportFrom)}
    modules |= {alias.name for node in NODES if isinstance(node, ast.Import) for alias in node.names}
    optional = {"cuda", "cupy", "distributed", "jax", "pynvml", "torch"}
    libraries = {name.partition(".")[0] for name in modules} - sys.stdlib_module_names - optional - {"labkit"}
    installed = packages_distributions()
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert set(map(normal, declared)) == {normal(installed[name][0]) for name in libraries}


def test_conda_has_the_same_bounds_as_pip():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    conda = re.sub(r" |-base", "", (ROOT / "environment.yml").read_text()).replace("_", "-").splitlines()
    assert [each for each in declared if f"-{each.replace('_', '-')}" not in conda] == []
    assert {"numpy>=2.2.5", "jupyter-client>=7.4.9,!=8.0.*"} <= set(declared)
