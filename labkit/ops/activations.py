"""sigmoid, silu and gelu. Their derivatives take a `form`, as exp's does."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from labkit.api.declare import elementwise, fuse, redefined
from labkit.api.op import Op
from labkit.engine.headers import read
from labkit.errors import unknown_name
from labkit.ops.functions import Form, as_float, as_it_is, exp
from labkit.trace.nodes import Traced

_LINEAR, _CUBIC = math.sqrt(8 / math.pi), 0.044715  # of gelu's approximation
_GELU_ULP = {"float16 bfloat16": 1, "float32": 12, "float64": 32}


def _logistic(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def _tanh_gate_reference(x: np.ndarray) -> np.ndarray:
    """Its constants have all the digits of x, which may be a long double."""
    number = x.dtype.type
    return _logistic(np.sqrt(2 / np.arctan(number(1))) * (x + number(str(_CUBIC)) * x * x * x))


def _normal_cdf_reference(x: np.ndarray) -> np.ndarray:
    """1 + erf would cancel. math.erfc rounds its argument to a double, which its slope makes up for."""
    z = x * -np.sqrt(x.dtype.type(0.5))
    twice = np.frompyfunc(math.erfc, 1, 1)(z[None]).astype(x.dtype)[0]
    if x.dtype != np.float64:
        twice = twice * np.where((z > 0) & (z < 40), 1 - 2 * z * (z - z.astype(np.float64)), 1)
    return twice / 2


def _sigmoid_derivative(dy: Traced, x: Traced, form: Form = as_it_is) -> Traced:
    gate = form(sigmoid(x))
    return dy * (1 - gate) * gate


def _silu_derivative(dy: Traced, x: Traced, form: Form = as_it_is) -> Traced:
    gate = form(sigmoid(x))
    return dy * (gate * (1 + x * (1 - gate)))


def _tanh_gate_derivative(dy: Traced, x: Traced, form: Form = as_it_is) -> Traced:
    gate = form(_tanh_gate(x))
    return dy * (gate * (1 - gate)) * (_LINEAR + 3 * _LINEAR * _CUBIC * (x * x))


def _normal_cdf_derivative(dy: Traced, x: Traced, form: Form = as_it_is) -> Traced:
    return dy * (form(exp(-0.5 * x * x)) * (1 / math.sqrt(2 * math.pi)))


_declare = partial(elementwise, inputs="x", promote=as_float, header=read(Path(__file__).with_suffix(".cuh")))

sigmoid: Op = _declare(
    "sigmoid",
    "logistic<Stored>(x)",
    reference=_logistic,
    ulp={"float16 bfloat16": 1, "float32 float64": 4},
    derivative=_sigmoid_derivative,
)
silu = _declare(
    "silu",
    "logistic<Stored>(x, x)",
    reference=lambda x: x * _logistic(x),
    ulp={"float16 bfloat16": 1, "float32 float64": 6},
    derivative=_silu_derivative,
)
_tanh_gate: Op = _declare(
    "tanh_gate",
    "tanh_gate<Stored>(x, T(1))",
    reference=_tanh_gate_reference,
    ulp=_GELU_ULP,
    derivative=_tanh_gate_derivative,
)
_normal_cdf = _declare(
    "normal_cdf",
    "normal_cdf<Stored>(x, T(1))",
    reference=_normal_cdf_reference,
    ulp=_GELU_ULP,
    derivative=_normal_cdf_derivative,
)


def _gated(gate: Op, gate_derivative: Any) -> Op:
    """x times the gate, as one step."""
    return _declare(
        "gelu",
        f"{gate.name}<Stored>(x, x)",
        reference=lambda x: x * gate.reference(x),
        ulp=_GELU_ULP,
        derivative=lambda dy, x, form=as_it_is: dy * (form(gate(x)) + gate_derivative(x, x, form)),
    )


_GELUS = {
    "none": _gated(_normal_cdf, _normal_cdf_derivative),
    "tanh": _gated(_tanh_gate, _tanh_gate_derivative),
}


def _gelu(x: Traced, approximate: str = "none") -> Traced:
    """x times the standard normal distribution function of x. Integers give a float.

    The negative tail keeps its relative accuracy down to the subnormals. -inf gives NaN, as in PyTorch.
    """
    if not isinstance(approximate, str) or approximate not in _GELUS:
        raise unknown_name("approximate", approximate, _GELUS)
    return _GELUS[approximate](x)


def _gelu_reference(x: Any, approximate: str = "none") -> np.ndarray:
    is_float = hasattr(x, "dtype") and x.dtype.kind == "f"
    return _GELUS[approximate].reference(x if is_float else np.asarray(x, np.longdouble))


_chain = fuse(_gelu, name="gelu", inputs="x", reference=_gelu_reference, ulp=_GELU_ULP)
gelu = redefined(
    _chain,
    dtypes=sigmoid.dtypes,
    parameters=replace(_chain.definition.parameters, varied=[{"approximate": "tanh"}]),
    pointwise=True,
)
