from pathlib import Path

import numpy as np
import pytest

from labkit.errors import LaunchError
from labkit.raw.declarations import find_kernels
from labkit.raw.kernel import Kernel

SOURCE = Path(__file__).parent / "kernels" / "templates.cu"

callables = Kernel(SOURCE, "callables").specialize(F="sq", G="sq", H="inner::negate", A="&sq", Op="Twice")
defaults, overloaded = Kernel(SOURCE, "defaults"), Kernel(SOURCE, "overloaded")

INSTANCES = {
    "callables": (callables, "float32", [9, 9, -3, 9, 6]),
    "a pack": (callables.specialize(Ns="10, 20"), "float32", [9, 9, -3, 9, 36]),
    "defaults": (defaults, "int32", [-104]),
    "defaults before a value": (defaults.specialize(N=32, ADD=1), "int32", [-17]),
    "the integer overload": (overloaded, "int32", [1]),
    "the float overload": (overloaded, "float32", [2]),
}
each_instance = pytest.mark.parametrize(("kernel", "dtype", "expected"), INSTANCES.values(), ids=INSTANCES)


@each_instance
def test_an_instance_runs(backend, kernel, dtype, expected):
    x = backend.upload(np.full(len(expected), 3, dtype))
    kernel[1, 1](x)
    assert backend.download(x).tolist() == expected


def test_specialising_at_each_call_loads_the_kernel_once(host, monkeypatch):
    kernel, x = Kernel(SOURCE, "defaults"), np.full(1, 3, "int32")
    kernel.specialize(N=32, ADD=1)[1, 1](x)
    monkeypatch.setattr("labkit.raw.instance.compile_for_host", None)
    x[0] = 3
    kernel.specialize(ADD=1, N=32)[1, 1](x)
    assert x.tolist() == [-17]


@each_instance
def test_an_instance_is_real_cuda(kernel, dtype, expected):
    assert kernel.inspect(np.array(expected, dtype)).registers > 0


@pytest.mark.parametrize(
    ("parameter", "name"),
    [
        ("float (*const F)(float x, int y)", "F"),
        ("float (*)(float x) = nullptr", ""),
        ("float (S::*M)(float) const", "M"),
        ("float S::*M", "M"),
        ("const int (&A)[4]", "A"),
        ("decltype(sq)* F", "F"),
        ("decltype(1) N", "N"),
        ("Function<float(float)> F", "F"),
        ("typename T::type N", "N"),
        ("std::size_t = 4", ""),
        ("template <class, int = 2> typename Op", "Op"),
        ("template <class> class = Twice", ""),
        ("typename... Ts", "Ts"),
    ],
)
def test_a_parameters_name_is_found(parameter, name):
    kernel = find_kernels(f"template <{parameter}, int LAST> __global__ void k() {{}}")["k"]
    assert [each.name for each in kernel.template] == [name, "LAST"]


def test_a_function_parameter_asks_for_a_name():
    with pytest.raises(TypeError, match=r"specialize\(F='its_name'\)"):
        Kernel(SOURCE, "callables").inspect()
    with pytest.raises(TypeError, match=r"F takes a C\+\+ name as text"):
        callables.specialize(F=np.square)


def test_a_launch_bound_follows_defaults_that_are_left_to_the_compiler(backend):
    bounded = Kernel("""
    template <class T = int, int THREADS = 64, int BOUND = THREADS>
    __global__ void __launch_bounds__(BOUND) bounded(int* x) { *x = T(1); }""")
    with pytest.raises(LaunchError, match="64"):
        bounded[1, 65](backend.upload(np.zeros(1, "int32")))
