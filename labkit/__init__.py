"""A notebook-driven lab for GPU kernels: prove them right, time them honestly, paste the table."""

from importlib import import_module
from typing import Any

from labkit.backends.base import Launch
from labkit.engine.tuning import Tuning
from labkit.errors import BackendError, CompileError, LaunchError, TraceError
from labkit.ops.arithmetic import abs, add, divide, multiply, negative, power, subtract
from labkit.ops.comparisons import (
    equal,
    greater,
    greater_equal,
    isfinite,
    isnan,
    less,
    less_equal,
    logical_and,
    logical_not,
    logical_or,
    not_equal,
)
from labkit.ops.declare import declare, elementwise, fuse
from labkit.ops.functions import exp, log, maximum, minimum, sqrt, tanh
from labkit.ops.one_hot import one_hot
from labkit.ops.op import Op
from labkit.ops.selection import astype, full_like, masked_fill, where
from labkit.ops.traced import positions

__version__ = "0.1.0"

# Loaded at first use, so that a program that only calls ops never pays for pandas or matplotlib.
_LAZY = {
    "Case": "cases.case",
    "parse": "cases.spelling:parse_value",
    "assert_close": "checks.ulp",
    "ulp_distance": "checks.ulp",
    "check": "checks.check",
    "check_exhaustive": "checks.exhaustive",
    "dense_only": "checks.impl",
    "Verdict": "checks.verdict",
    "Kernel": "raw.kernel",
    "Peer": "bench.peers",
    "suite": "bench.suites",
    "sweep": "bench.sweep",
    "tune": "bench.tune",
    "Run": "bench.results",
    "load": "bench.results",
    "compare": "bench.compare",
    "Comparison": "bench.compare",
    "load_ipython_extension": "magic",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'labkit' has no attribute {name!r}")
    module, _, original = _LAZY[name].partition(":")
    globals()[name] = getattr(import_module(f"labkit.{module}"), original or name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
