"""A typo is reported at its own line, with nothing from the text that labkit and NVRTC add."""

import re

import numpy as np
import pytest

import labkit as lk

pytest.importorskip("cuda.bindings")

SOURCE = """template <typename T, int N = 2>
__global__ void scale(const T* x, T* out) {
  for (int i = 0; i < N; ++i) { out[i] = x[i]; }
}"""
X = np.ones(2, "float32")
TYPOS = {  # the text, what it becomes, and the line of the first error
    "an open brace": ("x[i]; }", "x[i];", 2),
    "a keyword": ("typename", "typenme", 1),
    "the type of a template parameter": ("int N", "itn N", 1),
    "the return type": ("void", "viod", 2),
    "one that hides the kernel": ("scale(", "scale ", 2),
    "one that hides a parameter": ("x, T", "x T", 2),
    "a name in the body": ("x[i]", "x[j]", 3),
    "a call in the body": ("x[i]", "expff(x[i])", 3),
}
each_typo = pytest.mark.parametrize(("old", "new", "line"), TYPOS.values(), ids=TYPOS)


def places(error):
    return re.findall(r"^(\S+)\((\d+)\): error", str(error), re.MULTILINE)


def assert_only_in(origin, line, error):
    assert places(error)[0] == (origin, str(line))
    assert {name for name, _ in places(error)} == {origin}
    assert "__nv_name_map" not in str(error)
    assert error.__context__ is None or error.__suppress_context__


@each_typo
def test_at_a_launch(old, new, line):
    with pytest.raises(lk.CompileError) as raised:
        lk.Kernel(SOURCE.replace(old, new))[1, 1](X, X.copy())
    assert_only_in("<kernel>", line, raised.value)


@each_typo
def test_in_a_cell(shell, old, new, line):
    error = shell.run_cell(f"%%cuda\n{SOURCE.replace(old, new)}").error_in_exec
    assert_only_in("<cell>", line + 1, error)


def test_an_open_brace_is_the_only_error():
    with pytest.raises(lk.CompileError) as raised:
        lk.Kernel(SOURCE.removesuffix("}")).inspect(X, X)
    assert len(places(raised.value)) == 1


def test_a_source_may_count_on_the_header_that_its_arguments_bring():
    source = SOURCE.replace("{ out[i] = x[i]; }", "{ __half y = x[i];\n out[i] = expff(x[i]); }")
    with pytest.raises(lk.CompileError) as raised:
        lk.Kernel(source).specialize(T="float16").inspect()
    assert places(raised.value) == [("<kernel>", "4")]


def test_a_misspelt_template_argument_is_one_error():
    with pytest.raises(lk.CompileError, match="flaot") as raised:
        lk.Kernel(SOURCE).specialize(T="flaot").inspect()
    assert len(places(raised.value)) == 1
