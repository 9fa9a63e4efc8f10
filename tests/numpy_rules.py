"""What each op must give, from NumPy itself and the documented departures. It shares no code with labkit."""

import math

import ml_dtypes
import numpy as np

import labkit as lk

BF16 = np.dtype(ml_dtypes.bfloat16)
INTEGERS = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = [np.dtype("float16"), BF16, np.dtype("float32"), np.dtype("float64")]
REAL = [np.dtype(bool), *INTEGERS, *FLOATS]
ALL = [*REAL, np.dtype("complex64"), np.dtype("complex128")]

WITH_BFLOAT16 = {
    **dict.fromkeys(["bool", "int8", "uint8", "bfloat16"], BF16),
    **dict.fromkeys(["int16", "uint16", "float16", "float32"], np.dtype("float32")),
    **dict.fromkeys(["int32", "uint32", "int64", "uint64", "float64"], np.dtype("float64")),
    "complex64": np.dtype("complex64"),
    "complex128": np.dtype("complex128"),
}
REDUCTIONS = ["sum", "mean", "max", "min", "argmax", "argmin", "any", "all"]
ROW_OPS = ["softmax", "log_softmax", "rms_norm", "layer_norm", "cross_entropy"]
COMPARISONS = ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]
BINARY = ["add", "subtract", "multiply", "divide", "power", "maximum", "minimum", *COMPARISONS]
BINARY += ["logical_and", "logical_or"]
REAL_FUNCTIONS = ["sqrt", "exp", "log", "tanh", "rsqrt", "log1p", "sigmoid", "erf"]
OF_LAYERS = ["silu", "sin", "cos", "round"]
ON_BITS = ["bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not", "left_shift", "right_shift"]
UNARY = ["abs", "negative", *REAL_FUNCTIONS, "logical_not", "isnan", "isfinite"]
REAL_ONLY = {"power", "maximum", "minimum", *REAL_FUNCTIONS, *OF_LAYERS, *COMPARISONS[2:]}
BUDGETS = {
    "power": {"float16": 1, "bfloat16": 1, "float32": 4, "float64": 2},
    "exp": {"float16": 1, "bfloat16": 1, "float32": 2, "float64": 1},
    "log": {"float16": 1, "bfloat16": 1, "float32": 1, "float64": 1},
    "tanh": {"float16": 1, "bfloat16": 1, "float32": 2, "float64": 2},
    "rsqrt": {"float16": 1, "bfloat16": 1, "float32": 2, "float64": 1},
    "log1p": {"float16": 1, "bfloat16": 1, "float32": 1, "float64": 1},
    "sigmoid": {"float16": 1, "bfloat16": 1, "float32": 4, "float64": 4},
    "erf": {"float16": 1, "bfloat16": 1, "float32": 2, "float64": 3},
    "silu": {"float16": 1, "bfloat16": 1, "float32": 6, "float64": 6},
    "sin": {"float16": 1, "bfloat16": 1, "float32": 2, "float64": 2},
    "cos": {"float16": 1, "bfloat16": 1, "float32": 2, "float64": 2},
    "abs": {"complex64": 3, "complex128": 3},
    "multiply": {"complex64": 4, "complex128": 4},
    "divide": {"complex64": 4, "complex128": 4},
}


def plain(x):
    """bfloat16 as the float32 of the same value."""
    if getattr(x, "dtype", None) != BF16:
        return x
    return np.asarray(np.asarray(x).view("u2").astype("u4") << 16).view("f4")


def _rounded(x, digits, lowest_exponent):
    x = x.astype(np.longdouble)  # which holds every 64-bit integer
    exponent = np.maximum(np.frexp(x)[1], lowest_exponent) - digits
    return np.asarray(np.ldexp(np.rint(np.ldexp(x, -exponent)), exponent).astype("f4"))


@np.errstate(all="ignore")
def cast(x, dtype):
    x, dtype = np.asarray(plain(x)), np.dtype(dtype)
    if x.dtype.kind == "c" and dtype.kind not in "bc":
        x = x.real
    if dtype == BF16:
        return np.asarray(_rounded(x, 8, -125).view("u4") >> 16).astype("u2").view(BF16)
    if dtype == np.float16:
        return _rounded(x, 11, -13).astype(dtype)
    if x.dtype.kind == "f" and dtype.kind in "iu":
        limits = np.iinfo(dtype)
        x = np.clip(
            np.nan_to_num(x.astype(np.longdouble)), np.longdouble(limits.min), np.longdouble(limits.max)
        )
    return np.asarray(x).astype(dtype)


def promoted(*operands):
    others = [x for x in operands if getattr(x, "dtype", None) != BF16]
    if len(others) == len(operands):
        return np.result_type(*operands)
    if not others:
        return BF16
    if hasattr(others[0], "dtype"):
        return WITH_BFLOAT16[others[0].dtype.name]
    return np.dtype("complex64") if isinstance(others[0], complex) else BF16


def _integer_power(x, y):
    truncated = np.where((x == 1) | (x == -1), np.where(y % 2 == 1, x, 1), 0)
    return np.where(y < 0, truncated, np.power(x, np.maximum(y, 0))).astype(x.dtype)


def _like_sqrt(function):
    return lambda x: np.asarray(function(np.asarray(x, np.longdouble))).astype(np.sqrt(x).dtype)


_NOT_IN_NUMPY = {
    "rsqrt": _like_sqrt(lambda x: np.reciprocal(np.sqrt(x))),
    "sigmoid": _like_sqrt(lambda x: np.exp(-np.logaddexp(0, -x))),
    "silu": _like_sqrt(lambda x: x * np.exp(-np.logaddexp(0, -x))),
    "erf": _like_sqrt(np.vectorize(math.erf, [float])),
}


@np.errstate(all="ignore")
def expected(name, *operands):
    """The result of a unary or binary op, and its budget in ULP."""
    function, dtype = _NOT_IN_NUMPY.get(name) or getattr(np, name), promoted(*operands)
    if dtype == BF16:
        operands = [cast(x, BF16) for x in operands]
    operands = [plain(x) for x in operands]
    if name == "power" and dtype.kind in "biu":
        dtype = np.result_type(dtype, np.int8) if dtype.kind == "b" else dtype
        return _integer_power(*(np.asarray(x, dtype) for x in operands)), 0
    if name.startswith("logical"):
        operands = [cast(x, dtype) if dtype.kind in "fc" else x for x in operands]
    result = np.asarray(function(*operands))
    if result.dtype == bool:
        return result, 0
    stored = BF16 if dtype == BF16 else result.dtype
    computed = dtype if dtype.kind == "c" else result.dtype
    operands = [cast(x, computed) for x in np.broadcast_arrays(*map(np.asarray, operands))]
    if budget := BUDGETS.get(name, {}).get((computed if computed.kind == "c" else stored).name, 0):
        wide = np.clongdouble if computed.kind == "c" else np.longdouble
        result = function(*(x.astype(wide) for x in operands))
        if name == "power":  # glibc's powl is wrong at -inf ** -2^63
            result = np.where(np.isinf(operands[0]) & (operands[1].astype(wide) == -(2.0**63)), 0, result)
    if name in ("maximum", "minimum") and computed.kind == "f":  # NumPy picks either zero
        x, y = operands
        result = np.where((x == 0) & (y == 0), x + y if name == "maximum" else -(-x - y), result)
    return cast(result, stored), budget


def assert_within(got, wanted, budget):
    """As assert_close, but a result may overflow within its budget."""
    if not budget:
        return lk.assert_close(got, wanted)
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    assert lk.ulp_distance(got, wanted).max(initial=0) <= budget


def random_values(seed, count, dtype):
    """Ties, extremes and arbitrary bits. Complex numbers stay finite, as only those are promised."""
    rng = np.random.default_rng(seed)
    if dtype.kind == "b":
        return rng.random(count) < 0.5
    if dtype.kind == "c":
        parts = np.where(
            rng.random((2, count)) < 0.5, rng.integers(1, 3, (2, count)), rng.normal(0, 9, (2, count))
        )
        return (parts[0] + 1j * parts[1]).astype(dtype)
    anything = rng.integers(0, 256, count * dtype.itemsize, np.uint8).view(dtype).copy()
    if dtype.kind in "iu":
        pools = [
            rng.integers(-3, 6, count).astype(dtype),
            np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype),
        ]
    else:
        anything[np.isnan(plain(anything))] = cast(np.nan, dtype)  # no signalling NaNs
        special = [0.0, -0.0, 0.5, 1, -1, 2, -3, np.inf, -np.inf, np.nan]
        pools = [cast(rng.normal(0, 3, count), dtype), cast(special, dtype)]
    for pool in pools if count else ():
        chosen = rng.random(count) < 0.4
        anything[chosen] = rng.choice(pool, chosen.sum())
    return anything
