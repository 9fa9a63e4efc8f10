"""The "layers" suite: each layer's first call, its extra memory, and its speed beside the peers'.

python benchmarks/layers.py
python benchmarks/layers.py kl "to_fp8.*" --parts speed --peers torch.compile
python benchmarks/layers.py adamw modulate --largest 2^14 --peers torch     # with no GPU
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import torch

import labkit as lk
from labkit.cases.calls import as_op
from labkit.cases.layers import tensors_of
from labkit.frameworks import as_own, release_pools
from labkit.impls.peers import peer_for
from labkit.runs.rows import Row, is_timed
from labkit.text.table import Table, figure

PARTS = ("first", "speed")
COMPILERS = ("torch.compile", "liger")
MOST_SECONDS, MOST_EXTRA_PERCENT = 1, 5


class First(NamedTuple):
    declaring: float
    calling: float
    extra_percent: float | None  # of the bytes moved. None on the host


def device() -> str:
    return "cuda" if lk.get_backend().name == "cuda" else "cpu"


def timed(work: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    result = work(*args)
    getattr(torch, device()).synchronize()
    return result, time.perf_counter() - start


def start(kernel_cache: str) -> float:
    """What a process pays once, whatever its layers: a CUDA context, and labkit's and autograd's imports."""
    os.environ["LABKIT_CACHE_DIR"] = kernel_cache

    def once() -> None:
        lk.to_torch(lk.add)
        x = torch.ones(1, device=device(), requires_grad=True)
        torch.autograd.grad(-x, x, x)  # with a cotangent, PyTorch imports SymPy

    return timed(once)[1]


def peak_bytes() -> int:
    """CuPy's pool keeps what is freed, so it holds at least its peak."""
    return torch.cuda.max_memory_allocated() + lk.get_backend().xp.get_default_memory_pool().total_bytes()


def first_call(case: lk.Case) -> First:
    """Of `to_torch` with its first call, or of the first backward pass."""
    op, declaring = timed(as_op, case.op)
    tensors, on_gpu = [x.fill_(1) for x in tensors_of(case, device())], device() == "cuda"
    if primal := getattr(op, "primal", None):
        cotangent, *inputs = tensors
        named = dict(zip(primal.definition.signature.input_names, inputs, strict=True))
        leaves = [named[name].requires_grad_() for name in op.wrt]
        call = (torch.autograd.grad, lk.to_torch(primal)(*inputs), leaves, cotangent)
    else:
        call = (lambda: lk.to_torch(op)(*tensors),)
    if on_gpu:
        release_pools(lk.get_backend())
        torch.cuda.reset_peak_memory_stats()
    before = peak_bytes() if on_gpu else 0
    results, calling = timed(*call)
    if not on_gpu:
        return First(declaring, calling, None)
    written = sum(x.nbytes for x in (results if isinstance(results, tuple) else [results]))
    read = op.contract({}).infer(case.layouts, {}).bytes_read
    return First(declaring, calling, 100 * (peak_bytes() - before - written) / (read + written))


def compile_peers(case: lk.Case, peers: Sequence[str]) -> None:
    """Into their disk caches. The sweep says what a peer lacks."""
    op, arrays = as_op(case.op), [as_own(x.fill_(1)) for x in tensors_of(case, device())]
    for name in peers:
        with suppress(lk.Unsupported):
            peer_for(name, op)(*arrays)


def in_own_processes(cases: Sequence[lk.Case], has_first: bool, peers: Sequence[str], folder: Path) -> bool:
    """They start and compile together, but make their first calls one at a time. False if one raised."""
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        workers = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in cases]
        starts = [each.submit(start, str(folder / f"kernels{i}")) for i, each in enumerate(workers)]
        print(f"Imports and a context, in all the processes at once: {max(x.result() for x in starts):.1f} s")
        firsts = {}
        for worker, case in zip(workers, cases, strict=True) if has_first else ():
            try:
                firsts[case.name] = worker.submit(first_call, case).result()
            except Exception as error:
                print(f"{case.name} FAILED. {type(error).__name__}: {error}")
        if firsts:
            print_firsts(firsts)
        if peers:
            jobs = [each.submit(compile_peers, x, peers) for each, x in zip(workers, cases, strict=True)]
            errors, seconds = timed(lambda: [error for job in jobs if (error := job.exception())])
            print(f"Compiled for {' and '.join(peers)} in {seconds:.1f} s", *errors, sep="\n", flush=True)
    # Inductor has autotuned on a shared GPU, and must choose again.
    for choice in folder.rglob("*.best_config"):
        choice.unlink()
    return not has_first or len(firsts) == len(cases)


def print_firsts(firsts: dict[str, First]) -> None:
    header = ["layer", "from_torch, s", "first call, s", "extra memory, %"]
    print(Table(header, [[name, *map(figure, each)] for name, each in firsts.items()]).to_text())
    slowest = max(firsts, key=lambda name: firsts[name].calling)
    print(f"Longest first call: {slowest}, {firsts[slowest].calling:.2f} s (target: under {MOST_SECONDS})")
    if extra := {name: x.extra_percent for name, x in firsts.items() if x.extra_percent is not None}:
        name = max(extra, key=extra.__getitem__)
        print(f"Most extra memory: {name}, {extra[name]:.2f}% (target: under {MOST_EXTRA_PERCENT})")
    print(flush=True)


def measure(case: lk.Case, peers: Sequence[str], rounds: int) -> dict[str, Row]:
    """The rows that have a time, by impl. They are printed as they come."""
    run, seconds = timed(lambda: lk.sweep(cases=[case], peers=peers, rounds=rounds))
    rows = {row["impl"]: row for row in run.rows if is_timed(row)}
    times = ", ".join(f"{impl} {row['time_us']:.0f} µs" for impl, row in rows.items())
    print(f"{case.name}: {times}; checked and timed in {seconds:.1f} s")
    for row in run.rows:
        if remark := " ".join(filter(None, [row["detail"], row["warning"]])):
            print(f"  {row['impl']}, {row['status']}: {remark}")
    if reason := as_op(case.op).definition.why_no_kernel:
        print(f"  labkit has no kernel. {reason}")
    sys.stdout.flush()
    return rows


def print_speeds(measured: dict[str, dict[str, Row]], impls: Sequence[str]) -> None:
    percents = {
        impl: {name: rows[impl]["pct_of_copy"] for name, rows in measured.items() if impl in rows}
        for impl in impls
    }
    table = [[name, *(figure(percents[impl].get(name)) for impl in impls)] for name in measured]
    print(f"\n{Table(['% of copy speed', *impls], table).to_text()}\n")
    for impl, own in percents.items():
        if own:
            worst = min(own, key=own.__getitem__)
            print(
                f"{impl}: geometric mean {geometric_mean(own.values()):.1f} on {len(own)} of {len(measured)}"
                f" layers, worst {own[worst]:.1f} ({worst})"
            )
    rival = percents.get("torch.compile", {})
    if slower := {name: rival[name] / own for name, own in percents["labkit"].items() if name in rival}:
        name = max(slower, key=slower.__getitem__)
        print(f"labkit's time is at most {slower[name]:.3f} of torch.compile's ({name})")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("layers", nargs="*", default=["*"], help="names or patterns; by default all")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="first also gives memory")
    parser.add_argument("--peers", type=lk.names, default="torch, torch.compile, liger")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--largest", type=lk.parse, help="shrink each case to about this many elements")
    given = parser.parse_args()
    suite = lk.suite("layers", largest=given.largest)
    for pattern in given.layers:
        if not any(fnmatchcase(case.name, pattern) for case in suite):
            parser.error(f"no layer is called {pattern}. Choose from: {', '.join(x.name for x in suite)}")
    cases = [case for case in suite if any(fnmatchcase(case.name, pattern) for pattern in given.layers)]
    compilers = [name for name in given.peers if name in COMPILERS and "speed" in given.parts]
    print(lk.get_backend().describe()["device"], flush=True)

    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=folder, TORCHINDUCTOR_COMPILE_THREADS="1")
        is_ok = True
        if "first" in given.parts or compilers:
            is_ok = in_own_processes(cases, "first" in given.parts, compilers, Path(folder))
        if "speed" in given.parts:
            measured = {case.name: measure(case, given.peers, given.rounds) for case in cases}
            print_speeds(measured, ["labkit", *given.peers])
            is_ok &= all("labkit" in rows for rows in measured.values())
    return not is_ok


if __name__ == "__main__":
    sys.exit(main())
