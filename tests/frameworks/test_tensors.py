"""Ops, prepared calls and kernels on PyTorch's and JAX's arrays: streams, graphs, lifetimes and autograd."""

import os
import subprocess
import sys

import pytest

import labkit as lk

SIZE = 1 << 24
ADD_ONE = lk.Kernel("""
__global__ void add_one(const float* x, float* out, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = x[i] + 1;
}""")
# Each adds 1 to x, into out.
WAYS = {
    "op": lambda x, out: lk.add(x, 1, out=out),
    "prepared": lambda x, out: lk.add.prepare(x, 1, out=out)(),
    "unfused": lambda x, out: lk.fuse(lambda x: x + 2 - 1).unfused(x, out=out),
    "kernel": lambda x, out: ADD_ONE[(len(x) + 255) // 256, 256](x, out, len(x)),
}
every_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def delay(cuda):
    """Keeps CuPy's current stream busy, so that what follows on it is late."""
    ballast = cuda.xp.empty(1 << 27, "float32")
    for _ in range(20):
        ballast.fill(0)


@every_way
@pytest.mark.parametrize("aside", ["torch", "cupy", "both"])
def test_a_launch_is_ordered_with_pytorchs_stream_both_ways(cuda, torch, way, aside):
    theirs = torch.cuda.default_stream() if aside == "cupy" else torch.cuda.Stream()
    own = cuda.xp.cuda.Stream.null if aside == "torch" else cuda.xp.cuda.Stream(non_blocking=True)
    with torch.cuda.stream(theirs), own:
        x = torch.zeros(SIZE, device="cuda")
        for step in range(1, 5):
            torch.cuda._sleep(3_000_000) if step % 2 else delay(cuda)
            x += 10
            way(x, x)
            assert x.clone().unique().tolist() == [11 * step]


def test_a_temporary_tensor_outlives_its_launch(cuda, torch):
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(4):
            delay(cuda)
            result = lk.add(torch.ones(SIZE, device="cuda"), 1)
            torch.full((SIZE,), 7.0, device="cuda")
            assert (result.min().item(), result.max().item()) == (2, 2)


@pytest.mark.parametrize("name", ["op", "prepared", "kernel"])
def test_a_temporary_jax_array_outlives_its_launch(cuda, name):
    jnp = pytest.importorskip("jax.numpy")
    out = cuda.xp.empty(SIZE, "float32")
    with cuda.xp.cuda.Stream(non_blocking=True):
        for _ in range(4):
            delay(cuda)
            WAYS[name](jnp.ones(SIZE), out)
            jnp.full(SIZE, 7.0).block_until_ready()
            assert (out.min().item(), out.max().item()) == (2, 2)


@every_way
@pytest.mark.parametrize("arrays", ["torch", "cupy"])
def test_a_launch_is_captured_by_pytorch(cuda, torch, way, arrays):
    x = torch.zeros(1000, device="cuda")
    operand = x if arrays == "torch" else cuda.xp.from_dlpack(x)
    way(operand, operand)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x *= 2
        way(operand, operand)
    assert x.unique().tolist() == [1]
    for wanted in (3, 7):
        graph.replay()
        assert x.unique().tolist() == [wanted]


def test_what_a_captured_op_allocates_stays_the_graphs(cuda, torch):
    x = torch.ones(SIZE, device="cuda")
    lk.multiply(lk.add(x, 1), 3)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = lk.multiply(lk.add(x, 1), 3)
    bystanders = [cuda.xp.zeros(SIZE, "float32") for _ in range(3)]
    x.fill_(4)
    graph.replay()
    assert result.max().item() == 15
    assert not any(each.any() for each in bystanders)


def test_tensors_work_with_a_per_thread_default_stream(cuda, torch):
    script = """
import torch, labkit as lk
x = torch.ones(1 << 24, device="cuda")
lk.add(x, x, out=x)
assert x.unique().tolist() == [2]
lk.check(lk.add, lk.impl(lambda x, y: x + y, arrays="torch"), cases=[lk.Case("f32[99]; f32[99]")]).require()
"""
    environment = os.environ | {"CUPY_CUDA_PER_THREAD_DEFAULT_STREAM": "1"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


def device_of(backend):
    return "cuda" if backend.name == "cuda" else "cpu"


@every_way
def test_writing_to_a_tensor_that_autograd_has_saved_is_its_own_error(backend, torch, way):
    for _ in range(2):  # the first call of a kind takes another path
        weight = torch.ones(4, device=device_of(backend), requires_grad=True)
        saved, other = torch.ones_like(weight), torch.ones_like(weight)
        loss = (weight * saved).sum()
        way(saved, other)
        loss.backward(retain_graph=True)
        way(other, saved)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_tensor_that_requires_grad_is_refused(backend, torch, dtype):
    x = torch.ones(4, dtype=getattr(torch, dtype), device=device_of(backend))
    lk.add(x, 1)
    with pytest.raises(BufferError, match=r"to_torch.*detach"):
        lk.add(x.requires_grad_(), 1)


def test_views_of_tensors_and_empty_ones(backend, torch):
    x = torch.arange(24.0, device=device_of(backend)).reshape(4, 6)
    for view in (x.T, x[1:, ::2], x[:1].expand(3, 6), x[:0], x[1, 2], torch.empty(0, 3, device=x.device)):
        result = lk.add(view, 1)
        assert isinstance(result, backend.xp.ndarray)
        lk.assert_close(result, view + 1)
    lk.add(x[0, :-1], x[0, 1:], out=x[0, 1:])
    assert x[0].tolist() == [0, 1, 3, 5, 7, 9]
    with pytest.raises(IndexError):
        lk.one_hot(x.long(), 3, out_of_range="raise")


def test_a_kernel_checks_each_new_kind_of_tensor(backend, torch):
    x = torch.ones(8, device=device_of(backend))
    for wanted in (2, 3, 4):
        WAYS["kernel"](x, x)
        assert x.tolist() == [wanted] * 8
    for bad, error in [
        (x.double(), TypeError),
        (x[::2], ValueError),
        (x.clone().requires_grad_(), BufferError),
    ]:
        with pytest.raises(error):
            WAYS["kernel"](bad, x)


def test_a_kernel_may_read_a_jax_array_and_never_write_to_one(backend):
    jax = pytest.importorskip("jax")
    x = jax.device_put(jax.numpy.ones(4), jax.devices(device_of(backend))[0])
    out = backend.xp.zeros(4, "float32")
    WAYS["kernel"](x, out)
    assert out.tolist() == [2] * 4
    with pytest.raises(TypeError, match="immutable"):
        WAYS["kernel"](out, x)
