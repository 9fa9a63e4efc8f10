import numpy as np
import pytest

from labkit.errors import BackendError, CompileError, LaunchError
from labkit.raw import source as sources
from labkit.raw.kernel import Kernel

CELL = """%%cuda -DBASE={base}
__global__ void store(int* out) { *out = BASE + 1; }
template <class T> __global__ void clear(T* out) { *out = 0; }
"""


def test_a_cell_defines_its_kernels_and_an_edit_replaces_them(shell, backend):
    out = backend.upload(np.zeros(1, "int32"))
    for cell, expected in [(CELL, 11), (CELL.replace("+ 1", "+ 2"), 12)]:
        shell.run_cell(cell).raise_error()
        shell.user_ns["store"][1, 1](out)
        assert backend.download(out)[0] == expected
    assert shell.user_ns["clear"].name == "clear"


def test_an_error_names_the_cells_line_and_retires_the_old_kernel(shell, capsys):
    shell.run_cell(CELL).raise_error()
    error = shell.run_cell(CELL.replace("+ 1", "+ typo")).error_in_exec
    assert isinstance(error, CompileError)
    assert "store" not in shell.user_ns
    shown = capsys.readouterr().out
    assert '<cell>(2): error: identifier "typo" is undefined' in shown
    assert "magic.py" not in shown


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("int* out)", "int* out"),
        ("store(int", "store int"),
        ("+ 1; }", "+ 1;"),
        ("__global__ void store", "__globl__ void store"),
        ("__global__ void store", "/* __global__ void store"),
        ("void store(int* out)", "void __launch_bounds__(32 store(int* out)"),
    ],
)
def test_a_cell_too_broken_to_read_gets_the_compilers_error_and_retires_its_kernels(shell, old, new):
    shell.run_cell(CELL).raise_error()
    shell.run_cell("%%cuda\n__global__ void out() {}").raise_error()  # named like a parameter above
    assert isinstance(shell.run_cell(CELL.replace(old, new)).error_in_exec, CompileError)
    assert shell.user_ns.keys() & {"store", "clear", "out"} == {"out"}


def test_a_kernel_whose_signature_is_not_closed_gets_the_compilers_error():
    with pytest.raises(CompileError, match="expected"):
        Kernel("__global__ void store(int* out { *out = 1; }")[1, 1](np.zeros(1, "int32"))


def test_without_nvrtc_the_host_compiler_checks_the_cell(shell, monkeypatch):
    def missing(*arguments):
        raise BackendError("no NVRTC")

    monkeypatch.setattr(sources, "compile_for_gpu", missing)
    assert "<cell>:2:" in str(shell.run_cell(CELL.replace("+ 1", "+ typo")).error_in_exec)


def test_a_cell_without_a_kernel_is_refused(shell):
    assert "no __global__" in str(shell.run_cell("%%cuda\n__device__ int x;").error_in_exec)


TEMPLATE = """%%cuda
namespace own { struct Twice { friend __device__ float apply(Twice, float x) { return 2 * x; } }; }
template <typename T, int N>
__global__ void scale(const T* x, T* out) {
  BODY
}
"""


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("out[0] = x[j];", r'<cell>\(5\).*"j" is undefined|.j. was not declared'),
        ("flaot y = 1;", "flaot"),
        ("out[threadIdx.xx] = 1;", "xx"),
        ("out[0] = x[0] out[1] = 1;", "expected"),
        ("out[0] = expff(x[0]);", "expff"),
    ],
)
def test_a_typo_in_a_template_shows_in_its_own_cell(shell, body, message):
    if message == "expff":  # a C++ compiler looks for it only at the first use
        pytest.importorskip("cuda.bindings")
    with pytest.raises(CompileError, match=message):
        shell.run_cell(TEMPLATE.replace("BODY", body)).raise_error()


@pytest.mark.parametrize(
    "body",
    [
        "out[0].x = x[0].y;",
        "typename T::Inner inner; out[0] = inner.made();",
        'static_assert(N % 32 == 0 && sizeof(T) == 8, "no guess would do");',
        "out[0] = __float2half(__half2float(x[0]));",
        "apply(x[0], 1.0f);",
    ],
)
def test_a_template_that_needs_other_arguments_is_no_typo(shell, body):
    shell.run_cell(TEMPLATE.replace("BODY", body)).raise_error()
    assert shell.user_ns["scale"].name == "scale"


def test_the_line_sets_the_hosts_time_limit(shell):
    cell = "%%cuda --host-timeout 0.05 -DN=1\n__global__ void spin(volatile int* x) { while (*x != N) {} }"
    shell.run_cell(cell).raise_error()
    assert shell.user_ns["spin"]._host_timeout == 0.05
    with pytest.raises(LaunchError, match="--host-timeout after %%cuda"):
        shell.user_ns["spin"][1, 1](np.zeros(1, "int32"))
    with pytest.raises(ValueError, match="Give it seconds"):
        shell.run_cell(cell.replace("0.05", "soon")).raise_error()
