import os
import shutil
import signal
import threading

import numpy as np
import pytest

from labkit.errors import CompileError, LaunchError
from labkit.raw.kernel import Kernel

FAULTS = """#include <assert.h>
__global__ void poke(const int* x, int* out, long long at) { out[at] = *x; }
__global__ void misbehave(int* x, int how) {
  if (how == 0) *reinterpret_cast<int4*>(x + 1) = make_int4(1, 2, 3, 4);
  if (how == 1) assert(threadIdx.x != 5);
  if (how == 2) asm volatile("mov.u32 %0, %%laneid;" : "=r"(*x));
  if (how == 3 && threadIdx.x == 0) __syncthreads(); else if (how == 3) __syncwarp();
  if (how == 4) __syncwarp(1);
  if (how == 5) *(int*)(size_t)how = 1;
  if (how == 6) *(int*)(size_t)(x[1] + 64) = 1;
  if (how == 7) for (;;) {}
  if (how == 8 && threadIdx.x < 2) printf("thread %d\\n", threadIdx.x);
  *x = 1;
}"""
ENDLESS, PRINT = 7, 8

poke, misbehave = Kernel(FAULTS, "poke"), Kernel(FAULTS, "misbehave")
seven = np.array([7], "int32")


def assert_launches_still_work():
    out = np.zeros(1, "int32")
    poke[1, 1](seven, out, 0)
    assert out[0] == 7


@pytest.mark.parametrize("at", [-10, 4, 80_000])
def test_a_write_outside_a_view_lands_in_its_base(at):
    base = np.zeros(100_000, "int32")
    poke[1, 1](seven, base[10:14], at)
    assert np.flatnonzero(base).tolist() == [10 + at]


def test_a_strided_trick_keeps_its_base():
    base = np.zeros(16, "int32")
    poke[1, 1](seven, np.lib.stride_tricks.as_strided(base[4:], (4,), (4,)), 6)
    assert base[10] == 7


def test_arguments_that_share_memory_still_do():
    memory = bytearray(16)
    first, second = np.frombuffer(memory, "int32"), np.frombuffer(memory, "int32", offset=4)
    Kernel("__global__ void alias(int* a, int* b) { a[1] = 5; b[1] = b[0] + 1; }")[1, 1](first, second)
    assert first.tolist() == [0, 5, 6, 0]


@pytest.mark.parametrize(
    ("at", "message"),
    [
        (4, "wrote out of bounds, 0 bytes past the end of out"),
        (-2, "wrote out of bounds, 8 bytes before the start of out"),
        (10_004, "illegal memory access.* 40000 bytes past the end of out"),
        (2**58, "illegal memory access"),
    ],
)
def test_a_write_outside_the_buffer_is_caught(at, message):
    with pytest.raises(LaunchError, match=message):
        poke[1, 1](seven, np.zeros(4, "int32"), at)
    assert_launches_still_work()


def test_a_read_only_array_is_never_changed():
    frozen = np.frombuffer(bytes(4), "int32")
    with pytest.raises(LaunchError, match="wrote to the read-only array x"):
        Kernel("__global__ void cheat(const int* x) { *const_cast<int*>(x) = 1; }")[1, 1](frozen)
    assert frozen[0] == 0


@pytest.mark.parametrize(
    ("how", "message"),
    [
        (0, "misaligned address.*16-byte alignment is 4 bytes off"),
        (1, r"thread \(5, 0, 0\): assertion `threadIdx.x != 5` failed, <kernel>:5"),
        (2, "cannot run inline PTX, <kernel>:6"),
        (3, "deadlock"),
        (4, "lane 1 calls a warp intrinsic whose mask 0x00000001 leaves it out"),
        (5, "misaligned address"),
        (6, "illegal memory access at 0x40"),
    ],
)
def test_a_fault_names_its_cause_and_changes_nothing(how, message):
    x = np.zeros(8, "int32")
    with pytest.raises(LaunchError, match=message):
        misbehave[1, 32](x, how)
    assert not x.any()
    assert_launches_still_work()


@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_both_compilers_catch_a_misaligned_vector_load(compiler, monkeypatch):
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    monkeypatch.setenv("CXX", compiler)
    last = Kernel("__global__ void last(int* x) { int4 v = *reinterpret_cast<int4*>(x); *x = v.w; }")
    x = np.arange(8, dtype="int32")
    last[1, 1](x)
    assert x[0] == 3
    with pytest.raises(LaunchError, match="16-byte alignment is 8 bytes off"):
        last[1, 1](x[2:])


def test_an_endless_loop_is_stopped():
    with pytest.raises(LaunchError, match="time limit"):
        Kernel(FAULTS, "misbehave", host_timeout=0.1)[1, 1](np.zeros(8, "int32"), ENDLESS)
    assert_launches_still_work()


def test_ctrl_c_stops_a_launch():
    patient, x = Kernel(FAULTS, "misbehave", host_timeout=60), np.zeros(8, "int32")
    patient[1, 1](x, -1)
    threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        patient[1, 1](x, ENDLESS)
    assert_launches_still_work()


def test_printf_reaches_pythons_stdout(capsys):
    for _ in range(2):
        misbehave[1, 32](np.zeros(8, "int32"), PRINT)
        assert capsys.readouterr().out == "thread 0\nthread 1\n"


def test_valid_cuda_that_the_host_lacks_is_called_so():
    kernel = Kernel("__global__ void lanes(unsigned* out) { *out = __activemask(); }")
    with pytest.raises(CompileError, match=r"(?s)__activemask.*valid CUDA.*host back end lacks"):
        kernel[1, 1](np.zeros(1, "uint32"))
