"""Every public name has help that a user can act on."""

import inspect
import re

import pytest

import labkit as lk

NAMES = [name for name in dir(lk) if not name.startswith("_") and not inspect.ismodule(getattr(lk, name))]
MADE_BY_USERS = ("Case", "Kernel", "Launch", "Peer", "Tuning", "dense_only")


@pytest.mark.parametrize("name", NAMES)
def test_it_names_every_argument(name):
    value = getattr(lk, name)
    text = value.__doc__
    assert len(text) > 40
    if not inspect.isclass(value) or name in MADE_BY_USERS:
        arguments = inspect.signature(value).parameters
        assert [each for each in arguments if not re.search(rf"\b{each}\b", text)] == []
    if isinstance(value, lk.Op):
        assert "Accuracy: " in text
        assert "C++" not in text


def test_an_ops_help_has_its_budgets():
    assert lk.power.__doc__.startswith("x to the power y")
    assert "within 1 ULP in float16, bfloat16; within 4 ULP in float32" in lk.power.__doc__
