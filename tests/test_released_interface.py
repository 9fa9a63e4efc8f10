"""What programs written against a release rely on. The fixture only ever grows."""

import inspect
import json
import re
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import labkit as lk
from labkit.batch.notebooks import find_notebooks
from labkit.cli import main

RELEASED = json.loads((Path(__file__).parent / "fixtures" / "interface.json").read_text())


def negate(x):
    return -x


@cache
def example(kind):
    """An object of each kind that users receive."""
    case = lk.Case("float32[8]")
    kernel = lk.Kernel("__global__ void one(float* x) { *x = 1; }")
    makers = {
        "Op": lambda: lk.add,
        "Unfused": lambda: lk.add.unfused,
        "Backend": lambda: lk.get_backend("host"),
        "Case": lambda: case,
        "Launch": lambda: lk.one_hot.explain(np.arange(3), 3).launch,
        "Explanation": lambda: lk.abs.explain(np.ones(3)),
        "Kernel": lambda: kernel,
        "Inspection": kernel.inspect,
        "Difference": lambda: kernel.inspect().diff(kernel.inspect()),
        "Peer": lambda: lk.Peer("numpy", negate),
        "Verdict": lambda: lk.check(lk.abs, negate, cases=[case], backend="host"),
        "Failure": lambda: example("Verdict").failures[0],
        "Survey": lambda: lk.check_exhaustive(lk.negative, negate, backend="host"),
        "Run": lambda: lk.load(Path(__file__).parent / "fixtures" / "run-v1"),
        "Profile": lambda: lk.load(Path(__file__).parent / "fixtures" / "planted").profiles[0],
        "Comparison": lambda: lk.compare(example("Run"), "one pass", "2 lanes"),
        "Tuned": lambda: lk.tune(lk.negative, lambda n: negate, grid={"n": 1}, shapes=8, backend="host"),
    }
    return makers[kind]()


def arguments(function):
    """Each as it is written in a definition, after its kind."""
    parameters = inspect.signature(function).parameters.values()
    return [f"{p.kind.name.lower()} {p.replace(annotation=p.empty)}" for p in parameters]


def assert_takes(function, released):
    """New arguments must be optional, and must not move an old one."""
    now = arguments(function)
    positional = [each for each in released if each.startswith("positional")]
    assert now[: len(positional)] == positional
    assert set(released) <= set(now)
    assert all("=" in each or each.startswith("var_") for each in set(now) - set(released))


@pytest.mark.parametrize("name", RELEASED["names"])
def test_names(name):
    assert name in lk.__all__ or (name in dir(lk) and name in ("sum", "max", "min", "any", "all", "round"))
    value, released = getattr(lk, name), RELEASED["names"][name]
    if isinstance(released, str):
        assert released in [base.__name__ for base in value.__mro__]
    elif released is not None:
        assert_takes(value, released)


@pytest.mark.parametrize("path", RELEASED["members"])
def test_members(path):
    kind, name = path.split(".")
    member = getattr(example(kind), name)
    if RELEASED["members"][path] is not None:
        assert_takes(member, RELEASED["members"][path])


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_commands(command, capsys):
    with pytest.raises(SystemExit) as stopped:
        main([command, "--help"])
    assert stopped.value.code == 0
    assert set(RELEASED["commands"][command]) <= set(re.findall(r"[\w-]+", capsys.readouterr().out))


@pytest.mark.parametrize("name", RELEASED["notebooks"])
def test_notebook_parameters(name):
    (notebook,) = find_notebooks([name])
    assert RELEASED["notebooks"][name].items() <= notebook.defaults.items()
