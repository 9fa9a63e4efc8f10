"""The replay line is pasted where the check was written, whatever things are called there."""

import pytest

import labkit as lk

SETUP = """
import numpy as np
import labkit as lk

relu = lk.elementwise("rectifier", "x < T(0) ? T(0) : x", inputs="x", reference=lambda x: np.maximum(x, 0))

def launcher(floor):
    return lk.dense_only(lambda x, *, out: np.maximum(x, floor, out=out))

def inside(floor):
    local = launcher(floor)
    return lk.check(relu, local, **how)

def named(x):
    return x

impls = {"wrong": launcher(1), "right": launcher(0)}
how = {"dtypes": "int8", "backend": "host"}
"""


@pytest.mark.parametrize(
    ("code", "start"),
    [
        ("found = lk.check(relu, impls['wrong'], **how)", "lk.check(relu, impls['wrong'], cases"),
        ("mine = launcher(1); found = lk.check(relu, mine, **how)", "lk.check(relu, mine, cases"),
        ("found = lk.check('abs', named, **how)", "lk.check(lk.abs, named, cases"),
        ("found = lk.check(relu, launcher(1), **how)", "lk.check(relu, lk.Verdict.unnamed["),
        ("found = inside(1)", "lk.check(relu, lk.Verdict.unnamed["),
        ("all = []\nfor f in impls.values(): all += [lk.check(relu, f, **how)]\nfound = all[0]", "lk.check("),
        ("import labkit; del lk; found = labkit.check(relu, named, **how)", "labkit.check(relu, named, "),
        ("check = lk.check; del lk; found = check(relu, named, **how)", "__import__('labkit').check("),
        ("found = lk.check(relu, named, cases=lk.Case.of(-np.ones(3)), backend='host')", "lk.check(relu, "),
        ("found = lk.check_exhaustive(relu, named, backend='host')", "lk.check_exhaustive(relu, named, "),
        (
            "found = lk.check(lk.grad(lk.exp), lambda dy, x: dy, dtypes='f32', backend='host')",
            "lk.check(lk.grad(lk.exp), ",
        ),
    ],
)
def test_it_gives_the_same_failure(code, start):
    names = {}
    exec(SETUP + code, names)
    found = names["found"]
    assert found.replay.startswith(start)
    assert list(map(str, eval(found.replay, names).failures)) == [str(found.failures[0])]


def test_a_peer_is_checked_and_replayed_by_its_name():
    found = lk.check("sum", "numpy", dtypes="float16", backend="host")  # it adds up columns in float16
    assert found.replay.startswith("lk.check(lk.sum, 'numpy', ")
    assert not eval(found.replay).ok
