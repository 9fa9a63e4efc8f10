import numpy as np
import pytest

from labkit.errors import CompileError
from labkit.raw.declarations import find_kernels
from labkit.raw.kernel import Kernel
from labkit.raw.options import normalize

STORE = "__global__ void store(int* out) { *out = VALUE; }"


def stored(backend, kernel):
    out = backend.upload(np.zeros(1, "int32"))
    kernel[1, 1](out)
    return backend.download(out)[0]


@pytest.mark.parametrize("name", ["store.cu", "value.h"])
def test_a_file_in_utf_16_is_named(tmp_path, name):
    for each, text in {"store.cu": f'#include "value.h"\n{STORE}', "value.h": "#define VALUE 1"}.items():
        (tmp_path / each).write_text(text, encoding="utf-16" if each == name else "utf-8")
    with pytest.raises(ValueError, match=f"{name}.*UTF-16"):
        Kernel(tmp_path / "store.cu")


def test_an_edited_header_gives_a_new_kernel_and_leaves_the_old(backend, tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "store.cu").write_text(f'#include "near.cuh"\n#include "near.cuh"\n{STORE}')
    (tmp_path / "near.cuh").write_text("#pragma once\n#include <far.h>\nconstexpr int VALUE = FAR + EXTRA;")
    options = ["-I", str(tmp_path / "lib"), "-DEXTRA=100"]
    (tmp_path / "lib" / "far.h").write_text("#define FAR 1")
    before = Kernel(tmp_path / "store.cu", options=options)
    (tmp_path / "lib" / "far.h").write_text("#define FAR 2")
    after = Kernel(str(tmp_path / "store.cu"), options=options)
    assert (stored(backend, before), stored(backend, after)) == (101, 102)
    assert before.fingerprint != after.fingerprint
    assert after.inspect().registers > 0


def test_the_fingerprint_follows_content_not_place(tmp_path):
    (tmp_path / "store.cu").write_text(STORE)
    assert Kernel(tmp_path / "store.cu").fingerprint == Kernel(STORE).fingerprint
    template = Kernel(f"template <int VALUE> {STORE}")
    variants = [Kernel(STORE), Kernel(STORE, options="-DVALUE=1"), template, template.specialize(VALUE=1)]
    assert len({kernel.fingerprint for kernel in variants}) == 4


@pytest.mark.parametrize(
    ("options", "flushed"),
    [("", False), ("-ftz=true", True), ("--use_fast_math", True), ("--use_fast_math --ftz=false", False)],
)
def test_subnormals_are_kept_unless_the_options_flush_them(backend, options, flushed):
    x = backend.upload(np.array([1e-40], "float32"))
    Kernel("__global__ void times(float* x, float by) { *x *= by; }", options=options)[1, 1](x, 3.0)
    assert (backend.download(x)[0] == 0) == flushed


def test_options_are_spelt_as_for_nvcc():
    typed = "-O3 -D A=1 --define-macro=B -maxrregcount 32 -Xptxas -v -arch=sm_90a -use_fast_math -lineinfo"
    assert normalize(typed) == (
        *("-DA=1", "-DB", "--maxrregcount=32", "--ptxas-options=-v", "--gpu-architecture=sm_90a"),
        *("--use_fast_math", "-lineinfo"),
    )
    with pytest.raises(ValueError, match="'fast' is not a compiler option"):
        normalize("fast")
    with pytest.raises(ValueError, match="-D needs a value"):
        normalize("-D")


def test_a_compile_error_names_the_headers_own_line(backend, tmp_path):
    (tmp_path / "broken.cuh").write_text("\n\nconstexpr int VALUE = missing;\n")
    (tmp_path / "store.cu").write_text(f'#include "broken.cuh"\n{STORE}')
    with pytest.raises(CompileError, match=r"broken\.cuh[(:]3\b.*missing"):
        stored(backend, Kernel(tmp_path / "store.cu"))


def test_a_kernel_made_by_a_macro_is_reached_by_name(backend):
    source = "#define MAKE(name) \\\n  __global__ void name(int* out) { *out = 5; }\nMAKE(five)"
    assert stored(backend, Kernel(source, "five")) == 5


def test_a_namespaced_kernel_takes_a_functor(backend):
    source = """
    namespace ops { struct Seven { static constexpr int value = 7; };
    template <class F, bool NEGATE>
    __global__ void store(int out[]) { *out = NEGATE ? -F::value : F::value; } }"""
    assert stored(backend, Kernel(source, "store").specialize(F="ops::Seven", NEGATE=True)) == -7


def test_choosing_a_kernel():
    two = "__global__ void first() {}\n__global__ void second() {}"
    with pytest.raises(ValueError, match="several kernels: first, second"):
        Kernel(two)
    with pytest.raises(ValueError, match="Did you mean 'second'"):
        Kernel(two, "secnd")
    with pytest.raises(ValueError, match="no __global__ function"):
        Kernel("void first() {}")
    with pytest.raises(FileNotFoundError, match=r"absent\.cu"):
        Kernel("absent.cu")


def test_declarations_are_read_through_comments_and_attributes():
    kernels = find_kernels("""
    // __global__ void commented() {}
    __global__ void only_declared(int);
    extern "C" { static __global__ __launch_bounds__(128, 2) void plain(void) { const char* s = "}"; } }
    namespace a::b { namespace {
    template <typename T, int N = (1 << 2), class P = Pack<T, N>>
    __global__ void generic(const T* const __restrict__ x /* , y */, Pack<Pack<T, 2>, N> p, unsigned int) {}
    template <> __global__ void generic<int>(const int* x, Pack<Pack<int, 2>, 4> pack, unsigned) {}
    } }""")
    assert list(kernels) == ["plain", "a::b::generic"]
    assert (kernels["plain"].parameters, kernels["plain"].max_threads) == ((), ("128",))
    generic = kernels["a::b::generic"]
    assert [(p.name, "".join(p.default)) for p in generic.template] == [
        ("T", ""),
        ("N", "(1<<2)"),
        ("P", "Pack<T,N>"),
    ]
    assert [p.name for p in generic.parameters] == ["x", "p", ""]
    assert generic.parameters[0].type == ("T", "*")
