"""Which of llm.c's kernels labkit takes unchanged, and on a GPU a check, a sweep and a profile of three.

    python benchmarks/llm_c.py ~/llm.c --jobs 16

Prints Markdown. Exits with 1 if labkit refuses a kernel of a file that nvcc compiles, or if a study fails.
"""

import argparse
import shlex
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from cuda.pathfinder import find_nvidia_header_directory

import labkit as lk
from labkit.backends.cuda import nvcc
from labkit.backends.cuda.devices import gpu_arch, gpu_count
from labkit.raw import source as sources
from labkit.raw.declarations import Declared
from labkit.raw.lookup import own_kernels

THREADS = 256
COLUMNS = ["case", "impl", "status", "time_us", "gbps", "pct_of_copy", "detail"]


class Study(NamedTuple):
    op: lk.Op
    impl: Callable[..., None]
    shapes: str
    case: str


def first_error(log: str) -> str:
    lines = log.strip().splitlines()
    return next((line for line in lines[1:] + lines[:1] if "error" in line), log[:200]).rpartition("/")[2]


def refusal_of_nvcc(file: Path, options: list[str]) -> str:
    """Empty if nvcc compiles the file, host code and all."""
    with tempfile.TemporaryDirectory() as folder:
        command = [nvcc.program(), "-c", f"-arch={gpu_arch() or 'sm_90'}", "-std=c++17", *options, file]
        finished = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    return first_error(f"\n{finished.stderr}") if finished.returncode else ""


def template_argument(parameter: Declared) -> Any:
    """One that the file's own host code uses."""
    if parameter.is_type:
        return "floatX"
    return {"int": 256, "bool": False, "matmul_fn_ptr": "matmul_tri4"}[parameter.type[0]]


def refusal_of_labkit(file: Path, options: list[str], name: str, template: dict[str, Any]) -> str:
    """Empty if the kernel is found, compiled and inspected. On a GPU, inspecting it also loads it."""
    try:
        lk.Kernel(file, name, compiler="nvcc", options=options).specialize(**template).inspect()
    except Exception as error:  # whatever it is, it is a row in the table
        return f"{name}: {first_error(str(error))}"
    return ""


def kernels_of(file: Path, options: list[str]) -> dict[str, dict[str, Any]]:
    """The template arguments to try, by the kernel's name."""
    return {
        kernel.name: {each.name: template_argument(each) for each in kernel.template if not each.default}
        for kernel in own_kernels(sources.read(file, options, "nvcc"))
    }


def take_all(folder: Path, options: list[str], jobs: int) -> bool:
    files = sorted(folder.glob("*.cu"))
    with ThreadPoolExecutor(jobs) as pool:
        refusals = dict(zip(files, pool.map(partial(refusal_of_nvcc, options=options), files), strict=True))
        compiled = [file for file in files if not refusals[file]]
        kernels = dict(zip(compiled, pool.map(partial(kernels_of, options=options), compiled), strict=True))
        tries = {
            file: {x: pool.submit(refusal_of_labkit, file, options, x, named[x]) for x in named}
            for file, named in kernels.items()
        }
    print("| File | nvcc compiles it | Kernels taken | Taken | Refused |\n|---|---|--:|---|---|")
    whole = []
    for file in files:
        if refusals[file]:
            print(f"| {file.name} | no: {refusals[file]} | | | |")
            continue
        taken = [name for name, tried in tries[file].items() if not tried.result()]
        refused = [tried.result() for tried in tries[file].values() if tried.result()]
        count = f"{len(taken)} of {len(tries[file])}"
        print(f"| {file.name} | yes | {count} | {', '.join(taken)} | {'; '.join(refused)} |")
        whole.append(bool(taken) and not refused)
    print(f"\nnvcc {nvcc.version()} compiles {len(compiled)} of {len(files)} files.", end=" ")
    print(f"labkit takes every kernel of {sum(whole)}, which have {sum(map(len, tries.values()))} in all.")
    return bool(whole) and all(whole)


def blocks(items: int, each: int) -> int:
    return max(1, -(-items // each))


def residual(load: Callable[[str, str], lk.Kernel]) -> Study:
    """bfloat16 through the file's floatX, in packs of 16 bytes."""
    kernel = load("residual_forward.cu", "residual_forward_kernel2")
    op = lk.declare(
        "residual",
        inputs="x[n, d] y[n, d]",
        outputs="sum[n, d]",
        reference=lambda x, y: x + y,
        dtypes=["bf16"],
    )

    @lk.impl(dense=True, aligned=16, multiples={"d": 8})
    def residual_forward_kernel2(x, y, *, out):
        kernel[blocks(x.size, 8 * THREADS), THREADS](out, x, y, x.size)

    return Study(op, residual_forward_kernel2, "8192x768", "bf16[32768x768]; bf16[32768x768]")


def softmax(load: Callable[[str, str], lk.Kernel]) -> Study:
    """A block for each row, with dynamic shared memory."""
    kernel = load("softmax_forward.cu", "softmax_forward_kernel2")

    def reference(x):
        powers = np.exp(x - x.max(-1, keepdims=True))
        return powers / powers.sum(-1, keepdims=True)

    op = lk.declare("softmax", inputs="x[n, d]", outputs="y[n, d]", reference=reference, dtypes=["f32"])

    @lk.impl(dense=True)
    def softmax_forward_kernel2(x, *, out):
        kernel[len(x), THREADS, 4 * THREADS](out, x, *x.shape)

    return Study(op, softmax_forward_kernel2, "8192x1024", "f32[8192x4096]")


def layer_norm(load: Callable[[str, str], lk.Kernel]) -> Study:
    """Three outputs, and a warp for each row through cooperative groups."""
    kernel = load("layernorm_forward.cu", "layernorm_forward_kernel3")

    def reference(x, weight, bias):
        mean, rstd = x.mean(-1), 1 / np.sqrt(x.var(-1) + 1e-5)
        return (x - mean[:, None]) * rstd[:, None] * weight + bias, mean, rstd

    operands = {"inputs": "x[n, d] weight[d] bias[d]", "outputs": "y[n, d] mean[n] rstd[n]"}
    op = lk.declare("layer_norm", **operands, reference=reference, dtypes=["f32"])

    @lk.impl(dense=True)
    def layernorm_forward_kernel3(x, weight, bias, *, out):
        kernel[blocks(len(x), THREADS // 32), THREADS](*out, x, weight, bias, *x.shape)

    return Study(op, layernorm_forward_kernel3, "8192x768", "f32[32768x768]; f32[768]; f32[768]")


STUDIES = (residual, softmax, layer_norm)


def run_study(study: Study) -> bool:
    print(f"\n## {study.op.name}\n")
    verdict = lk.check(study.op, study.impl)
    print(f"```\n{verdict}\n```\n", flush=True)
    run = lk.sweep(study.op, study.impl, shapes=study.shapes)
    print(f"```\n{run.df[COLUMNS].to_string(index=False)}\n```\n", flush=True)
    profile = lk.profile(study.op, study.impl, study.case)
    print(profile.to_markdown(), flush=True)
    return verdict.ok and run.ok and profile.ok and bool(profile.limits)


def study_all(folder: Path, options: list[str]) -> bool:
    def load(file: str, name: str) -> lk.Kernel:
        return lk.Kernel(folder / file, name, compiler="nvcc", options=options)

    passed = []
    for make in STUDIES:
        try:
            passed.append(run_study(make(load)))
        except Exception:  # the others still run
            traceback.print_exc()
            passed.append(False)
    print(f"\n{sum(passed)} of {len(passed)} kernels passed their check, and were timed and profiled.")
    return all(passed)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkout", type=Path, help="llm.c's folder, or its dev/cuda")
    parser.add_argument("--jobs", type=int, default=1, help="compiles at a time")
    parser.add_argument("--only", choices=["files", "studies"])
    parser.add_argument(
        "--options", type=shlex.split, default=[], help="for nvcc, as --options=-I/opt/cublas"
    )
    given = parser.parse_args()
    places = [given.checkout.absolute() / "dev/cuda", given.checkout.absolute()]
    if not (folder := next((place for place in places if (place / "common.h").is_file()), None)):
        parser.error(f"{given.checkout} holds no dev/cuda/common.h.")
    # Every file includes cuBLAS. Its wheel's headers serve if nvcc has none of its own.
    if cublas := find_nvidia_header_directory("cublas"):
        given.options.append(f"-Xcompiler=-idirafter{cublas}")
    parts = {
        "files": partial(take_all, folder, given.options, given.jobs),
        "studies": partial(study_all, folder, given.options),
    }
    passed = []
    for name in [given.only] if given.only else parts:
        if name == "studies" and not gpu_count():
            print("\nThere is no GPU, so nothing was checked, swept or profiled.")
            passed.append(not given.only)
            continue
        start = perf_counter()
        passed.append(parts[name]())
        print(f"The {name} took {perf_counter() - start:.0f} s.", flush=True)
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
