"""Real functions."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from labkit.api.declare import elementwise
from labkit.api.op import Op
from labkit.dtypes import BOOL, FLOAT16, DType, kind
from labkit.engine.headers import read
from labkit.trace.nodes import Traced

# What a derivative passes its costly steps through. A kernel made from PyTorch gives one that cheapens them.
Form = Callable[[Traced], Traced]


def as_it_is(step: Traced) -> Traced:
    return step


def as_float(dtype: DType) -> DType:
    """The narrowest float that holds an integer dtype, as in NumPy."""
    return np.promote_types(dtype, FLOAT16) if kind(dtype) in "biu" else dtype


def _erf(x: np.ndarray) -> np.ndarray:
    """NumPy has none."""
    return np.frompyfunc(math.erf, 1, 1)(x[None]).astype(x.dtype)[0]


def _squared(x: Traced) -> Traced:
    return x * x


_function = partial(
    elementwise, inputs="x", promote=as_float, header=read(Path(__file__).with_suffix(".cuh"))
)

sqrt: Op = _function("sqrt", "sqrt(x)", reference=np.sqrt, derivative=lambda dy, x: dy / (2 * sqrt(x)))
exp: Op = _function(
    "exp",
    "exponential<Stored>(x)",
    reference=np.exp,
    ulp={"float16 bfloat16 float64": 1, "float32": 2},
    derivative=lambda dy, x, form=as_it_is: dy * form(exp(x)),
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
erf = _function(
    "erf",
    "erf(x)",
    reference=_erf,
    ulp={"float16 bfloat16": 1, "float32": 2, "float64": 3},  # the reference has no more digits than a double
    derivative=lambda dy, x: dy * (2 / math.sqrt(math.pi)) * exp(-x * x),
)
_wave = partial(_function, ulp={"float16 bfloat16": 1, "float32 float64": 2})
sin: Op = _wave("sin", "sin(x)", reference=np.sin, derivative=lambda dy, x: dy * cos(x))
cos: Op = _wave("cos", "cos(x)", reference=np.cos, derivative=lambda dy, x: dy * -sin(x))
round = _function(
    "round",
    "nearest_whole(x)",
    reference=np.round,
    promote=lambda dtype: FLOAT16 if dtype == BOOL else dtype,
    derivative=lambda dy, x: None,
)
