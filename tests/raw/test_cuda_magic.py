import numpy as np
import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from labkit.errors import BackendError, CompileError
from labkit.raw import source as sources
from labkit.raw.kernel import Kernel

CELL = """%%cuda -DBASE={base}
__global__ void store(int* out) { *out = BASE + 1; }
template <class T> __global__ void clear(T* out) { *out = 0; }
"""


@pytest.fixture
def shell(tmp_path):
    config = Config(HistoryManager={"enabled": False})
    shell = InteractiveShell.instance(config=config, ipython_dir=str(tmp_path))
    shell.run_cell("%load_ext labkit\nbase = 10").raise_error()
    yield shell
    shell.restore_sys_module_state()
    InteractiveShell.clear_instance()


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
