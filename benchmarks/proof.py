"""The long checks of the built-ins. Prints Markdown, and exits with 1 if any fails; needs a GPU.

python benchmarks/proof.py [dtypes] [pairs] [huge] [sanitizer] [time]
"""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import product
from time import perf_counter

import labkit as lk
from labkit.cases.maker import CaseMaker
from labkit.checks.check import generate
from labkit.dtypes import ALL_BUT_FP8
from labkit.impls.impl import as_impl
from labkit.ops import BUILTINS
from labkit.reference.oracle import Oracle
from labkit.reference.sampling import find_repetition
from labkit.spec.signature import ARITHMETIC

# An op of each family, and the dtype in which it is tried past 2^32 elements.
FAMILIES = {
    "masked_fill": "float16",
    "abs": "float16",
    "less": "int8",
    "add": "float16",
    "one_hot": "float16",
}
REDUCING = [name for name, op in BUILTINS.items() if op.contract({}).by_rows]
ELEMENTWISE = [name for name in BUILTINS if name not in REDUCING]
HALVES = ("float16", "bfloat16")
# One of each access mode and each walk, for a given dtype.
PATHS = (
    *("[5003]", "[5003] offset", "[5003] reversed", "[1]"),
    *("[259x2051] cropped", "[259x136] cropped", "[700x3] cropped", "[136]", "[259x1]"),
    *("[264x272] transposed", "[259x203] transposed", "[70x1031] transposed", "[5x3x33x35] permuted:0,2,3,1"),
)


# Short rows, rows in registers, in shared memory and in a cluster's, split rows; the same down columns.
ROWS = ("[999x49]", "[99x197] offset", "[9x4096]", "[300x20011]", "[2x128256]", "[3x70001] offset")
COLUMNS = ("[21x520]", "[197x1031]", "[4099x64]", "[40000x3]", "[3x1031]", "[999x131]")
# Enough rows to be transposed in a cluster's shared memory, on their way to a transposed `out`.
TRANSPOSED = "[2001x571]"


def timed(function, *args, **keywords):
    start = perf_counter()
    return function(*args, **keywords), perf_counter() - start


def word(ok):
    return "passed" if ok else "FAILED"


def _record(name):
    """Layouts do not depend on the op, so most ops take only the cases that try values."""
    if name in FAMILIES:
        return lk.check(name, backend="cuda").record()
    op = BUILTINS[name]
    targets = [{"dtype": dtype} for dtype in ALL_BUT_FP8] if name == "astype" else [{}]
    cases = [
        CaseMaker(op.contract(params), params).make([(65_539,)], [dtype], values=values)
        for dtype, params, values in product(op.dtypes, targets, ("special", "wide"))
    ]
    return lk.check(name, cases=cases, backend="cuda").record()


def dtypes():
    print("## Every dtype\n\n| Op | Cases | Skipped | Max ULP | Verdict |\n|---|--:|--:|--:|---|")
    with ProcessPoolExecutor(8, mp_context=multiprocessing.get_context("spawn")) as pool:
        for each in pool.map(_record, ELEMENTWISE):
            counts = f"{each['passed']:,} | {each['left_out']} | {each['max_ulp']}"
            print(f"| {each['op']} | {counts} | {word(each['ok'])} |")
            yield each["ok"], each["text"]


def pairs():
    print("## Every 16-bit input\n\n| Op | Dtype | Inputs | Not exact | Max ULP | Seconds | Verdict |")
    print("|---|---|--:|--:|--:|--:|---|")
    for op in map(BUILTINS.get, ELEMENTWISE):
        inputs = op.definition.signature.inputs
        numbers_only = len(inputs) <= 2 and all(x.role in ARITHMETIC for x in inputs)
        for dtype in HALVES if numbers_only and "float16" in op.dtypes else ():
            survey, seconds = timed(lk.check_exhaustive, op, dtype=dtype, backend="cuda")
            counts = f"{survey.inputs:,} | {survey.histogram[1:].sum():,} | {survey.max_ulp}"
            print(f"| {op.name} | {dtype} | {counts} | {seconds:.1f} | {word(survey.ok)} |")
            yield survey.ok, str(survey)


def huge():
    print("## Past 2^31 and 2^32 elements\n\n| Op | Dtype | Huge cases | Skipped | Verdict |")
    print("|---|---|--:|--:|---|")
    for name, dtype in FAMILIES.items():
        verdict = lk.check(name, dtypes=dtype, huge=True)
        count = sum(each.case.name == "huge" and not each.left_out for each in verdict.outcomes)
        print(f"| {name} | {dtype} | {count} | {verdict.left_out.total()} | {word(verdict.ok)} |")
        yield verdict.ok, str(verdict)


def sanitizer():
    def paths(dtype):
        shapes = {"[1]": "[5003]", "[136]": "[259x136]", "[259x1]": "[259x136]"}
        firsts = [shapes.get(path, path.split()[0]) for path in PATHS]
        cases = [lk.Case(f"{dtype}{first}; {dtype}{path}") for first, path in zip(firsts, PATHS, strict=True)]
        cases += [lk.Case(f"{dtype}[700x1]; {dtype}[{columns}]") for columns in (3, 512, 1031)]
        return cases + [lk.Case(f"{dtype}[5003]; {dtype}[5003]", out=out) for out in ("offset", "strided")]

    wide_indices = partial(lk.less, tuning=lk.Tuning(index_bits=64))
    hot = [
        lk.Case("int64[1031]", {"depth": depth, "dtype": dtype, "axis": axis}, values="wide")
        for depth in (1, 3, 21, 1000)
        for dtype, axis in (("uint8", -1), ("float32", -1), ("float64", -1), ("float16", 0))
    ]
    runs = {f"less, {dtype}": (lk.less, None, paths(dtype)) for dtype in ("uint8", "float16", "float64")}
    runs |= {f"add, {dtype}": (lk.add, None, paths(dtype)) for dtype in ("uint8", "float32", "complex128")}
    runs |= {
        "less, 64-bit indices": (lk.less, wide_indices, paths("int16")),
        "one_hot": (lk.one_hot, None, hot),
    }
    with ThreadPoolExecutor() as pool:
        verdicts = list(pool.map(lambda run: lk.check(*run[:2], cases=run[2], sanitize=True), runs.values()))
    print("## memcheck and racecheck\n\n| Kernels | Cases | Verdict |\n|---|--:|---|")
    for name, verdict in zip(runs, verdicts, strict=True):
        print(f"| {name} | {verdict.passed} | {word(verdict.ok)} |")
    return [(verdict.ok, str(verdict)) for verdict in verdicts]


def _huge_rows(name):
    op = BUILTINS[name]
    cases = [
        case for case in generate(op, as_impl(op), "bfloat16", None, 0, huge=True)[0] if case.name == "huge"
    ]
    # Only rows that repeat leave NumPy little enough to do.
    oracles = (Oracle(op, case) for case in cases)
    chosen = [each.case for each in oracles if each.call.nbytes < 20 << 30 and find_repetition(each)]
    return lk.check(op, cases=chosen).record()


def _sanitized_rows(name):
    maker = CaseMaker(BUILTINS[name].contract({}), {})
    paths = [(text, -1) for text in (*ROWS, TRANSPOSED)]
    if maker.contract.parameters.axis:
        paths += [(text, 0) for text in COLUMNS]
    cases = []
    for text, axis in paths:
        (x,) = lk.Case(f"float16{text}").arrays
        case = maker.make([x.shape], [x.dtype], values="signed")
        params = {"axis": axis} if maker.contract.parameters.axis else {}
        out = "transposed" if text == TRANSPOSED else "dense"
        cases.append(replace(case, operands=[x, *case.operands[1:]], params=params, out=out))
    return lk.check(name, cases=cases, sanitize=True).record()


def rows():
    print(
        "## Reductions and row ops\n\n| Op | Huge cases | Under the sanitizer | Verdict |\n|---|--:|--:|---|"
    )
    pool = partial(ProcessPoolExecutor, mp_context=multiprocessing.get_context("spawn"))
    with pool(2) as few, pool(7) as many:  # a huge case takes up to a quarter of the memory
        both = zip(few.map(_huge_rows, REDUCING), many.map(_sanitized_rows, REDUCING), strict=True)
        for large, sanitized in both:
            verdict = word(large["ok"] and sanitized["ok"])
            print(f"| {large['op']} | {large['passed']} | {sanitized['passed']} | {verdict} |", flush=True)
            yield from ((each["ok"], each["text"]) for each in (large, sanitized))


def time():
    print("## One `check`, once compiled\n\n| Op | Dtype | Cases | Seconds |\n|---|---|--:|--:|")
    chosen = [("add", "float16"), ("less", "int64"), ("masked_fill", "bfloat16"), ("one_hot", "int64")]
    for name, dtype in [*chosen, ("power", "float32"), ("power", "float64"), ("divide", "complex128")]:
        lk.check(name, dtypes=dtype, backend="cuda")
        verdict, seconds = timed(lk.check, name, dtypes=dtype, backend="cuda")
        print(f"| {name} | {dtype} | {verdict.passed} | {seconds:.2f} |")
        yield verdict.ok, str(verdict)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (dtypes, pairs, huge, sanitizer, rows, time)}
    print(f"# The built-ins, checked on {lk.get_backend('cuda').describe()['device']}")
    failures = []
    for name in sys.argv[1:] or parts:
        print(flush=True)
        failures += [text for ok, text in parts[name]() if not ok]
    sys.exit("\n\n".join(failures) or None)
