import numpy as np
import pytest

from labkit.backends.cuda import sass
from labkit.backends.cuda.inspection import inspect_kernel
from labkit.errors import BackendError
from labkit.raw.kernel import Kernel

COPY = """
__global__ void neighbour(double* x) {
  __shared__ double s[99];
  s[threadIdx.x] = *x; __syncthreads(); *x = s[1];
}
template <class T> __global__ void copy(const T* x, T* out) { out[threadIdx.x] = x[threadIdx.x]; }"""
HUNGRY = """
__global__ void hungry(volatile float* x) {
  float kept[64];
  _Pragma("unroll") for (int i = 0; i < 64; ++i) kept[i] = x[i];
  _Pragma("unroll") for (int i = 0; i < 64; ++i) x[i] = kept[63 - i];
}"""

copy = Kernel(COPY, "copy")


def test_access_widths_are_those_of_the_chosen_kernel():
    narrow, wide = copy.inspect(np.zeros(1, "uint8")), copy.specialize(T="float4").inspect()
    assert narrow.accesses == {"global load": {8: 1}, "global store": {8: 1}}
    assert wide.accesses == {"global load": {128: 1}, "global store": {128: 1}}
    assert (wide.shared_bytes, wide.spill_bytes) == (0, 0)
    assert "ld.global.v4" in wide.ptx
    assert "global loads          1 × 128 bits" in repr(wide)
    assert "copy&lt;float4&gt;" in wide._repr_html_()


def test_any_source_can_be_inspected():
    inspection = inspect_kernel(COPY, "neighbour", arch="sm_80")
    assert (inspection.arch, inspection.shared_bytes) == ("sm_80", 792)
    assert inspection.accesses["shared store"] == {64: 1}


def test_a_register_limit_shows_as_spills():
    free, capped = Kernel(HUNGRY).inspect(), Kernel(HUNGRY, options="-maxrregcount=32").inspect()
    assert free.registers > 64
    assert free.spill_bytes == 0
    assert capped.registers <= 32
    assert capped.spill_bytes > 0
    assert "local store" in capped.accesses


def test_the_difference_between_two_versions():
    before, after = copy.specialize(T="uint8").inspect(), copy.specialize(T="float4").inspect()
    changed = before.diff(after).sass.splitlines()
    assert any(line.startswith("-") and "LDG.E.U8" in line for line in changed)
    assert any(line.startswith("+") and "LDG.E.128" in line for line in changed)
    assert "LDG.E.128" in before.diff(after)._repr_html_()
    assert "The SASS is identical." in repr(before.diff(before))


def test_without_nvdisasm_the_rest_still_shows(monkeypatch):
    monkeypatch.setattr(sass.shutil, "which", lambda *arguments, **keywords: None)
    inspection = copy.specialize(T="float4").inspect()
    assert "registers" in inspection._repr_html_()
    with pytest.raises(BackendError, match="pip install nvidia-cuda-nvdisasm"):
        _ = inspection.sass


def test_occupancy_falls_with_shared_memory(cuda):
    kernel = copy.specialize(T="float4")
    assert kernel.inspect(block=256).occupancy == 1
    assert 0 < kernel.inspect(block=256, shared_bytes=60_000).occupancy < 0.5
