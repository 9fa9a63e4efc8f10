"""What can be learnt about an impl without calling it."""

import functools
import inspect
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from labkit.cases.case import ArraySpec, Case
from labkit.graph.op import Op, is_builtin

Impl = Callable[..., Any]


class Unsupported(Exception):
    """A peer has no way to run this case. It is left out, which is neither a pass nor a failure."""


class dense_only:
    """Marks an impl that takes only C-contiguous arrays of one shape and dtype, at any address.

    The other cases are left out, counted and shown. It wraps a function, or decorates one.
    """

    def __init__(self, impl: Impl) -> None:
        functools.update_wrapper(self, impl, updated=())
        self._impl = impl

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self._impl(*args, **keywords)


def name_of(impl: Impl) -> str:
    if isinstance(impl, Op) and is_builtin(impl):
        return "labkit"
    if isinstance(impl, functools.partial):
        return name_of(impl.func)
    name = str(getattr(impl, "__name__", type(impl).__name__))
    if _is_ufunc(impl):
        return f"{type(inspect.unwrap(impl)).__module__.partition('.')[0]}.{name.removeprefix('cupy_')}"
    return "impl" if name == "<lambda>" else name


def spelling_of(impl: Impl, otherwise: str) -> str:
    """How a call to `check` most likely wrote it."""
    if isinstance(impl, Op) and is_builtin(impl):
        return f"lk.{impl.name}"
    name = name_of(impl)
    is_own_name = hasattr(impl, "__name__") and name.replace(".", "_").isidentifier()
    return name if is_own_name else otherwise


def _is_ufunc(impl: Impl) -> bool:
    return type(inspect.unwrap(impl)).__name__ == "ufunc"  # NumPy's and CuPy's


def _parameters(impl: Impl) -> dict[str, inspect.Parameter]:
    if _is_ufunc(impl):
        return {"out": inspect.Parameter("out", inspect.Parameter.KEYWORD_ONLY, default=None)}
    try:
        return dict(inspect.signature(impl).parameters)
    except (TypeError, ValueError):
        return {}


def takes_out(impl: Impl) -> bool:
    return "out" in _parameters(impl)


def needs_out(impl: Impl) -> bool:
    return takes_out(impl) and _parameters(impl)["out"].default is inspect.Parameter.empty


def _accepts(impl: Impl, name: str) -> bool:
    return any(p.name == name or p.kind == p.VAR_KEYWORD for p in _parameters(impl).values())


def fitted(op: Op, impl: Impl, case: Case) -> Case:
    """The same call, with the op's defaults left out if the impl lacks them, and given if it needs them."""
    args, keywords = op.signature.arrange(case.operands, case.params)
    required = [p.name for p in list(_parameters(impl).values())[len(args) :] if p.default is p.empty]
    params = dict(case.params)
    for name, default in op.signature.param_defaults.items():
        if name in required:
            params.setdefault(name, default)
        elif name in keywords and repr(keywords[name]) == repr(default) and not _accepts(impl, name):
            del params[name]
    return case if params.keys() == case.params.keys() else replace(case, params=params)


def reason_to_leave_out(op: Op, impl: Impl, case: Case, asked: Collection[str] = ()) -> str:
    """Why the impl cannot be given this case, or "". The user's own arguments, `asked`, always go."""
    for name in op.signature.arrange(case.operands, case.params)[1]:
        if name not in asked and not _accepts(impl, name):
            return f"it takes no `{name}`"
    if case.out != "dense" and not takes_out(impl):
        return "it takes no `out`"
    return "it takes dense arrays only" if isinstance(impl, dense_only) and not _is_dense(op, case) else ""


def _is_dense(op: Op, case: Case) -> bool:
    inputs = [spec for spec in op.signature.inputs if spec.name not in case.params]
    roles = zip(case.operands, inputs, strict=False)
    return (
        all(isinstance(x, ArraySpec) == (spec.role != "fill") for x, spec in roles)
        and all(x.as_layout().is_dense for x in case.arrays)
        and case.out.startswith(("dense", "offset"))
        and (op.body is None or len({x.shape for x in case.arrays}) == 1)
        and case.name != "mixed dtypes"
    )
