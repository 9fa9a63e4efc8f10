"""Whole .cu files, through nvcc."""

import pickle
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import labkit as lk
from labkit import doctor, dtypes
from labkit.backends.cuda import nvcc, sass, toolkit
from labkit.bench import provenance
from labkit.raw.options import normalize_for_nvcc
from labkit.raw.signature import KernelSignature

ROOT = Path(__file__).parents[2]
PROGRAM = Path(__file__).parent / "kernels" / "program" / "main.cu"
STORE = "__global__ void store(int* out) { *out = VALUE; }\n"
STORED = {
    "file_local": 1,
    "unnamed": 2,
    "project::inner::nested": 3,
    "plain_c": 4,
    "from_macro": 5,
    "store(int*)": 6,
    "in_header": 8,
}
slow = pytest.mark.slow


@pytest.fixture
def with_nvcc(request):
    try:
        nvcc.program()
    except lk.BackendError as error:
        (pytest.fail if request.config.getoption("--require-gpu") else pytest.skip)(str(error))


@pytest.fixture
def without_nvcc(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setattr(toolkit, "wheel_folders", list)


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """The builds that missed an empty cache. They are noted, and not run."""
    monkeypatch.setenv("LABKIT_CACHE_DIR", str(tmp_path / "cache"))
    missed = []
    monkeypatch.setattr(nvcc, "_compile", lambda *given: missed.append(given) or b'["", "", ""]\n')
    return missed


@pytest.fixture
def project(tmp_path):
    """Its value lies two headers deep, and it was saved on Windows."""
    folder = tmp_path / "my kernels, $HOME é"
    (folder / "parts").mkdir(parents=True)
    (folder / "main.cu").write_text(f'\ufeff#include "parts/a.h"\n{STORE}int main() {{}}', newline="\r\n")
    (folder / "parts/a.h").write_text('\ufeff#include "../value.h"\n', newline="\r\n")
    (folder / "value.h").write_bytes(b"// caf\xe9\n#define VALUE 1234\n")
    return folder


@cache
def kernel(name, options=()):
    return lk.Kernel(PROGRAM, name, compiler="nvcc", options=options)


def signature(found, *arguments):
    return KernelSignature(found.inspect(*arguments)._cubin.image, found._declaration)


def test_without_nvcc_the_error_and_the_doctor_say_how_to_get_one(without_nvcc, monkeypatch):
    with pytest.raises(lk.BackendError, match=r"nvcc is not on PATH.* install .*nvcc"):
        lk.Kernel(PROGRAM, "add", compiler="nvcc")
    monkeypatch.setattr(doctor, "_launch", str)
    monkeypatch.setattr(doctor, "_headers", str)
    (finding,) = [each for each in doctor.examine() if each.subject == "nvcc"]
    assert (finding.ok, finding.needed) == (False, False)
    assert nvcc.install_command() in finding.fix


def test_a_run_on_a_gpu_records_nvccs_version(with_nvcc, request):
    assert provenance._versions.__wrapped__("cuda")["nvcc"] == nvcc.version()
    request.getfixturevalue("without_nvcc")
    assert "nvcc" not in provenance._versions.__wrapped__("cuda")


def test_an_unknown_compiler_is_refused(shell):
    with pytest.raises(ValueError, match="Did you mean 'nvcc'"):
        lk.Kernel(PROGRAM, "add", compiler="NVCC")
    with pytest.raises(ValueError, match="--compiler nvcc"):
        shell.run_cell(f"%%cuda --compiler\n{STORE}").raise_error()


@pytest.mark.parametrize(
    ("source", "is_hinted"),
    [
        (f"#include <vector>\n{STORE}", True),
        (f"{STORE}int main() {{ store<<<1, 1>>>(nullptr); }}", True),
        (f"{STORE}float on_the_host(float x) {{ return x; }}", True),
        (f'#include "misspelt.h"\n{STORE}', False),
        (f"// store<<<1, 1>>>\n{STORE.replace('VALUE', 'typo')}", False),
    ],
)
def test_what_only_nvcc_compiles_gets_a_hint(source, is_hinted):
    pytest.importorskip("cuda.bindings")
    with pytest.raises(lk.CompileError) as raised:
        lk.Kernel(source, options="-DVALUE=1").inspect()
    assert ('compiler="nvcc"' in str(raised.value)) == is_hinted


def test_options_are_spelt_as_on_nvccs_command_line():
    given = "-O3 -arch=native -Xcompiler -fopenmp -isystem 'my headers' -include first.h -D N=4 -lcublas"
    spelt = ("-Xcompiler=-fopenmp", "-Imy headers", "-include=first.h", "-DN=4", "-lcublas")
    assert normalize_for_nvcc(given) == spelt


@pytest.mark.parametrize("option", ["-gencode arch=compute_80,code=sm_80", "-rdc true", "-o x", "-optf=x"])
def test_an_option_that_cannot_be_honoured_is_refused(option):
    with pytest.raises(ValueError, match="not supported"):
        lk.Kernel(PROGRAM, "add", compiler="nvcc", options=option)


def test_a_wrong_name_gets_the_cause(with_nvcc):
    with pytest.raises(ValueError, match="Did you mean 'reverse'"):
        kernel("revrese")
    with pytest.raises(ValueError, match="#if"):
        kernel("extra")
    with pytest.raises(ValueError, match=r"store\(int\*\), store\(const int\*\), store\(float\*, float\)"):
        kernel("store")


def test_the_host_back_end_is_refused(with_nvcc):
    def mine(x, y, *, out):
        kernel("add")[1, 32](out, x, y, x.size)

    with pytest.raises(lk.BackendError, match="GPU only"):
        lk.check(lk.add, mine, cases=[lk.Case("f32[8]; f32[8]")], backend="host")


@slow
@pytest.mark.parametrize("name", STORED)
def test_each_kind_of_kernel_is_found(with_nvcc, name):
    found = kernel(name).inspect()
    body = found.ptx.rpartition(f".entry {found._cubin.symbol}(")[2].partition("}")[0]
    assert f", {STORED[name]};" in body
    assert found.accesses == {"global store": {32: 1}}


@slow
def test_options_choose_the_types_that_a_launch_is_checked_against(with_nvcc):
    x = np.zeros(4, dtypes.BFLOAT16)
    assert len(signature(kernel("add", "-DENABLE_BF16")).convert([x, x, x, 4])) == 4
    with pytest.raises(TypeError, match="Argument out of add takes an array of float32"):
        signature(kernel("add")).convert([x, x, x, 4])


@slow
@pytest.mark.parametrize("dtype", ["uint8", "float16"])
def test_a_template_takes_types_that_its_file_never_mentions(with_nvcc, dtype):
    x = np.zeros(4, dtype)
    assert kernel("scale").specialize(BY=3).inspect(x).accesses["global load"] == {8 * x.itemsize: 1}


@slow
def test_a_host_function_of_the_same_name_is_no_obstacle(with_nvcc):
    assert signature(kernel("copy"), np.zeros(1, "int8")).codes == ["Q", "Q", "8s"]


@slow
def test_an_overload_is_named_by_its_parameters(with_nvcc):
    assert signature(kernel("store(float* out, const float value)")).names == ["out", "value"]
    assert signature(kernel("store(T*, const T*, int)"), np.zeros(1)).names == ["out", "from", "at"]


@slow
def test_the_machine_code_is_that_of_nvcc_itself_and_fast_math_is_never_silent(
    with_nvcc, tmp_path, monkeypatch
):
    subprocess.run([nvcc.program(), "-cubin", "-arch=sm_80", PROGRAM], cwd=tmp_path, check=True)
    expected = sass.disassemble((tmp_path / "main.cubin").read_bytes(), "_Z6dividePff")
    monkeypatch.setenv("LABKIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "--use_fast_math")
    plain = lk.Kernel(PROGRAM, "divide", compiler="nvcc").inspect(arch="sm_80")
    assert "STG" in expected
    assert plain.sass == expected
    assert "div.rn.f32" in plain.ptx
    assert "div.approx.ftz.f32" in kernel("divide", "--use_fast_math").inspect().ptx


@slow
def test_a_build_is_cached_by_all_that_goes_into_it(with_nvcc, project, builds, monkeypatch):
    def count(arch="sm_90", options=()):
        lk.Kernel(project / "main.cu", compiler="nvcc", options=options)._unit.compile(arch)
        return len(builds)

    assert [count(), count(), count("sm_80"), count(options="-fmad=false")] == [1, 1, 2, 3]
    (project / "value.h").write_text('#if __has_include("new.h")\nint more;\n#endif\n#define VALUE 5\n')
    assert count() == 4
    (project / "new.h").touch()
    assert [count(), count()] == [5, 5]
    monkeypatch.setattr(nvcc, "version", lambda: "99.0.1")
    assert count() == 6


@slow
def test_a_kernel_keeps_its_code_in_a_worker_when_its_files_are_gone(with_nvcc, project):
    saved = pickle.dumps(lk.Kernel(project / "main.cu", compiler="nvcc"))
    shutil.rmtree(project)
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer).inspect().ptx)"
    assert b" 1234;" in subprocess.check_output([sys.executable, "-c", code], input=saved, cwd=ROOT)
    with pytest.raises(lk.CompileError, match=r"main\.cu has changed or is gone"):
        pickle.loads(saved).inspect(arch="sm_75")


@slow
def test_a_batch_run_learns_of_every_header(with_nvcc, project):
    code = (
        "import sys, labkit as lk; from labkit.batch import reads; reads.watch();"
        "lk.Kernel(sys.argv[1], compiler='nvcc'); print(*(path for path, _ in reads.files_read), sep='\\n')"
    )
    read = subprocess.check_output([sys.executable, "-c", code, project / "main.cu"], cwd=ROOT, text=True)
    assert {str(project / name) for name in ("main.cu", "parts/a.h", "value.h")} <= set(read.splitlines())


@slow
def test_errors_point_at_the_users_lines(with_nvcc, project):
    (project / "value.h").write_text("#define VALUE typo\n")
    with pytest.raises(lk.CompileError, match=r'é/main\.cu\(2\): error: identifier "typo"'):
        lk.Kernel(project / "main.cu", compiler="nvcc").inspect()
    (project / "value.h").unlink()
    with pytest.raises(lk.CompileError, match=r"a\.h:1:.*value\.h"):
        lk.Kernel(project / "main.cu", compiler="nvcc")


@slow
def test_a_cell_takes_host_code_and_goes_stale_with_its_headers(
    with_nvcc, shell, project, monkeypatch, capsys
):
    monkeypatch.chdir(project)
    cell = f'%%cuda --compiler nvcc\n#include "parts/a.h"\n{STORE}int main() {{ store<<<1, 1>>>(0); }}'
    cell += "\n#warning mind this"
    with pytest.raises(lk.CompileError, match=r'<cell>\(3\): error: identifier "typo"'):
        shell.run_cell(cell.replace("VALUE", "typo")).raise_error()
    capsys.readouterr()
    shell.run_cell(cell).raise_error()
    assert capsys.readouterr().err.count("warning:") == 1
    assert " 1234;" in shell.user_ns["store"].inspect().ptx
    (project / "value.h").write_text("#define VALUE 5\n")
    with pytest.raises(lk.LaunchError, match=r"value\.h was edited"):
        shell.run_cell("store.inspect()").raise_error()


@slow
def test_the_doctor_tries_nvcc(with_nvcc):
    assert doctor._nvcc(None).startswith(nvcc.version())
    with pytest.raises(lk.BackendError, match="newer than the driver"):
        doctor._nvcc((11, 8))


@pytest.mark.parametrize("name", STORED)
def test_each_kind_of_kernel_launches(with_nvcc, cuda, name):
    out = cuda.upload(np.zeros(1, "int32"))
    kernel(name)[1, 1](out)
    assert cuda.download(out)[0] == STORED[name]


def test_templates_shared_memory_and_subnormals_on_a_gpu(with_nvcc, cuda):
    x = cuda.upload(np.arange(64, dtype="float16"))
    kernel("scale")[1, 64](x, x)
    assert cuda.download(x).tolist() == list(range(0, 128, 2))
    with pytest.raises(lk.LaunchError, match="128"):
        kernel("scale")[1, 256](x, x)
    x = cuda.upload(np.arange(64, dtype="int32"))
    kernel("reverse")[1, 64, 60_000](x)
    assert cuda.download(x).tolist() == list(range(64))[::-1]
    x = cuda.upload(np.array([2.0**-130], "float32"))
    kernel("divide")[1, 1](x, 2.0)
    assert cuda.download(x)[0] == 2.0**-131
    assert kernel("divide").inspect().occupancy == 1


def test_it_is_checked_and_tuned_like_any_other(with_nvcc, cuda):
    add = kernel("add", "-DENABLE_BF16")

    def with_threads(threads):
        return lk.dense_only(lambda x, y, *, out: add[-(-x.size // threads), threads](out, x, y, x.size))

    lk.check(lk.add, with_threads(256), dtypes="bfloat16").require()
    assert lk.tune(lk.add, with_threads, grid={"threads": [128, 256]}, shapes=2**20, dtypes="bfloat16").best
