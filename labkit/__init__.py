"""A notebook-driven lab for GPU kernels: prove them right, time them honestly, paste the table."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# The public names, by module. Each loads at first use: a program that calls ops never pays for pandas.
_PUBLIC = {
    "errors": "BackendError CompileError LaunchError TraceError",
    "backends": "get_backend",
    "backends.base": "Launch",
    "engine.elementwise.tuning": "Tuning",
    "graph.op": "Op",
    "graph.declare": "declare elementwise fuse",
    "graph.nodes": "positions",
    "ops.arithmetic": "abs add divide multiply negative power subtract",
    "ops.comparisons": "equal not_equal less less_equal greater greater_equal "
    "logical_and logical_or logical_not isnan isfinite",
    "ops.functions": "exp log maximum minimum sqrt tanh",
    "ops.selection": "astype full_like masked_fill where",
    "ops.one_hot": "one_hot",
    "raw.kernel": "Kernel",
    "cases.case": "Case",
    "cases.spelling": "names parse",
    "checks.ulp": "assert_close ulp_distance",
    "checks.impl": "dense_only",
    "checks.check": "check",
    "checks.exhaustive": "check_exhaustive",
    "checks.verdict": "Verdict",
    "bench.peers": "Peer",
    "cases.suites": "suite",
    "bench.sweep": "sweep",
    "bench.tune": "tune",
    "runs.results": "Run load",
    "runs.compare": "Comparison compare",
    "magic": "load_ipython_extension",
}
_MODULE_OF = {name: module for module, names in _PUBLIC.items() for name in names.split()}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'labkit' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"labkit.{_MODULE_OF[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
