"""GPUs older and newer than NVRTC, and what `doctor` and `make` say of them."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import labkit as lk
from labkit import doctor
from labkit.backends.base import NVRTC_OPTIONS
from labkit.backends.cuda import devices, headers, nvrtc
from labkit.backends.cuda.installation import Machine

ROOT = Path(__file__).parents[2]
CUDA_12_8 = (50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90, 100, 101, 120)
CUDA_13_0 = (75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121)
SCALE = "__global__ void scale(float* x, float a, float b) { x[threadIdx.x] = x[threadIdx.x] * a + b; }"
DRIVER = """extern "C" {
int cuInit(int) { return 0; }
int cuDriverGetVersion(int* version) { *version = VERSION; return 0; }
int cuDeviceGetCount(int* count) { *count = 2; return 0; }
int cuDeviceGet(int* device, int index) { *device = index; return 0; }
int cuDeviceGetAttribute(int* value, int which, int device) {
  const int capability = device ? SECOND : 90;
  *value = which == 75 ? capability / 10 : capability % 10;
  return 0;
}
}"""


@pytest.fixture
def knows(monkeypatch):
    return lambda known: monkeypatch.setattr(nvrtc, "known_capabilities", lambda: known)


@pytest.mark.parametrize(
    ("known", "gpu", "arch"),
    [
        (CUDA_13_0, 90, "sm_90"),
        (CUDA_13_0, 87, "sm_87"),
        (CUDA_13_0, 107, "sm_103"),
        (CUDA_13_0, 130, "compute_121"),
        (CUDA_13_0, 111, "compute_103"),  # sm_110 is a Tegra's
        (CUDA_12_8, 103, "sm_100"),  # and so is sm_101
        (CUDA_12_8, 121, "sm_120"),
        (CUDA_12_8, 88, "compute_86"),
        (CUDA_12_8, 70, "sm_70"),
    ],
)
def test_a_gpu_gets_the_nearest_target_that_runs(knows, monkeypatch, known, gpu, arch):
    knows(known)
    device = SimpleNamespace(compute_capability=str(gpu))
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=SimpleNamespace(Device=lambda _: device)))
    monkeypatch.setattr(devices, "gpu_count", lambda: 1)
    assert devices.gpu_arch() == arch


def test_ptx_for_the_driver_still_forbids_contraction():
    cubin = nvrtc.compile_cubin(SCALE, "compute_80", NVRTC_OPTIONS, entry="scale")
    assert cubin.loadable == cubin.ptx.encode() + b"\0"
    assert ".target sm_80" in cubin.ptx
    assert re.findall(r"(?:mul|add|fma)\S*f32", cubin.ptx) == ["mul.rn.f32", "add.rn.f32"]
    assert nvrtc.compile_cubin(SCALE, "sm_80", NVRTC_OPTIONS, entry="scale").loadable.startswith(b"\x7fELF")
    assert "the driver makes its own" in repr(lk.Kernel(SCALE).inspect(arch="compute_80"))


def test_what_cannot_be_honoured_is_refused():
    with pytest.raises(lk.CompileError, match=r"does not know sm_990\. It knows .*sm_90"):
        nvrtc.compile_cubin(SCALE, "sm_990")
    with pytest.raises(lk.CompileError, match="maxrregcount=32 would have no effect"):
        nvrtc.compile_cubin(SCALE, "compute_80", ("--maxrregcount=32",))


def test_the_driver_compiles_ptx_for_a_gpu_newer_than_nvrtc(cuda, knows):
    capability = int(cuda.xp.cuda.Device().compute_capability)
    earlier = [each for each in nvrtc.known_capabilities() if each // 10 < capability // 10]
    if not earlier:
        pytest.skip("NVRTC knows no earlier major version, whose machine code this GPU would refuse")
    knows(earlier)
    assert devices.gpu_arch().startswith("compute_")

    x = cuda.upload(np.arange(32, dtype="f"))
    kernel = lk.Kernel(SCALE)
    kernel[1, 32](x, 2.0, 1.0)
    assert cuda.download(x).tolist() == list(range(1, 64, 2))
    with pytest.raises(TypeError, match="takes 3 arguments"):
        kernel[1, 32](x)
    assert kernel.inspect().occupancy > 0

    # An op of its own, so that it is not loaded yet. Its code does not wait, so launches must not overlap.
    step = lk.elementwise("step_as_ptx", "x + 1 /* as PTX */", inputs="x", reference=lambda x: x + 1)
    x = cuda.upload(np.zeros(2**22, "f"))
    for _ in range(200):
        x = step(x[::-1])
    assert set(cuda.download(x).tolist()) == {200}


@pytest.mark.parametrize(
    ("gpu", "report"),
    [
        (90, r"ok +GPU sm_90 +known"),
        (70, r"FAIL GPU sm_70 .*oldest is sm_75.\n +Fix: .*install cupy-cuda12x.*==12\.9\.\*'$"),
        (107, r"- +GPU sm_107 .*machine code of sm_103\n +Fix: .*==13\.9\.\*"),
        (130, r"- +GPU sm_130 .*PTX for compute_121"),
    ],
)
def test_doctor_reports_each_kind_of_gpu(knows, monkeypatch, gpu, report):
    knows(CUDA_13_0)
    monkeypatch.setattr(doctor, "ask_driver", lambda: Machine((13, 9), (gpu,)))
    monkeypatch.setattr(doctor, "_launch", str)
    assert any(re.match(report, str(finding)) for finding in doctor.examine())


@pytest.mark.parametrize(
    ("version", "gpu", "install"),
    [
        (13020, 75, "'.[cuda13,dask]'"),
        (13000, 70, "'.[cuda12,dask]' 'cuda-toolkit<=12.9.999'"),
        (12040, 90, "'.[cuda12,dask]' 'cuda-toolkit<=12.4.999'"),
    ],
)
def test_make_installs_what_suits_the_driver_and_the_oldest_gpu(tmp_path, version, gpu, install):
    build = [os.environ.get("CXX", "c++"), "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run([*build, f"-DVERSION={version}", f"-DSECOND={gpu}"], input=DRIVER, text=True, check=True)
    command = ["make", "--dry-run", "report", f"VENV={tmp_path / 'venv'}", f"PYTHON={sys.executable} -S"]
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    lines = subprocess.check_output(command, cwd=ROOT, env=environment, text=True).splitlines()
    assert [line.partition(" -e ")[2].strip() for line in lines if " -e " in line] == [install]


def test_crt_headers_are_found_in_the_systems_toolkit(tmp_path, monkeypatch):
    for name in ("wheel/include/mma.h", "toolkit/include/crt/mma.h"):
        (tmp_path / name).parent.mkdir(parents=True)
    (tmp_path / "wheel/include/mma.h").write_text('#include "crt/mma.h"')
    (tmp_path / "toolkit/include/crt/mma.h").write_text("#define FOUND 54321")
    monkeypatch.setenv("CUDA_PATH", str(tmp_path / "toolkit"))
    monkeypatch.setattr("cuda.pathfinder.find_nvidia_header_directory", lambda _: f"{tmp_path}/wheel/include")
    monkeypatch.setattr(headers, "include_folders", headers.include_folders.__wrapped__)
    source = "#include <mma.h>\n__global__ void store(int* x) { *x = FOUND; }"
    assert "54321" in nvrtc.compile_cubin(source, "sm_90").ptx


def test_missing_crt_headers_are_reported_and_a_misspelling_is_not_taken_for_that(tmp_path, monkeypatch):
    (tmp_path / "mma.h").write_text('#include "crt/mma.h"')
    (tmp_path / "cuda_fp16.h").touch()
    monkeypatch.setattr(headers, "include_folders", lambda major: (str(tmp_path),))
    monkeypatch.setattr(doctor, "_launch", str)
    (finding,) = [each for each in doctor.examine() if each.subject == "CUDA headers"]
    assert (finding.ok, finding.text) == (False, "The CUDA header crt/mma.h is not installed.")
    assert "cuda-toolkit[nvrtc,cudart," in finding.fix
    with pytest.raises(lk.CompileError, match=r"cuda_fp61\.h"):
        nvrtc.compile_cubin("#include <cuda_fp61.h>", "sm_90")
