"""Real functions."""

import math
from functools import partial
from pathlib import Path

import numpy as np

from labkit.api.declare import elementwise
from labkit.api.op import Op
from labkit.dtypes import FLOAT16, DType, kind
from labkit.engine.headers import read
from labkit.ops.selection import where
from labkit.trace.nodes import Traced


def _as_float(dtype: DType) -> DType:
    """The narrowest float that holds an integer dtype, as in NumPy."""
    return np.promote_types(dtype, FLOAT16) if kind(dtype) in "biu" else dtype


def _is_above(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """NumPy's own maximum picks either zero, by the processor."""
    return (x > y) | ((x == y) & np.signbit(y))


def _erf(x: np.ndarray) -> np.ndarray:
    """NumPy has none."""
    return np.frompyfunc(math.erf, 1, 1)(x[None]).astype(x.dtype)[0]


def _to_the_chosen(dy: Traced, x: Traced, y: Traced) -> tuple[Traced, Traced]:
    """The maximum's derivative. As in PyTorch, equals get half each."""
    share = where(x == y, dy * 0.5, dy)
    return where(x < y, 0, share), where(x > y, 0, share)


def _squared(x: Traced) -> Traced:
    return x * x


_declare = partial(elementwise, header=read(Path(__file__).with_suffix(".cuh")))
_function = partial(_declare, inputs="x", promote=_as_float)

maximum = _declare(
    "maximum",
    "x != x || is_above(x, y) ? x : y",
    inputs="x y",
    reference=lambda x, y: np.where(np.isnan(x) | _is_above(x, y), x, y),
    derivative=_to_the_chosen,
)
minimum = _declare(
    "minimum",
    "x != x || is_above(y, x) ? x : y",
    inputs="x y",
    reference=lambda x, y: np.where(np.isnan(x) | _is_above(y, x), x, y),
    derivative=lambda dy, x, y: _to_the_chosen(dy, y, x),
)
sqrt: Op = _function("sqrt", "sqrt(x)", reference=np.sqrt, derivative=lambda dy, x: dy / (2 * sqrt(x)))
exp: Op = _function(
    "exp",
    "exp(x)",
    reference=np.exp,
    ulp={"float16 bfloat16 float64": 1, "float32": 2},
    derivative=lambda dy, x: dy * exp(x),
)
log = _function("log", "log(x)", reference=np.log, ulp=1, derivative=lambda dy, x: dy / x)
tanh: Op = _function(
    "tanh",
    "hyperbolic_tangent<Stored>(x)",
    reference=np.tanh,
    ulp={"float16 bfloat16": 1, "float32 float64": 2},
    derivative=lambda dy, x: dy * (1 - _squared(tanh(x))),
)
rsqrt: Op = _function(
    "rsqrt",
    "rsqrt(x)",
    reference=lambda x: 1 / np.sqrt(x),
    ulp={"float16 bfloat16 float64": 1, "float32": 2},
    derivative=lambda dy, x: -0.5 * dy * _squared(rsqrt(x)) * rsqrt(x),
)
log1p = _function("log1p", "log1p(x)", reference=np.log1p, ulp=1, derivative=lambda dy, x: dy / (1 + x))
sigmoid: Op = _function(
    "sigmoid",
    "logistic(x)",
    reference=lambda x: 1 / (1 + np.exp(-x)),
    ulp={"float16 bfloat16": 1, "float32 float64": 4},
    derivative=lambda dy, x: dy * (1 - sigmoid(x)) * sigmoid(x),
)
erf = _function(
    "erf",
    "erf(x)",
    reference=_erf,
    ulp={"float16 bfloat16": 1, "float32": 2, "float64": 3},  # the reference has no more digits than a double
    derivative=lambda dy, x: dy * (2 / math.sqrt(math.pi)) * exp(-x * x),
)
