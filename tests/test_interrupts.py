"""In IPython, an interrupt is one line that names what was running."""

import os
import signal
import subprocess
import sys
import tempfile
import threading

import numpy as np
import pytest

import labkit as lk

SPIN = lk.Kernel("__global__ void spin(volatile float* x) { while (*x == *x) {} }", host_timeout=30)


def interrupt_soon():
    threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()


def python_loop():
    interrupt_soon()
    while True:
        pass


def kernel_loop():
    SPIN[1, 1](np.full(1, np.nan, "float32"))  # compiles it, and returns
    interrupt_soon()
    SPIN[1, 1](np.ones(1, "float32"))


def hanging(loop, calls_before=0):
    """An add that hangs on 77 elements."""
    calls = []

    def hangs(x, y):
        if x.size == 77:
            calls.append(None)
            if len(calls) > calls_before:
                loop()
        return x + y

    return hangs


@pytest.fixture
def interrupted(shell, capsys, monkeypatch, tmp_path):
    """Runs a cell that gets interrupted, and gives the line that it shows."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def run(cell, **variables):
        shell.user_ns.update(variables, lk=lk)
        result = shell.run_cell(f"{cell}\nwent_on = True")
        assert type(result.error_in_exec) is KeyboardInterrupt
        assert "went_on" not in shell.user_ns
        (line,) = capsys.readouterr().out.strip().splitlines()
        return line

    return run


@pytest.mark.parametrize(
    ("loop", "calls_before"),
    [(python_loop, 0), (python_loop, 20), pytest.param(kernel_loop, 0, marks=pytest.mark.slow)],
    ids=["checked", "timed", "in a kernel"],
)
def test_a_sweep_names_the_impl_and_the_case_and_keeps_its_rows(interrupted, loop, calls_before):
    impls = {"sound": np.add, "stuck": hanging(loop, calls_before)}
    line = interrupted("lk.sweep('add', impls, shapes='66, 77', backend='host')", impls=impls)
    assert "stuck" in line
    assert "sound" not in line
    assert "float32[77]" in line
    assert ("timing" in line) == bool(calls_before)
    assert [row["elements"] for row in eval(line[line.index("lk.load") :]).rows] == [66, 66]


def test_a_sweep_with_no_rows_offers_none(interrupted):
    line = interrupted("lk.sweep('add', impl, shapes='77', backend='host')", impl=hanging(python_loop))
    assert "hangs" in line
    assert "lk.load" not in line


def test_a_check_names_the_impl_and_the_case(interrupted):
    cases = [lk.Case(f"float32[{n}]; float32[{n}]") for n in (66, 77, 88)]
    cell = "lk.check('add', impl, cases=cases, backend='host')"
    line = interrupted(cell, impl=hanging(python_loop), cases=cases)
    assert "hangs" in line
    assert "float32[77]" in line


def test_a_check_in_threads_names_its_case_and_drops_the_rest(interrupted, monkeypatch):
    started, released = [], threading.Event()

    def run(checker, oracle):
        started.append(oracle)
        if oracle.case.arrays[0].shape == (100,):
            interrupt_soon()
        released.wait(0.5)

    monkeypatch.setattr("labkit.checks.checker.Checker._run", run)
    cases = [lk.Case(f"float32[{n}]; float32[{n}]") for n in range(100, 140)]
    assert "float32[100]" in interrupted("lk.check('add', cases=cases, backend='host')", cases=cases)
    assert len(started) < len(cases)


def test_a_reference_that_hangs_is_not_blamed_on_the_impl(interrupted, monkeypatch):
    monkeypatch.setattr("labkit.reference.oracle.Oracle.expected", lambda *_: python_loop())
    line = interrupted("lk.sweep('add', {'sound': add}, shapes='77', backend='host')", add=np.add)
    assert "reference" in line
    assert "sound" not in line


def test_an_interrupt_before_any_case_names_the_call(interrupted):
    line = interrupted("lk.check('add', cases=cases, backend='host')", cases=iter(python_loop, None))
    assert "lk.check" in line


WAIT_AFTER_COMPILING = """
import os, signal, threading
from labkit.backends.cuda import nvrtc

nvrtc.compile_cubin("__global__ void k() {}", "sm_90")
threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
os.read(os.pipe()[0], 1)
"""


def test_an_interrupt_ends_a_wait_after_the_first_compile_of_a_process(tmp_path):
    pytest.importorskip("cuda.bindings")
    command = [sys.executable, "-c", WAIT_AFTER_COMPILING]
    environment = os.environ | {"LABKIT_CACHE_DIR": str(tmp_path)}
    assert subprocess.run(command, env=environment, timeout=15).returncode == -signal.SIGINT
