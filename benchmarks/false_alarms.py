"""Does ulp="auto" pass kernels that are known to be good? And how long do a check and a sweep take?

python benchmarks/false_alarms.py pytorch liger --jobs 14
python benchmarks/false_alarms.py --times
"""

import argparse
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing import get_context
from time import perf_counter

import row_ops

import labkit as lk

DTYPES = ("float16", "bfloat16", "float32")


def impl_of(library, name):
    return lk.impl(getattr(row_ops, library)()[name], arrays="torch", name=f"{library} {name}")


def checked(library, name, dtype):
    verdict = lk.check(row_ops.OPS[name.partition(",")[0]], impl_of(library, name), dtypes=dtype)
    word = "passed" if verdict else "REJECTED"
    lines = [f"{library} {name} {dtype}: {word}, {verdict.passed} cases pass, bound used {verdict.used:.2f}"]
    if failures := verdict.failures:
        lines.append(f"  failed: {dict(Counter(failure.case.values for failure in failures))}")
        lines += [f"  hint: {hint}" for hint in verdict.hints]
        lines += [f"  {each.case.key}: {each}" for each in failures[:: -(-len(failures) // 4)]]
    return "\n".join(lines)


def times():
    def timed(label, work):
        start = perf_counter()
        result = work()
        print(f"{label}: {perf_counter() - start:.1f} s", flush=True)
        return result

    for name in ("softmax", "cross_entropy", "layer_norm_backward") * 2:  # the first also loads and compiles
        op, impl = row_ops.OPS[name], impl_of("pytorch", name)
        timed(f"check of {name}", lambda op=op, impl=impl: lk.check(op, impl, dtypes="float16"))
        run = timed(
            f"sweep of {name} at 4096x32000",
            lambda op=op, impl=impl: lk.sweep(op, impl, shapes="4096x32000", dtypes="float16"),
        )
        print(" ", *(run.rows[0][column] for column in ("status", "time_us", "method", "detail")))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("libraries", nargs="*", help="pytorch, liger")
    parser.add_argument("--only", default="", help="the kernels whose names start so")
    parser.add_argument("--jobs", type=int, default=4)
    parser.add_argument("--times", action="store_true")
    options = parser.parse_args()
    print(lk.get_backend().describe(), flush=True)
    with ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool:
        tasks = [(library, name) for library in options.libraries for name in getattr(row_ops, library)()]
        tasks = [task for task in tasks if task[1].startswith(options.only)]
        for done in as_completed([pool.submit(checked, *task, dtype) for task in tasks for dtype in DTYPES]):
            print(done.exception() or done.result(), flush=True)
    if options.times:
        times()
