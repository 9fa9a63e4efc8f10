"""Triton kernels and C++ extensions, from a notebook's cells to verdicts and workers."""

import io
import linecache

import pytest

import labkit as lk
from labkit.batch.executor import BatchExecutor
from labkit.batch.keys import Keys
from labkit.batch.recorder import BatchRecorder, Settings
from labkit.runs.folder import Journal

TRITON = """
import triton
import triton.language as tl
import labkit as lk

@triton.jit
def combine(x, y):
    return x + y

@triton.autotune([triton.Config({"BLOCK": 1024}), triton.Config({"BLOCK": 2048})], key=[])
@triton.jit
def kernel(x, y, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, combine(tl.load(x + i, i < n), tl.load(y + i, i < n)), i < n)

@lk.impl(arrays="torch", dense=True)
def add(x, y, *, out):
    kernel[lambda meta: (triton.cdiv(out.numel(), meta["BLOCK"]),)](x, y, out, out.numel())
"""
ALLOCATING = (
    TRITON.replace(
        "def add(x, y, *, out):\n", "def add(x, y):\n    x, out = x.clone(), x.new_empty(x.shape)\n"
    )
    + "    return out\n"
)
EXTENSION = """
#include <c10/cuda/CUDAStream.h>
__global__ void kernel(const float* x, const float* y, float* out, long n) {
  long i = blockIdx.x * 256L + threadIdx.x;
  if (i < n) out[i] = x[i] + y[i];
}
// `flaw` 1 drops the tail, and 2 launches on the default stream.
void add(at::Tensor x, at::Tensor y, at::Tensor out, int64_t flaw) {
  const long n = out.numel(), blocks = flaw == 1 ? n / 256 : (n + 255) / 256;
  const cudaStream_t stream = flaw == 2 ? 0 : c10::cuda::getCurrentCUDAStream().stream();
  if (!blocks) return;
  kernel<<<blocks, 256, 0, stream>>>(x.data_ptr<float>(), y.data_ptr<float>(), out.data_ptr<float>(), n);
}"""
CASES = [lk.Case("float32[1031]; float32[1031]")]


def from_cell(source):
    """As IPython runs a cell: its source is in no file."""
    pytest.importorskip("triton")
    file, namespace = f"/nowhere/{abs(hash(source))}.py", {"__name__": "__main__"}
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    exec(compile(source, file, "exec"), namespace)
    return namespace["add"]


@pytest.fixture
def in_workers(tmp_path, install_harness):
    Journal(tmp_path).append_meta({})
    settings = Settings("notebook", str(tmp_path), str(tmp_path / "manifest"), "labkit run", 120, None)
    (tmp_path / "notebook.ipynb").touch()
    recorder = BatchRecorder(settings, io.StringIO(), Keys(tmp_path / "notebook.ipynb"))
    install_harness(executor=BatchExecutor(120, None), recorder=recorder)


def timed(impls, **keywords):
    run = lk.sweep(lk.add, impls, shapes=2**20 + 1, rounds=3, **keywords)
    return [(row["status"], row["method"]) for row in run.rows], [row["detail"] for row in run.rows]


def test_a_triton_kernel(cuda, in_workers):
    right, unmasked = from_cell(TRITON), from_cell(TRITON.replace("), i < n)\n", "))\n"))
    lk.check(lk.add, right, dtypes="f16, bf16, f32").require()
    assert "wrote outside its output" in str(lk.check(lk.add, unmasked, cases=CASES))
    rows, details = timed({"right": right, "unmasked": unmasked})
    assert rows == [("ok", "graph"), ("wrong", "")], details


def test_a_triton_kernel_under_the_sanitizer(cuda):
    overreading = from_cell(TRITON.replace("tl.load(x + i, i < n)", "tl.load(x + i)"))
    assert lk.check(lk.add, from_cell(TRITON), cases=CASES, sanitize=True).require().sanitized == 1
    assert "memcheck" in str(lk.check(lk.add, overreading, cases=CASES, sanitize=True).failures[0])


@pytest.mark.parametrize(
    ("mask", "message"), [("i < n - 1", "never written"), ("i <= n", "wrote outside its output")]
)
def test_a_triton_kernel_whose_output_the_impl_allocates(cuda, mask, message):
    wrong = from_cell(ALLOCATING.replace("), i < n)\n", f"), {mask})\n"))
    assert message in lk.check(lk.add, wrong, cases=CASES).failures[0].what


def test_the_sanitizer_sees_a_read_past_a_tensor_that_the_impl_allocates(cuda):
    overreading = from_cell(ALLOCATING.replace("tl.load(x + i, i < n)", "tl.load(x + i, i <= n)"))
    assert lk.check(lk.add, from_cell(ALLOCATING), cases=CASES, sanitize=True).require().sanitized == 1
    assert "memcheck" in str(lk.check(lk.add, overreading, cases=CASES, sanitize=True).failures[0])


def test_an_elementwise_kernel_of_cupys_under_the_sanitizer(cuda):
    kernel = cuda.xp.ElementwiseKernel("T x, T y", "T z", "z = x + y", "plus")
    assert (
        lk.check(lk.add, lambda x, y, out: kernel(x, y, out), cases=CASES, sanitize=True).require().sanitized
        == 1
    )


def test_an_extension(cuda, in_workers, tmp_path, monkeypatch):
    build = pytest.importorskip("torch.utils.cpp_extension")
    major, minor = cuda.xp.cuda.Device().compute_capability[:-1], cuda.xp.cuda.Device().compute_capability[-1]
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", f"{major}.{minor}")
    declaration = "void add(at::Tensor x, at::Tensor y, at::Tensor out, int64_t flaw);"
    module = build.load_inline(
        "added", declaration, EXTENSION, functions=["add"], build_directory=str(tmp_path)
    )
    function = module.add
    impls = {
        "right": lk.impl(lambda x, y, out: module.add(x, y, out, 0), arrays="torch", dense=True),
        "no tail": lk.impl(lambda x, y, out: function(x, y, out, 1), arrays="torch", dense=True),
        "stream 0": lk.impl(lambda x, y, out: function(x, y, out, 2), arrays="torch", dense=True),
    }
    verdicts = [lk.check(lk.add, impl, dtypes="f32") for impl in impls.values()]
    assert [verdict.ok for verdict in verdicts] == [True, False, True]
    rows, details = timed(impls)
    assert rows == [("ok", "stream"), ("wrong", ""), ("ok", "stream")], details
