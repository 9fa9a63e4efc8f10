import pickle

import numpy as np
import pytest

import labkit as lk

DECLARATION = """template <typename T, int ITEMS, bool ADD = false>
__global__ void scale(const T* __restrict__ x, T* out, unsigned int n)"""
SOURCE = DECLARATION + " { for (int i = 0; i < n; ++i) out[i] = x[i] * ITEMS; }"


def launch_line(kernel):
    return next(line for line in kernel.__doc__.splitlines() if "[grid, block]" in line).partition(": ")[2]


@pytest.mark.parametrize("cell", [f"%%cuda\n{SOURCE}", f"import labkit as lk\nscale = lk.Kernel({SOURCE!r})"])
def test_ipython_shows_the_kernels_help_and_not_the_classs(shell, cell):
    shell.run_cell(cell).raise_error()
    shown = shell.object_inspect_text("scale")
    assert DECLARATION in shown
    assert launch_line(shell.user_ns["scale"]) in shown
    assert lk.Kernel.__doc__.splitlines()[0] not in shown


def test_the_class_keeps_its_own_help(shell):
    shell.run_cell("import labkit as lk").raise_error()
    assert "host_timeout" in shell.object_inspect_text("lk.Kernel")


@pytest.mark.parametrize(("template", "factor"), [({}, 4), ({"ITEMS": 3}, 3)])
def test_the_launch_that_it_shows_runs(template, factor):
    scale = pickle.loads(pickle.dumps(lk.Kernel(SOURCE).specialize(**template)))
    x, out = np.ones(2, "int32"), np.zeros(2, "int32")
    eval(launch_line(scale), {"scale": scale, "grid": 1, "block": 1, "x": x, "out": out, "n": 2})
    assert out.tolist() == [factor] * 2


@pytest.mark.parametrize(
    "declaration",
    [
        "__global__ void k()",
        "__global__ void k(float x[4], const std::size_t, Pair<int, float>* p, int n = 2 * 3)",
        "template <class... Ts>\n__global__ void k(...)",
    ],
)
def test_a_declaration_is_shown_as_it_is_written(declaration):
    assert lk.Kernel(declaration + " {}").__doc__.startswith(declaration + "\n")
