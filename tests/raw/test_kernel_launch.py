import pickle
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import cloudpickle
import numpy as np
import pytest

from labkit.backends.geometry import parse_geometry
from labkit.dtypes import BFLOAT16
from labkit.errors import LaunchError
from labkit.raw import source
from labkit.raw.declarations import find_kernels
from labkit.raw.instance import Instance
from labkit.raw.kernel import Kernel
from labkit.raw.signature import Address

SCALE = """
template <typename T, int ITEMS = 1, typename Wide = T>
__global__ void __launch_bounds__(256) scale(const T* __restrict__ x, T* __restrict__ out, float by, int n) {
  int first = (blockIdx.x * blockDim.x + threadIdx.x) * ITEMS;
  for (int i = first; i < first + ITEMS && i < n; ++i) out[i] = T(float(Wide(x[i])) * by);
}"""
SCALARS = """
typedef unsigned char byte;
struct Pair { int a; float b; };
enum class Mode : short { off, on };
extern "C" __global__ void scalars(double* out, byte a, int64_t b, bool c, double d, Pair e, Mode f, float2 g,
                                   const float4* quad, const void* anything) {
  out[0] = a, out[1] = b % 1000, out[2] = c, out[3] = d, out[4] = e.a + e.b, out[5] = int(f), out[6] = g.y;
  out[7] = quad ? quad->w : -1;
}"""
PAIR = np.array((3, 0.5), [("a", "i4"), ("b", "f4")])[()]

scale, scalars = Kernel(SCALE), Kernel(SCALARS)


@pytest.fixture
def x(backend):
    return backend.upload(np.arange(8, dtype="float32"))


@pytest.fixture
def out(backend):
    return backend.upload(np.zeros(8, "float32"))


def call_scalars(backend, **changed):
    out = backend.upload(np.zeros(8))
    arguments = {"a": 255, "b": 2**62 + 1, "c": True, "d": 0.1, "e": PAIR, "f": 1, "g": 2j, "quad": None}
    scalars[1, 1](out, *(arguments | changed).values(), out)
    return backend.download(out).tolist()


@pytest.mark.parametrize("dtype", ["float32", "float16", BFLOAT16, "int64"], ids=str)
def test_template_types_are_deduced_from_the_arrays(backend, dtype):
    out = backend.upload(np.zeros(4, dtype))
    scale[1, 32](backend.upload(np.array([2, 4, 6, 8], dtype)), out, 1.5, 4)
    assert backend.download(out).tolist() == [3, 6, 9, 12]


def test_specialize_gives_a_copy(backend, x, out):
    scale[1, 2](x, out, 1, 8)
    wide = scale.specialize(ITEMS=3)
    assert backend.download(out).tolist() == [0, 1, 0, 0, 0, 0, 0, 0]
    wide[1, 2](x, out, 1, 8)
    assert backend.download(out).tolist() == [0, 1, 2, 3, 4, 5, 0, 0]
    assert repr(wide) == "<Kernel scale<T, 3, Wide>(x, out, by, n)>"


def test_template_mistakes_are_named():
    with pytest.raises(ValueError, match=r"'ITEM'.*Choose from: T, ITEMS, Wide"):
        scale.specialize(ITEM=2)
    with pytest.raises(TypeError, match="ITEMS takes an integer"):
        scale.specialize(ITEMS=2.5)
    with pytest.raises(TypeError, match=r"scale.specialize\(T="):
        scale.inspect()


def test_scalars_take_their_parameters_types(backend):
    assert call_scalars(backend) == [255, 905, 1, 0.1, 3.5, 1, 2, -1]
    quad = backend.upload(np.arange(4, dtype="float32"))
    assert call_scalars(backend, a=np.int64(7), d=3, quad=quad) == [7, 905, 1, 3, 3.5, 1, 2, 3]


def test_a_16_bit_scalar_is_rounded_once(backend):
    fill = Kernel("template <class T> __global__ void fill(T value, T* out) { *out = value; }")
    out = backend.upload(np.zeros(1, BFLOAT16))
    fill[1, 1](1 + 2**-8 + 2**-40, out)
    assert float(backend.download(out)[0]) == 1 + 2**-7
    with pytest.raises(OverflowError, match="value of fill has type bfloat16"):
        fill[1, 1](1e39, out)


@pytest.mark.parametrize(
    ("changed", "error", "message"),
    [
        ({"a": 256}, OverflowError, r"a of scalars.*uint8.*256"),
        ({"a": -1}, OverflowError, "cannot hold -1"),
        ({"b": 2**63}, OverflowError, "has type int64"),
        ({"b": 2.0}, TypeError, r"b of scalars.*integer"),
        ({"c": 2}, OverflowError, "has type bool"),
        ({"d": "1"}, TypeError, "takes a real number"),
        ({"d": 1j}, TypeError, "takes a real number"),
        ({"e": b"1234"}, TypeError, "a struct of 8 bytes"),
        ({"quad": 0}, TypeError, r"quad of scalars.*array"),
    ],
)
def test_bad_scalars_are_refused(backend, changed, error, message):
    with pytest.raises(error, match=message):
        call_scalars(backend, **changed)


def test_bad_arrays_are_refused(backend, x, out):
    with pytest.raises(TypeError, match=r"out of scale.*float32.*float64"):
        scale[1, 8](x, backend.upload(np.zeros(8)), 1, 8)
    with pytest.raises(ValueError, match="x of scale is not C-contiguous"):
        scale[1, 4](x[::2], out, 1, 4)
    with pytest.raises(TypeError, match=r"n of scale.*integer"):
        scale[1, 8](x, out, 1, x)
    with pytest.raises(OverflowError, match="by of scale has type float32"):
        scale[1, 8](x, out, 1e39, 8)
    with pytest.raises(TypeError, match=r"scale\(x, out, by, n\) takes 4 arguments, not 3"):
        scale[1, 8](x, out, 8)
    with pytest.raises(ValueError, match=r"quad of scalars is misaligned.* 16 bytes.* 4 bytes past"):
        call_scalars(backend, quad=x[1:5])
    assert not backend.download(out).any()


def test_a_read_only_array_needs_a_const_pointer():
    frozen, out = np.ones(8, "float32"), np.zeros(8, "float32")
    frozen.flags.writeable = False
    scale[1, 8](frozen, out, 2, 8)
    assert out.tolist() == [2] * 8
    with pytest.raises(ValueError, match="out of scale is a read-only array"):
        scale[1, 8](out, frozen, 2, 8)


@pytest.mark.parametrize(
    ("geometry", "message"),
    [
        ((256, 4096), "swapped"),
        ((1, (32, 32, 2)), "more than 1024 threads"),
        ((1, (1, 1, 65)), "block"),
        (((1, 65536), 1), "grid"),
        ((2**31, 1), "grid"),
        ((-1, 1), "grid"),
        (((1, 1, 1, 1), 1), "1 to 3 dimensions"),
        ((0, 8), "no array is empty"),
        ((1, 0), "no array is empty"),
        ((1, 8, 1 << 20), "shared memory"),
        ((1, 512), "__launch_bounds__.*allow 256"),
    ],
)
def test_invalid_launches_are_refused(backend, x, out, geometry, message):
    with pytest.raises(LaunchError, match=message):
        scale[geometry](x, out, 1, 8)
    assert not backend.download(out).any()


def test_a_launch_needs_a_grid_and_a_block_of_integers():
    with pytest.raises(TypeError, match="Divide with //"):
        scale[8 / 4, 4]
    with pytest.raises(TypeError, match=r"kernel\[grid, block\]"):
        scale[8]
    with pytest.raises(TypeError, match=r"scale\[grid, block\]"):
        scale(1)


def test_an_empty_grid_on_an_empty_array_does_nothing(backend, x, out):
    scale[0, 256](x[:0], out, 1, 8)
    assert not backend.download(out).any()


def test_other_libraries_arrays_come_in_through_dlpack(backend, x, out):
    class Foreign:
        def __init__(self, array):
            self.array, self.dtype = array, array.dtype

        def __dlpack__(self, **keywords):
            return self.array.__dlpack__(**keywords)

        def __dlpack_device__(self):
            return self.array.__dlpack_device__()

    for by in (2, 3):
        scale[1, 8](Foreign(x), Foreign(out), by, 8)
        assert backend.download(out)[1] == by


def test_a_used_kernel_pickles(backend, x, out):
    scale[1, 8](x, out, 1, 8)
    copy = pickle.loads(cloudpickle.dumps(scale))
    copy[1, 8](x, out, 2, 8)
    assert backend.download(out)[7] == 14
    assert copy.fingerprint == scale.fingerprint


def test_threads_launch_at_once(backend, x):
    outs = [backend.upload(np.zeros(8, "float32")) for _ in range(64)]
    scale[1, 8](x, outs[0], 0, 8)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda by: scale[1, 8](x, outs[by], by, 8), range(64)))
    assert [backend.download(out)[1] for out in outs] == list(range(64))


def test_the_driver_gets_addresses_and_values_in_their_slots(monkeypatch):
    launched = []

    class Loaded:
        def __init__(self, cubin, name, device):
            pass

        def launcher(self, geometry, arguments):
            def launch(values):
                arguments.buffer.pack(arguments.buffer.storage, 0, *values)
                launched.append(struct.unpack_from("=Q8xQ8xf12xi", arguments.buffer.storage))

            return launch

    monkeypatch.setitem(sys.modules, "labkit.backends.cuda.kernel", SimpleNamespace(CudaKernel=Loaded))
    instance = Instance(source.read(SCALE, ()), find_kernels(SCALE)["scale"], {"T": "float"}, 1.0)
    for blocks in (1, 0):
        instance(0, parse_geometry((blocks, 8)), [Address(4096), None, 1.5, 8])
    assert launched == [(4096, 0, 1.5, 8)]
    assert instance.signature(0).written == [1]


def test_a_launch_is_captured_from_the_current_stream(cuda):
    x = cuda.upload(np.ones(8, "float32"))
    out = cuda.upload(np.zeros(8, "float32"))
    scale[1, 8](x, out, 0, 8)
    cuda.synchronize()
    with cuda.xp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        scale[1, 8](x, out, 3, 8)
        graph = stream.end_capture()
        assert not cuda.download(out).any()
        graph.launch(stream)
        stream.synchronize()
    assert cuda.download(out).tolist() == [3] * 8


def test_host_and_device_arrays_do_not_mix(cuda):
    with pytest.raises(TypeError, match="are mixed"):
        scale[1, 8](np.ones(8, "float32"), cuda.upload(np.zeros(8, "float32")), 1, 8)
