"""Triton's functions, from a cell to a worker. Triton compiles for a named GPU without one."""

import pickle

import pytest

from labkit.harness import pickling
from labkit.harness.worker import Worker
from tests.frameworks.test_triton_and_extensions import from_cell

CELL = """
import triton
import triton.language as tl
from triton import cdiv, language as only_annotated, next_power_of_2
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

SCALE = tl.constexpr(3.5)
WIDE = tl.constexpr(tl.float32)
STEP = tl.constexpr(7)

@triton.constexpr_function
def factorial(n):
    return n * factorial(n - 1) if n else 1

@triton.jit
def repeat(x, TIMES: only_annotated.constexpr, BY: tl.constexpr = STEP):
    if TIMES == 0:
        return x
    else:
        return repeat(x + BY, TIMES - 1)

@triton.autotune([triton.Config({"BLOCK": 64})], key=["n"], reset_to_zero=["out"])
@triton.heuristics({"PARTS": lambda args: cdiv(args["n"], 10)})
@triton.jit(do_not_specialize=["n"], repr=lambda _: "renamed")
def kernel(out, n, BLOCK: tl.constexpr, PARTS: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.store(out + i, repeat(i.to(WIDE), 2) * SCALE + factorial(PARTS) + triton.cdiv(BLOCK, 5), i < n)

def add():
    parts = kernel.fn.values["PARTS"]({"n": 31})
    constants = {"BLOCK": kernel.configs[0].kwargs["BLOCK"], "PARTS": parts}
    signature = {"out": "*fp32", "n": "i32", "BLOCK": "constexpr", "PARTS": "constexpr"}
    compiled = triton.compile(ASTSource(kernel.fn.fn, signature, constants), GPUTarget("cuda", 90, 32))
    on_host = parts, factorial(4), next_power_of_2(5), kernel.fn.fn.do_not_specialize
    return on_host, compiled.name, compiled.asm["ttir"]
"""


@pytest.fixture
def worker(monkeypatch):
    pytest.importorskip("triton", minversion="3.6")
    monkeypatch.setenv("TRITON_ALWAYS_COMPILE", "1")  # or it would find this process's result
    worker = Worker()
    yield worker
    worker.stop()


def test_a_worker_compiles_the_same_kernel_before_and_after_its_first_use(worker):
    function = from_cell(CELL)
    on_host, name, code = worker.call(function, timeout=120)
    assert (on_host, name) == ((4, 24, 8, ["n"]), "renamed")
    assert "3.500000e+00" in code
    assert (on_host, name, code) == function() == worker.call(function, timeout=120)


def test_a_worker_gets_the_text_that_triton_holds(worker):
    function = from_cell(CELL)
    kernel = function.__globals__["kernel"].fn.fn
    kernel._unsafe_update_src(kernel.src.replace("* SCALE", "* 9.25"))
    assert "9.250000e+00" in worker.call(function, timeout=120)[2]


def test_kernels_of_two_cells_keep_their_texts_when_a_worker_sends_them_on(worker):
    """As it does to the profiler's child, or the sanitizer's."""
    first, second = from_cell(CELL), from_cell("\n" * 50 + CELL.replace("* SCALE", "* 9.25"))
    sent_on = worker.call(pickling.dumps, [first, second], timeout=120)
    codes = worker.call(lambda: [function()[2] for function in pickle.loads(sent_on)], timeout=120)
    assert ["9.250000e+00" in code for code in codes] == [False, True]
