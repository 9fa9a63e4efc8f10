"""Broadcast arithmetic, and abs."""

from functools import partial
from pathlib import Path

import numpy as np

from labkit.dtypes import ALL, BOOL, FLOAT64, INT8, DType, kind, real_part
from labkit.engine.headers import read
from labkit.graph.declare import elementwise

_HERE = Path(__file__).parent
_declare = partial(elementwise, dtypes="all", header=read(_HERE / "arithmetic.cuh"))
_NUMBERS = [dtype for dtype in ALL if dtype != BOOL]  # NumPy does not subtract or negate bools


def _power(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    if x.dtype.kind != "f":
        # NumPy refuses negative exponents. Truncated, only the powers of 1 and -1 are not zero.
        return np.where(
            y >= 0, np.power(x, np.maximum(y, 0)), np.where(np.abs(x) == 1, np.power(x, y & 1), 0)
        )
    # At -0 and -inf the sign counts only with an odd exponent. NumPy takes a scalar 0.5 as a square root,
    # which keeps it, and glibc's long double power gives inf for -inf ** -2^63.
    base = np.where(((y == 0.5) | (y == -(2.0**63))) & ((x == 0) | np.isinf(x)), np.abs(x), x)
    return np.where((x == 1) | (y == 0), 1, np.power(base, y))


def _true_division(dtype: DType) -> DType:
    return FLOAT64 if kind(dtype) in "biu" else dtype


add = _declare("add", "sum<Stored>(x, y)", inputs="x y", reference=np.add)
subtract = _declare(
    "subtract", "difference<Stored>(x, y)", inputs="x y", reference=np.subtract, dtypes=_NUMBERS
)
multiply = _declare(
    "multiply", "product<Stored>(x, y)", inputs="x y", reference=np.multiply, ulp={"complex": 4}
)
divide = _declare(
    "divide",
    "quotient<Stored>(x, y)",
    inputs="x y",
    reference=np.divide,
    promote=_true_division,
    ulp={"complex": 4},
)
power = _declare(
    "power",
    "raise<Stored>(x, y)",
    inputs="x y:exponent",
    reference=_power,
    dtypes="real",
    promote=lambda dtype: INT8 if dtype == BOOL else dtype,
    ulp={"float16 bfloat16": 1, "float32": 4, "float64": 2},
    header=read(_HERE / "power.cuh"),
)
negative = _declare("negative", "-wrapping(x)", inputs="x", reference=np.negative, dtypes=_NUMBERS)
abs = _declare("abs", "magnitude(x)", inputs="x", reference=np.abs, out_dtype=real_part, ulp={"complex": 3})
