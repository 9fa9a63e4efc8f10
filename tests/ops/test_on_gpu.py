"""What only a GPU can show: streams, threads, graphs, other libraries' arrays, and sizes past 2^32."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import labkit as lk
from tests.numpy_rules import BF16

slow_fill = lk.Kernel("""
__global__ void slow_fill(int* x, int value, int n) {
  for (const long long start = clock64(); clock64() - start < 100000000;) {}
  for (int i = threadIdx.x; i < n; i += blockDim.x) x[i] = value;
}""")
mix = lk.fuse(lambda x, y: x * 3 + y)


@pytest.fixture
def cp(cuda):
    yield cuda.xp
    cuda.synchronize()
    cuda.release()


@pytest.mark.parametrize("prepared", [False, True])
def test_an_op_follows_a_slow_producer_on_the_current_stream(cp, prepared):
    x, out = cp.zeros(4096, "i4"), cp.zeros(4096, "i4")
    add = lk.add.prepare(x, 1, out=out) if prepared else lambda: lk.add(x, 1, out=out)
    add()  # loaded now: loading may synchronise, which would hide a wrong stream
    slow_fill[1, 256](x, 0, x.size)
    cp.cuda.runtime.deviceSynchronize()
    with cp.cuda.Stream(non_blocking=True) as stream:
        slow_fill[1, 256](x, 41, x.size)
        add()
    stream.synchronize()
    lk.assert_close(out, np.full(4096, 42, "i4"))


def test_two_streams_at_once(cuda, cp):
    streams = [cp.cuda.Stream(non_blocking=True) for _ in range(2)]
    arrays = [cp.zeros(2**20 + 3, "i4") for _ in streams]
    cuda.synchronize()
    for _ in range(300):
        for step, (stream, x) in enumerate(zip(streams, arrays, strict=True), 1):
            with stream:
                lk.add(x, step, out=x)
    cuda.synchronize()
    assert [np.unique(x.get()).tolist() for x in arrays] == [[300], [600]]


def test_eight_threads_at_once(cuda, cp):
    op, together = (
        lk.fuse(lambda x, step: x + step + 1),
        threading.Barrier(8),
    )  # so that all race to compile it

    def work(number):
        with cp.cuda.Stream(non_blocking=True):
            x = cp.asarray(np.zeros(100_000 + number % 2, "i4"))
            together.wait(60)
            for _ in range(300):
                x = op(x, number)
            return np.unique(x.get()).tolist()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [[300 * (number + 1)] for number in range(8)]


def test_a_new_thread_can_launch_before_it_has_touched_cuda(cp):
    x = cp.zeros(100, "i4")
    add = lk.add.prepare(x, 1, out=x)
    for call in (add, lambda: lk.add(x, 1, out=x)):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(call).result()
    assert x.get().tolist() == [2] * 100


def captured(cp, work):
    cp.cuda.runtime.deviceSynchronize()
    with cp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        try:
            result = work()
        finally:
            graph = stream.end_capture()

    def launch():
        cp.cuda.runtime.deviceSynchronize()
        graph.launch(stream)
        stream.synchronize()
        return result

    return launch


def test_capture_in_the_users_graph(cp):
    x, value, hot = cp.zeros(4, "i4"), cp.zeros(1, "i4"), cp.zeros((4, 3), "f4")
    encode = lk.one_hot.prepare(x, 3, out=hot)

    def work():
        lk.masked_fill(x, lk.less(x, 0), value, out=x)
        return encode()

    work()
    launch = captured(cp, work)
    for fill, row in [(2, [0, 0, 1]), (1, [0, 1, 0])]:
        x.set(np.array([0, -1, 2, -5], "i4"))
        value.set(np.array([fill], "i4"))
        assert launch().get().tolist() == [[1, 0, 0], row, [0, 0, 1], row]


def dependent_chain(a, b, row, rounds, mix, xp, interrupted):
    """Each step reads what the one before wrote, and overwrites what it read."""
    for _ in range(rounds):
        mix(a, b, a)
        mix(a.T, b, b)
        mix(b[-1], row, row)
        mix(b[::-1, ::-1], row, a)
        mix(a, row[:, None], b)
        mix(b, a[-1, -1:], b)
        if interrupted:
            xp.add(a, b, out=a)
            mix(a[::-1], b, b)
            xp.copyto(a, b)
            mix(a.T, row, b)


@pytest.mark.parametrize("graph", [False, True], ids=["eager", "graph"])
@pytest.mark.parametrize("interrupted", [False, True], ids=["alone", "with CuPy and memcpy"])
@pytest.mark.parametrize(("side", "rounds"), [(37, 300), (512, 60), (2051, 4)])
def test_long_chains_under_dependent_launch(cp, side, rounds, interrupted, graph):
    rng = np.random.default_rng(side)
    host = [rng.integers(0, 2**32, shape, np.uint32) for shape in ((side, side), (side, side), side)]
    device = [cp.asarray(x) for x in host]
    # Products of odd numbers lose no bits, and the constant keeps a chain from dying out.
    step = lk.fuse(lambda x, y: x * (y * 2 + 1) + y + 12345)
    assert step.explain(*device[:2]).tuning.overlap

    def on_device(rounds=rounds):
        dependent_chain(*device, rounds, lambda x, y, out: step(x, y, out=out), cp, interrupted)

    def on_host(rounds=rounds):
        dependent_chain(
            *host, rounds, lambda x, y, out: np.copyto(out, x * (y * 2 + 1) + y + 12345), np, interrupted
        )

    on_device(1)
    on_host(1)
    launch = captured(cp, on_device) if graph else on_device
    for _ in range(2):
        launch()
        on_host()
        for got, wanted in zip(device, host, strict=True):
            lk.assert_close(got, wanted)


def test_one_hots_own_kernel_waits_for_its_indices(cp):
    indices, total = cp.zeros(50_000, "i4"), cp.zeros((50_000, 200), "u1")
    hot = cp.zeros_like(total)
    for _ in range(200):
        lk.add(total, lk.one_hot(indices, 200, dtype="uint8", out=hot), out=total)
        lk.add(indices, 1, out=indices)
    assert (total.get() == 1).all()


def test_no_memory_is_taken_beyond_the_output(cp):
    x, y, indices = cp.ones((512, 512), "f4"), cp.ones((512, 512), "f2"), cp.zeros(512, "i8")
    sizes = []

    def allocate(size):
        sizes.append(size)
        return cp.get_default_memory_pool().malloc(size)

    with cp.cuda.using_allocator(allocate):
        lk.add(x, y.T, out=x)
        lk.add(x[:, ::2], 1, out=x[:, 1::2])
        assert sizes == []
        mix(x.T, y[::-1])
        lk.one_hot(indices, 512)
        assert sizes == [x.nbytes] * 2


def test_host_mixed_with_device_raises(cp):
    device, host = cp.ones(3), np.ones(3)
    for x, y, out in [
        (device, host, None),
        (host, host, device),
        (device, device, host),
        (device, host[0, ...], None),
    ]:
        with pytest.raises(TypeError, match=r"Host .* and device .* are mixed"):
            lk.add(x, y, out=out)
    with pytest.raises(TypeError, match=r"cupy\.asnumpy"):
        lk.add(device, device, backend="host")
    assert host.tolist() == device.get().tolist() == [1, 1, 1]


def test_pytorch_tensors_come_in_uncopied_and_in_order(cp):
    torch = pytest.importorskip("torch")
    x = torch.arange(6, device="cuda", dtype=torch.bfloat16).reshape(2, 3)
    result = lk.add(x.T, 1)
    assert (type(result), result.dtype) == (cp.ndarray, BF16)
    assert lk.astype(result, torch.float32).get().tolist() == [[1, 4], [2, 5], [3, 6]]
    lk.masked_fill(x, x > 3, -1, out=x)
    assert x.tolist() == [[0, 1, 2], [3, -1, -1]]

    late = torch.zeros(1000, device="cuda")
    lk.add(late, 1)
    late.fill_(0)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), cp.cuda.Stream(non_blocking=True):
        torch.cuda._sleep(100_000_000)
        late.fill_(41)
        assert lk.add(late, 1).get().tolist() == [42] * 1000


def test_jax_arrays_come_in_but_are_never_written(cp):
    x = pytest.importorskip("jax.numpy").arange(4, dtype="float32")
    result = lk.multiply(x, cp.full(4, 2, "f4"))
    assert type(result) is cp.ndarray
    assert result.get().tolist() == [0, 2, 4, 6]
    with pytest.raises(TypeError, match="immutable"):
        lk.add(x, x, out=x)


def test_past_32_bit_indices(cuda, cp, much_memory):
    period, chunk = (
        251,
        251 << 20,
    )  # a prime, so that an index that wraps at 2^31 or 2^32 lands on another value
    pattern = cp.asarray(np.tile(np.arange(period, dtype="u1"), chunk // period))
    for size in (2**31 - 2, 2**31 + 5, 2**32 + 5):
        x = cp.empty(size, "u1")
        for start in range(0, size, chunk):
            x[start : start + chunk] = pattern[: size - start]
        out = x if size > 2**32 else None
        out = lk.add(x, 3, out=out)
        for start in range(0, size, chunk):
            assert bool((out[start : start + chunk] == pattern[: size - start] + 3).all()), (size, start)
        assert int(out[-1]) == (size - 1) % period + 3
        del x, out
        cuda.release()

    rows = np.arange(65_537) * 7919 % 32_768
    indices = cp.asarray(rows)
    for tuning in (None, lk.Tuning(index_bits=64)):  # the op's own kernel, then the engine's
        hot = lk.one_hot(indices, 32_768, dtype="uint8", tuning=tuning)
        for start in range(0, len(rows), 8192):
            wanted = indices[start : start + 8192, None] == cp.arange(32_768)
            assert bool((hot[start : start + 8192] == wanted).all()), (tuning, start)
        assert int(hot[-1, rows[-1]]) == 1
        del hot
        cuda.release()


def test_one_row_past_32_bit_indices(cuda, cp, much_memory):
    x = cp.zeros(2**32 + 77, "u1")
    x[5], x[2**31 + 9], x[2**32 + 70], x[2**32 + 71] = 1, 2, 9, 9
    assert [int(op(x)) for op in (lk.sum, lk.max, lk.argmax, lk.any, lk.all)] == [21, 9, 2**32 + 70, 1, 0]
    assert int(lk.argmax(x[::-1])) == 5
    del x
    cuda.release()


@pytest.mark.parametrize("shape", [(1, 3_000_001), (70, 131_072), (20_000, 301)], ids=str)
def test_a_reduction_gives_the_same_bits_every_time(cp, shape):
    x = cp.random.default_rng(0).standard_normal(shape, dtype="float32")
    for op, axis in itertools.product((lk.sum, lk.softmax), (0, 1)):
        first = op(x, axis)
        assert all(bool((op(x, axis) == first).all()) for _ in range(20))
