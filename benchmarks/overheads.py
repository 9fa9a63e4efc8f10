"""What a call costs besides its kernel: host time, first call, memory. Prints Markdown; needs a GPU."""

import os
import tempfile
from ctypes import addressof
from functools import partial
from importlib.util import find_spec
from statistics import median
from time import perf_counter

import cupy

import labkit as lk
from labkit.backends.cuda.backend import load_kernel
from labkit.backends.launch import POINTER, ArgumentBuffer
from labkit.cases.calls import as_op
from labkit.checks.trial import Trial
from labkit.impls.impl import as_impl
from labkit.reference.oracle import Oracle

ADD = """
__global__ void add(const float* x, const float* y, float* out, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = x[i] + y[i];
}"""


def host_times(calls, rounds=31, batch=300):
    """µs a call, from interleaved rounds. A batch is too short to fill the launch queue."""
    samples = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            cupy.cuda.runtime.deviceSynchronize()
            start = perf_counter()
            for _ in range(batch):
                call()
            samples[name].append((perf_counter() - start) / batch * 1e6)
    return {name: median(times) for name, times in samples.items()}


def bare_launch(x, y, out):
    """The same kernel straight through the driver, with its arguments packed beforehand."""
    launch = lk.add.explain(x, y).launch
    function = load_kernel(launch.source, launch.entry, x.device.id)
    arguments = ArgumentBuffer([POINTER] * 3, launch.constants)
    arguments.pack(arguments.storage, 0, *(array.data.ptr for array in (out, x, y)))
    grid = (launch.blocks, 1, 1, launch.threads, 1, 1, 0)
    call = partial(cupy.cuda.driver.launchKernel, function.handle, *grid, 0, addressof(arguments.table), 0)
    call.arguments = arguments  # keeps them alive
    return call


def print_host_times():
    x, y, out = (cupy.ones(1024, "float32") for _ in range(3))
    mask = x > 0
    pairs = {
        "`add(x, y)`": (lambda: lk.add(x, y), lambda: cupy.add(x, y)),
        "`add(x, y, out=out)`": (lambda: lk.add(x, y, out=out), lambda: cupy.add(x, y, out=out)),
        "`add(x, 2.5)`": (lambda: lk.add(x, 2.5), lambda: cupy.add(x, 2.5)),
        "`masked_fill(x, mask, 2.5)`": (
            lambda: lk.masked_fill(x, mask, 2.5),
            lambda: cupy.where(mask, 2.5, x),
        ),
        "A prepared call, against a bare launch": (lk.add.prepare(x, y, out=out), bare_launch(x, y, out)),
    }
    print("| Host time a call, 1,024 elements | labkit, µs | CuPy, µs |\n|---|--:|--:|")
    for name, (ours, theirs) in pairs.items():
        times = host_times({"ours": ours, "theirs": theirs})
        print(f"| {name} | {times['ours']:.2f} | {times['theirs']:.2f} |")


def print_host_times_of_rows():
    x, weight, target = cupy.ones((4, 256), "float32"), cupy.ones(256, "float32"), cupy.zeros(4, "int64")
    add_rms_norm = as_op("add_rms_norm")
    calls = {
        "`sum(x)`": lambda: lk.sum(x),
        "`sum(x, axis=1)`": lambda: lk.sum(x, axis=1),
        "`softmax(x)`": lambda: lk.softmax(x),
        "`rms_norm(x, weight, eps=1e-6)`": lambda: lk.rms_norm(x, weight, eps=1e-6),
        "`layer_norm(x, weight, bias)`": lambda: lk.layer_norm(x, weight, weight),
        "`cross_entropy(logits, target)`": lambda: lk.cross_entropy(x, target),
        "A fused add and RMSNorm, with two results": lambda: add_rms_norm(x, x, weight),
        "CuPy's `x.sum(axis=1)`": lambda: x.sum(axis=1),
    }
    print("\n| Host time a call, 4x256 | µs |\n|---|--:|")
    for name, time in host_times(calls).items():
        print(f"| {name} | {time:.2f} |")


def print_host_times_on_tensors():
    import torch

    x, y, out = (torch.ones(1024, device="cuda") for _ in range(3))
    kernel = lk.Kernel(ADD)
    calls = {
        "`add(x, y)`": lambda: lk.add(x, y),
        "`add(x, y, out=out)`": lambda: lk.add(x, y, out=out),
        "A prepared call": lk.add.prepare(x, y, out=out),
        "A `Kernel`": lambda: kernel[4, 256](x, y, out, 1024),
        "`torch.add(x, y)`": lambda: torch.add(x, y),
    }
    plain = host_times(calls)
    with torch.cuda.stream(torch.cuda.Stream()):
        aside = host_times(calls)
    print("\n| Host time on tensors | Default stream, µs | PyTorch on another stream, µs |\n|---|--:|--:|")
    for name in calls:
        print(f"| {name} | {plain[name]:.2f} | {aside[name]:.2f} |")


def print_host_times_in_pytorch():
    """`rms_norm` of bfloat16 16x4096. A new row count is the mean over 300, each called once."""
    import torch

    def llama_norm(x, weight):
        wide = x.float()
        return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)

    def new(*shape):
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16)

    def both_passes(norm, x, weight, cotangent):
        return torch.autograd.grad(norm(x, weight), (x, weight), cotangent)

    x, weight, cotangent = new(16, 4096), new(4096), new(16, 4096)
    variables = [each.clone().requires_grad_() for each in (x, weight)]
    others = [new(rows, 4096) for rows in range(17, 317)]
    norms = {
        "PyTorch": lambda x, weight: torch.nn.functional.rms_norm(x, (4096,), weight),
        "`to_torch(lk.rms_norm)`": lk.to_torch(lk.rms_norm),
        "`to_torch(from_torch(...))`": lk.to_torch(lk.from_torch(llama_norm, x, weight)),
    }
    forward = host_times({name: partial(norm, x, weight) for name, norm in norms.items()})
    both = host_times({name: partial(both_passes, f, *variables, cotangent) for name, f in norms.items()}, 11)
    print(
        "\n| Host time in PyTorch, µs | Forward | Forward and backward | A new row count |\n|---|--:|--:|--:|"
    )
    for name, norm in norms.items():
        torch.cuda.synchronize()
        start = perf_counter()
        for other in others:
            norm(other, weight)
        unseen = (perf_counter() - start) / len(others) * 1e6
        print(f"| {name} | {forward[name]:.1f} | {both[name]:.0f} | {unseen:.0f} |")


def first_call(op, case):
    """ms until the call returns, and bytes that it allocates besides its result."""
    trial = Trial(Oracle(op, case), lk.get_backend("cuda"), large=True)
    call = trial.bound(as_impl(op), guarded=True)
    pool = cupy.get_default_memory_pool()
    allocations = []
    with cupy.cuda.using_allocator(lambda size: allocations.append(size) or pool.malloc(size)):
        start = perf_counter()
        call()
        return (perf_counter() - start) * 1e3, sum(allocations)


def new_kernels(suite):
    sources, kernels = set(), {}
    for case in lk.suite(suite):
        op = as_op(case.op)
        trial = Trial(Oracle(op, case), lk.get_backend("cuda"), large=True)
        call = trial.bound(as_impl(op), guarded=False)
        stages = op._ready(call.args, None, call.keywords)[0].stages
        if not sources.issuperset(own := [stage.launch.source for stage in stages]):
            sources.update(own)
            kernels[case.name] = first_call(op, case)
    return kernels


def print_first_calls():
    def attention(scores, padded, future):
        return lk.masked_fill(scores * 0.125, padded | future, -1e4)

    def images(pixels, mean, deviation):
        return (pixels.astype("float16") * (1 / 255) - mean) / deviation

    def smoothing(labels):
        return lk.one_hot(labels, 32000, dtype="float16") * 0.9 + 0.1 / 32000

    def gelu(x, bias):
        h = x + bias
        return 0.5 * h * (1 + lk.tanh(0.7978845608 * (h + 0.044715 * (h * h * h))))

    fused = {
        attention: "f16[8x16x1024x1024]; bool[8x1x1x1024]; bool[1024x1024]",
        images: "u8[1024x224x224x3]; f16[3]; f16[3]",
        smoothing: "i64[8192]",
        gelu: "bf16[32768x4096]; bf16[4096]",
    }
    kernels, reductions = new_kernels("scoreboard"), new_kernels("reductions")
    shapes = [lk.Case(f"f16[{rows}x1024]; f16[1024]") for rows in range(1001, 1051)]
    groups = {
        "A new kernel: the scoreboard's": kernels,
        "A new reduction, of one kernel or two: the suite's": reductions,
        "A new shape on a compiled kernel": {case.text: first_call(lk.add, case) for case in shapes},
        "A fused chain": {f.__name__: first_call(lk.fuse(f), lk.Case(text)) for f, text in fused.items()},
    }
    print("\n| First call | Cases | Median, ms | Slowest, ms | Extra bytes |\n|---|--:|--:|--:|--:|")
    for name, results in groups.items():
        times, extra = zip(*results.values(), strict=True)
        print(f"| {name} | {len(times)} | {median(times):.2f} | {max(times):.2f} | {max(extra)} |")
    slow = [f"{name} ({time:.0f})" for name, (time, _) in kernels.items() if time > 150]
    slow += [f"{name} ({time:.0f})" for name, (time, _) in reductions.items() if time > 400]
    print(f"\nKernels over 150 ms, or reductions over 400: {', '.join(slow) or 'none'}.\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as empty:
        os.environ["LABKIT_CACHE_DIR"] = empty
        print(f"# Overheads on {lk.get_backend('cuda').describe()['device']}\n")
        lk.negative(cupy.ones(4, "int8"))  # loads NVRTC
        print_first_calls()
        print_host_times()
        print_host_times_of_rows()
        if find_spec("torch"):
            print_host_times_on_tensors()
            print_host_times_in_pytorch()
