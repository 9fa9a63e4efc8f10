import importlib.util
import subprocess
import sys
import sysconfig
import threading
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

import labkit as lk
from labkit.batch import keys, origins

CELL = """
import functools
import numpy as np
import labkit as lk

kernel = lk.Kernel("__global__ void k(float* x) { x[0] = 1; }", options="-DUNROLL=2")
TABLE = np.arange(5000)

class Launcher:
    def __init__(self, block):
        self.block = block

    @functools.cache
    def blocks(self, size):
        return size // self.block

launcher = Launcher(256)

def helper(x, depth=3):
    return helper(x, depth - 1) if depth else x * TABLE[7]

def make(scale):
    def impl(x, bias):
        if x.dtype.name in {"float16", "float32", "float64", "bfloat16"}:
            kernel[launcher.blocks(x.size), 32](x)
        return [helper(part) * scale + bias for part in x]
    return impl

op = lk.elementwise("twice", "x + x", inputs="x", reference=lambda x: x * 2)
impls = {"mine": functools.partial(make(0.5), bias=9), "labkit": op, "add": lambda x: lk.add(x, x)}
run = lk.sweep(op, impls, shapes="64", dtypes="f32", layouts="dense", peers=[], backend="host", seed=0)
"""
META = {"backend": "cuda", "device": "H100", "driver": "13.0", "toolchain": "NVRTC 13.0", "created": "today"}


@pytest.fixture
def key_of(install_harness):
    def key_of(cell=CELL, meta=META):
        install_harness(recorder=SimpleNamespace(sweep=lambda jobs, _: keys.job_keys(jobs, [meta])))
        namespace = {"__name__": "__main__"}
        exec(cell, namespace)
        return namespace["run"]

    return key_of


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("x[0] = 1", "x[0] = 2"),
        ("UNROLL=2", "UNROLL=4"),
        ("arange(5000)", "arange(5001)"),
        ("Launcher(256)", "Launcher(128)"),
        ("size // self.block", "size % self.block"),
        ("depth=3", "depth=4"),
        ("* scale +", "* scale -"),
        ("make(0.5)", "make(0.25)"),
        ("bias=9", "bias=8"),
        ("lk.add(x, x)", "lk.subtract(x, x)"),
        ('"x + x"', '"x * T(2)"'),
        ("x * 2)", "x * 3)"),
        ('shapes="64"', 'shapes="65"'),
        ('layouts="dense"', 'layouts="offset"'),
        ("seed=0", "seed=1"),
        ("seed=0", "seed=0, rounds=7"),
    ],
)
def test_an_edit_changes_the_key(key_of, old, new):
    assert CELL.count(old) == 1
    assert key_of() == key_of() != key_of(CELL.replace(old, new))


def test_the_machine_changes_the_key_and_the_date_does_not(key_of):
    assert key_of(meta=META | {"created": "tomorrow"}) == key_of()
    for name in ("device", "driver", "toolchain"):
        assert key_of(meta=META | {name: "another"}) != key_of()


def test_comments_and_line_numbers_do_not_change_the_key(key_of):
    assert key_of(CELL.replace("    def impl", "    # why\n\n    def impl")) == key_of()


def test_another_process_finds_the_same_key(key_of, checkout_env):
    prologue = (
        "from labkit.batch import keys; from labkit.harness import ambient\n"
        f"ambient.current().recorder.sweep = lambda jobs, _: keys.job_keys(jobs, [{META}])"
    )
    command = [sys.executable, "-c", f"{prologue}{CELL}print(run)"]
    printed = subprocess.check_output(command, env=checkout_env | {"PYTHONHASHSEED": "1"}, text=True)
    assert printed.strip() == str(key_of())


def test_labkits_own_kernel_sources_are_in_the_key(key_of, monkeypatch, tmp_path):
    found = set()
    for text in ("// before", "// after"):
        package = tmp_path / text[3:]
        (package / "engine").mkdir(parents=True)
        (package / "engine/kernel.cuh").write_text(text)
        (package / "dtypes.py").touch()
        monkeypatch.setattr(keys, "_PACKAGE", package)
        found.update(key_of())
    assert len(found) == 2


def impl_digest(cell, **names):
    namespace = {"__name__": "__main__", "lk": lk, **names}
    exec(cell, namespace)
    return keys.digest(namespace["impl"])


@pytest.fixture
def fresh_imports(monkeypatch, tmp_path):
    """Calling it forgets the modules in tmp_path, as a new process would."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget():
        importlib.invalidate_caches()
        for name in [name for name in sys.modules if name.partition(".")[0] in ("mine", "pkg", "wave")]:
            del sys.modules[name]

    yield forget
    forget()


@pytest.mark.parametrize(
    ("cell", "file"),
    [
        ("import mine\ndef impl(x): return mine.scale(x)", "mine.py"),
        ("def impl(x):\n import mine\n return mine.scale(x)", "mine.py"),
        ("def impl(x):\n from pkg import sub\n return sub.scale(x)", "pkg/sub.py"),
        ("def impl(x):\n import pkg.sub as s\n return s.scale(x)", "pkg/sub.py"),
        ("def impl(x):\n from pkg.eager import scale\n return scale(x)", "pkg/sub.py"),
        ("from pkg.lazy import impl", "pkg/sub.py"),
        ("import wave\ndef impl(x): return wave.scale(x)", "wave.py"),  # hides one of Python's
    ],
)
def test_the_users_own_modules_are_in_the_key(fresh_imports, cell, file):
    Path("pkg").mkdir()
    Path("pkg/__init__.py").touch()
    Path("pkg/eager.py").write_text("from .sub import scale")
    Path("pkg/lazy.py").write_text("def impl(x):\n from . import sub\n return sub.scale(x)")

    def digest(factor):
        Path(file).write_text(f"def scale(x): return x * {factor}")
        fresh_imports()
        return impl_digest(cell)

    assert digest(2) == digest(2) != digest(30)


def test_the_users_own_package_is_in_the_key_when_installed_under_one_version(fresh_imports, monkeypatch):
    record = Path("site-packages/mine-1.0.dist-info/RECORD")
    record.parent.mkdir(parents=True)
    record.with_name("METADATA").write_text("Name: mine\nVersion: 1.0\n")
    Path("site-packages/mine.py").touch()
    monkeypatch.syspath_prepend(Path("site-packages").resolve())

    def digest(file_hash):
        record.write_text(f"mine.py,sha256={file_hash},0\n")
        origins._installed_release.cache_clear()
        return impl_digest("import mine\nimpl = lambda x: mine.scale(x)")

    assert digest("a") == digest("a") != digest("b")
    origins._installed_release.cache_clear()


@pytest.mark.parametrize(
    "cell",
    [
        """impl = lk.elementwise("g", "f(x)", inputs="x", reference=abs, header='#include "DIR/top.cuh"')""",
        """op = lk.elementwise("g", "f(x)", inputs="x", reference=abs, header='#include <DIR/top.cuh>')
impl = lk.fuse(lambda x: op(x) + 1)""",
        "impl = lambda x: lk.Kernel('top.cuh')[1, 1](x)",
        "import pathlib; path = pathlib.Path('DIR/top.cuh'); impl = lambda x: lk.Kernel(path)[1, 1](x)",
    ],
)
def test_included_headers_are_in_the_key(tmp_path, cell):
    Path("top.cuh").write_text('#include "inner.cuh"')

    def digest(factor):
        Path("inner.cuh").write_text(f"template <class T> __device__ T f(T x) {{ return x * {factor}; }}")
        return impl_digest(cell.replace("DIR", str(tmp_path)))

    assert digest(2) == digest(2) != digest(3)


def test_the_state_of_the_users_own_decorator_is_in_the_key():
    cell = """
import functools
class Tiled:
    def __init__(self, function):
        self.tile = TILE
        functools.update_wrapper(self, function)
impl = Tiled(lambda x: x)
"""
    assert impl_digest(cell, TILE=1) == impl_digest(cell, TILE=1)
    assert impl_digest(cell + "impl.tile = 2", TILE=1) != impl_digest(cell, TILE=1)


EXTENSION = """
#include <Python.h>
static PyObject* get(PyObject*, PyObject*) { return PyLong_FromLong(1); }
static PyMethodDef methods[] = {{"get", get, METH_NOARGS}, {}};
static PyMethodDef bound = {"bound", get, METH_NOARGS};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "mine", nullptr, -1, methods};
PyMODINIT_FUNC PyInit_mine() {
  PyObject* module = PyModule_Create(&definition);
  // As pybind11 makes its functions.
  PyObject* capsule = PyCapsule_New(methods, nullptr, nullptr);
  PyModule_AddObject(module, "bound", PyCFunction_NewEx(&bound, capsule, PyUnicode_FromString("mine")));
  return module;
}
"""


def test_a_compiled_extension_is_keyed_by_its_file(fresh_imports):
    headers = sysconfig.get_path("include")
    if not Path(headers, "Python.h").exists():
        pytest.skip("needs Python's headers")
    file = Path("build/mine.so").resolve()
    file.parent.mkdir()
    command = ["c++", "-shared", "-fPIC", f"-I{headers}", "-xc++", "-", "-o", file]
    subprocess.run(command, input=EXTENSION, text=True, check=True)
    spec = importlib.util.spec_from_file_location("mine", file)  # as load_inline does
    module = importlib.util.module_from_spec(spec)

    def digests():
        return {keys.digest(value) for value in (module, module.get, module.bound)}

    before = digests()
    assert digests() == before
    fresh_imports()  # a module loaded by its path need not be in sys.modules
    assert digests() == before
    with file.open("ab") as binary:
        binary.write(b"rebuilt")
    assert digests().isdisjoint(before)


class JITFunction:
    __module__ = "triton.runtime.jit"

    def __init__(self, fn, **settings):
        vars(self).update(settings, fn=fn, _hash_lock=threading.RLock(), cache={id(self): "compiled"})


class Autotuner(JITFunction):
    __module__ = "triton.runtime.autotuner"


TRITON_CELL = """
SCALE = 2

@jit
def helper(x):
    return x * SCALE

@lambda fn: wrapper(fn, configs=[Config(kwargs={"BLOCK": 128}, num_warps=4)], keys=["n"])
@lambda fn: wrapper(fn, values={"EVEN": lambda args: args["n"] % 2 == 0})
@jit
def kernel(x, n, BLOCK: "tl.constexpr"):
    tl.store(x, helper(tl.load(x)) + 1)

def impl(x):
    kernel[(1,)](x, x.size)
"""


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("+ 1", "+ 2"),
        ("x * S", "x / S"),
        ("= 2", "= 3"),
        ("128", "256"),
        ("=4", "=8"),
        ('["n"])', "[])"),
        ("% 2", "% 4"),
        (': "tl.constexpr"', ""),
    ],
)
def test_a_triton_kernel_keeps_its_key_until_it_is_edited(old, new):
    digest = partial(impl_digest, jit=JITFunction, wrapper=Autotuner, Config=SimpleNamespace)
    assert TRITON_CELL.count(old) == 1
    assert digest(TRITON_CELL) == digest(TRITON_CELL) != digest(TRITON_CELL.replace(old, new))


@pytest.mark.parametrize(
    "body",
    [
        "open('scale.txt').read()",
        "np.load(x)",
        "importlib.import_module('mine').scale(x)",
        "ctypes.CDLL(x).scale()",
        "torch.ops.mine.scale(x)",
        "os.environ['BLOCK']",
        "import not_installed",
        "lk.Kernel(f'{x.dtype}.cu')",
        "lk.Kernel('#include \"elsewhere.cuh\"')",
        "lk.Kernel('#include <mine.cuh>', options='-Iheaders')",
    ],
)
def test_what_cannot_be_followed_is_redone(body):
    cell = f"def impl(x): {body}"
    assert impl_digest(cell) != impl_digest(cell)


def test_libraries_and_ordinary_cpp_can_be_followed():
    cell = """
from math import sqrt
from numpy import add, dot, float16
import numpy as np
op = lk.elementwise("f", "x ? x : -INFINITY", inputs="x", reference=abs, header="#include <math.h>")
def impl(x):
    import os.path
    from numpy import linalg
    return op(x), sqrt, add, dot, float16, np, len, lk.dense_only
"""
    assert impl_digest(cell) == impl_digest(cell)


def test_what_cannot_be_read_is_never_taken_for_unchanged():
    lock = threading.Lock()
    assert keys.digest([lk.add, lock]) != keys.digest([lk.add, lock])
    assert keys.digest([lk.add]) == keys.digest([lk.add])
