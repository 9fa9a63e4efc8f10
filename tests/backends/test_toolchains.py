import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from labkit.backends.cuda import nvrtc
from labkit.backends.host import compiler
from labkit.backends.includes import Unit
from labkit.backends.launch import Launch
from labkit.errors import BackendError, CompileError, LaunchError

ROTATE = """
struct Arguments { float* x; int offset; };
extern "C" __global__ void rotate(const __grid_constant__ Arguments arguments) {
  extern __shared__ float tile[];
  float* x = arguments.x + blockIdx.x * blockDim.x;
  tile[threadIdx.x] = x[threadIdx.x];
  __syncthreads();
  labkit_require_aligned(x + arguments.offset, 16);
  x[threadIdx.x] = sqrt(tile[(threadIdx.x + 1) % blockDim.x]);
}"""
TRIPLE = 'extern "C" __global__ void triple(float* x) { *x *= 3; }'


@pytest.mark.parametrize("command", ["g++", "clang++"])
def test_a_host_kernel_runs_and_survives_a_failed_launch(host, command, monkeypatch):
    if not shutil.which(command):
        pytest.skip(f"{command} is not installed")
    monkeypatch.setenv("CXX", command)
    x = np.arange(8, dtype="float32") ** 2

    def rotate(offset=0, threads=4):
        arguments = np.array([x.ctypes.data, offset], "uint64").tobytes()
        host.run(Launch(f"{ROTATE} // by {command}", "rotate", 2, threads, arguments, shared_bytes=16))

    with pytest.raises(LaunchError, match="misaligned address: a 16-byte access"):
        rotate(offset=1)
    with pytest.raises(LaunchError, match="1024 threads"):
        rotate(threads=(64, 32))
    with pytest.raises(LaunchError, match="empty"):
        rotate(threads=0)
    rotate()
    assert x.tolist() == [1, 2, 3, 0, 5, 6, 7, 4]


def test_no_compiler_is_explained(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "absent++")
    with pytest.raises(BackendError, match=r"CXX=absent\+\+.*Install g\+\+"):
        compiler.build_kernel(Unit(TRIPLE), "triple")
    monkeypatch.delenv("CXX")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BackendError, match="none is on PATH"):
        compiler.build_kernel(Unit(TRIPLE), "triple")


def test_no_nvrtc_is_explained():
    script = "import sys; sys.modules['cuda.bindings'] = None; from labkit.backends.cuda import nvrtc; "
    script += "nvrtc.version()"
    root = Path(compiler.__file__).parents[3]
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=root)
    assert "BackendError: NVRTC" in finished.stderr
    assert "pip install" in finished.stderr


def test_both_compilers_honour_line_directives():
    source = '#line 40 "mine.cuh"\n__global__ void broken() { typo(); }'
    with pytest.raises(CompileError, match=r"mine\.cuh:40:.*typo"):
        compiler.build_kernel(Unit(source), "broken")
    with pytest.raises(CompileError, match=r"mine\.cuh\(40\).*typo"):
        nvrtc.compile_cubin(source, "sm_90")


def test_target_and_options_reach_nvrtc_and_its_cache_key():
    plain = nvrtc.compile_cubin(TRIPLE, "sm_90")
    assert plain.image.startswith(b"\x7fELF")
    assert ".ftz" not in plain.ptx
    assert ".ftz" in nvrtc.compile_cubin(TRIPLE, "sm_90", ("--ftz=true",)).ptx
    assert ".target sm_80" in nvrtc.compile_cubin(TRIPLE, "sm_80").ptx
    with pytest.raises(CompileError, match="nonsense"):
        nvrtc.compile_cubin(TRIPLE, "sm_90", ("--nonsense",))


def test_an_edited_header_is_compiled_afresh(tmp_path):
    source = '#include "value.h"\n__global__ void store(int* x) { *x = VALUE; }'
    for value in ("12345", "54321"):
        (tmp_path / "value.h").write_text(f"#define VALUE {value}")
        assert value in nvrtc.compile_cubin(source, "sm_90", (f"-I{tmp_path}",)).ptx
