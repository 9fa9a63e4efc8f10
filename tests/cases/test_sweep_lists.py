"""What a sweep's lists may hold: how many entries, and counts that are written as floats."""

import itertools

import numpy as np
import pytest

import labkit as lk
from labkit.bench.sweep import list_cases
from labkit.cases.maker import CaseMaker

HUGE = "1..2^40x1..2^40x1..2^40"


def cases_of(op, shapes=8, dtypes=None, layouts=None, params=None, cases=None):
    return [case for _, case in list_cases(op, shapes, dtypes, layouts, params, cases, "host")]


@pytest.fixture
def never_expanded(monkeypatch):
    monkeypatch.setattr(CaseMaker, "make", lambda *_: pytest.fail("A case was made."))


@pytest.mark.usefixtures("never_expanded")
@pytest.mark.parametrize(
    "lists",
    [
        {"shapes": range(1, 10**10)},
        {"shapes": itertools.count(1)},
        {"shapes": np.broadcast_to(8, 10**10)},
        {"shapes": ";".join([HUGE] * 10_000)},
        {"dtypes": itertools.repeat("f32")},
        {"layouts": itertools.repeat("dense")},
        {"params": {"depth": range(1, 10**30)}},
        {"params": {"depth": np.broadcast_to(8, 10**10)}},
        {"cases": itertools.repeat(lk.Case("int64[8]"))},
    ],
    ids=lambda lists: next(iter(lists)),
)
def test_an_endless_list_is_refused(lists):
    with pytest.raises(ValueError, match=r"Too many .*limit is 100,000"):
        cases_of("one_hot", **lists)


@pytest.mark.usefixtures("never_expanded")
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("op,shape\n" + f"add,{HUGE}\n" * 35, "line 3: Too many cases up to this row: 137,842"),
        ("op,shape,dtype\n" + "add,1..2^40x1..2^40,all\n" * 35, "Too many cases in a sweep"),
    ],
    ids=["shapes", "dtypes"],
)
def test_the_rows_of_a_table_are_counted_together(tmp_path, text, cause):
    (tmp_path / "cases.csv").write_text(text)
    with pytest.raises(ValueError, match=cause):
        cases_of(None, cases=tmp_path / "cases.csv")


def test_a_count_may_be_written_as_a_float():
    first, second = cases_of("one_hot", params={"depth": [10.0, 20], "on_value": 2.0})
    assert repr([first.params["depth"], second.params["depth"], first.params["on_value"]]) == "[10, 20, 2.0]"
    with pytest.raises(TypeError, match="depth"):
        cases_of("one_hot", params={"depth": 10.5})


def test_a_float_that_the_op_takes_stays_one():
    def reference(x, *, top=3, scale=1):
        return np.sort(x)[:top] * scale

    (case,) = cases_of(
        lk.declare("best", reference=reference, inputs="x[n]"), params={"top": 5.0, "scale": 2.0}
    )
    assert repr(dict(case.params)) == "{'top': 5, 'scale': 2.0}"
    (case,) = cases_of(lk.fuse(lambda x, *, scale=1: x * scale), params={"scale": 2.0})
    assert repr(case.params["scale"]) == "2.0"
