"""Impl: a callable, and all that is known of how to call it. `as_impl` makes one at each entry point."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, update_wrapper
from typing import Any

from labkit.backends.base import Array
from labkit.cases.case import Case
from labkit.errors import Unsupported, unknown_name
from labkit.frameworks import ADAPTERS, adapter_of, adopt, is_installed
from labkit.frameworks.base import Adapter
from labkit.graph.contract import Call, Contract
from labkit.graph.op import Op

_OPTIONAL_OUT = inspect.Parameter("out", inspect.Parameter.KEYWORD_ONLY, default=None)


@dataclass(frozen=True, eq=False, repr=False)
class Impl:
    """A function that takes an op's arguments, with how it is to be called."""

    function: Callable[..., Any]
    name: str
    library: str | None = None  # whose arrays it takes. None: the back end's own
    dense: bool = False  # it takes only C-contiguous arrays of one shape and dtype
    baseline: bool = False  # another library's, timed for comparison

    def __post_init__(self) -> None:
        # Like functools.wraps, which would also copy another Impl's fields.
        vars(self).update(__name__=self.name, __doc__=self.function.__doc__, __signature__=self._signature())

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self.function(*args, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        return Impl, (self.function, self.name, self.library, self.dense, self.baseline)

    def __repr__(self) -> str:
        return f"<Impl {self.name}>"

    def _signature(self) -> inspect.Signature:
        try:
            parameters = list(inspect.signature(self.function).parameters.values())
        except (TypeError, ValueError):  # compiled code
            parameters = []
        if _is_ufunc(self.function):
            parameters = [_OPTIONAL_OUT]
        return inspect.Signature([p for p in parameters if not (self.baseline and p.name == "out")])

    @cached_property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self).parameters

    @cached_property
    def adapter(self) -> Adapter:
        if self.library and not is_installed(self.library):
            raise Unsupported(f"{self.library} is not installed")
        return (ADAPTERS[self.library] if self.library else Adapter)(self.function)

    @property
    def takes_out(self) -> bool:
        return "out" in self._parameters

    @property
    def needs_out(self) -> bool:
        return self.takes_out and self._parameters["out"].default is inspect.Parameter.empty

    @property
    def is_thread_safe(self) -> bool:
        return isinstance(self.function, Op)

    def spelling(self, otherwise: str) -> str:
        """How a call to `check` most likely wrote it."""
        if isinstance(self.function, Op) and self.function.is_builtin:
            return f"lk.{self.function.name}"
        is_own_name = hasattr(self.function, "__name__") and self.name.replace(".", "_").isidentifier()
        return self.name if is_own_name else otherwise

    def result(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """Call it on the back end's arrays. What it returns comes back as those too."""
        try:
            result = self.adapter.bind(args, keywords)()
            adapter_of(result).wait(result)
            return tuple(map(adopt, result)) if isinstance(result, tuple) else adopt(result)
        except Exception as error:
            if not self.baseline or isinstance(error, MemoryError | Unsupported):
                raise
            cause = f"{type(error).__name__}: {str(error).strip()[:200]}"
            raise Unsupported(f"{self.library} raises {cause}") from error

    def fitted(self, contract: Contract, case: Case) -> Case:
        """The same call, without the op's defaults that the impl lacks, and with those that it needs."""
        args, keywords = contract.signature.arrange(case.operands, case.params)
        required = [p.name for p in list(self._parameters.values())[len(args) :] if p.default is p.empty]
        params = dict(case.params)
        for name, default in contract.signature.param_defaults.items():
            if name in required:
                params.setdefault(name, default)
            elif name in keywords and repr(keywords[name]) == repr(default) and not self._accepts(name):
                del params[name]
        return case if params.keys() == case.params.keys() else replace(case, params=params)

    def reason_to_leave_out(self, contract: Contract, case: Case, call: Call, asked: Collection[str]) -> str:
        """Why it cannot be given this case, or "". The user's own arguments, `asked`, always go."""
        for name in contract.signature.arrange(case.operands, self.fitted(contract, case).params)[1]:
            if name not in asked and not self._accepts(name):
                return f"it takes no `{name}`"
        if case.out != "dense" and not self.takes_out:
            return "it takes no `out`"
        return "it takes dense arrays only" if self.dense and not _is_dense(contract, case, call) else ""

    def _accepts(self, name: str) -> bool:
        return any(p.name == name or p.kind == p.VAR_KEYWORD for p in self._parameters.values())


class Peer(Impl):
    """`function`, which takes the op's arguments as arrays of `library`, as a baseline.

    It is checked like any impl, but keeps its time if it is outside the ULP budget.
    "torch.compile", "jax" and "cupy.fuse" compile it, for each shape. JAX is switched to 64-bit types.
    """

    def __init__(self, library: str, function: Callable[..., Any]) -> None:
        if library not in ADAPTERS:
            raise unknown_name("peer library", library, ADAPTERS)
        super().__init__(function, library, library, baseline=True)

    def __call__(self, *args: Any, **keywords: Any) -> Array:
        return self.result(args, keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        return Peer, (self.library, self.function)


class dense_only(Impl):
    """Marks an impl that takes only C-contiguous arrays of one shape and dtype, at any address.

    The other cases are left out, counted and shown. It wraps a function, or decorates one.
    """

    def __init__(self, impl: Callable[..., Any]) -> None:
        super().__init__(impl, as_impl(impl).name, dense=True)
        update_wrapper(self, impl, updated=())


def as_impl(function: Any) -> Impl:
    if isinstance(function, Impl):
        return function
    if not callable(function):
        raise TypeError(f"An impl is a callable with the op's arguments, not {type(function).__name__}.")
    return Impl(function, _name_of(function))


def own_impl(op: Op, remedy: str) -> Impl:
    """labkit's kernel for the op."""
    if not op.contract.has_kernel:
        raise TypeError(f"{op.name} is declared by its reference alone. {remedy}")
    return Impl(op, "labkit")


def _name_of(function: Callable[..., Any]) -> str:
    if isinstance(function, Op) and function.is_builtin:
        return "labkit"
    if isinstance(function, partial):
        return _name_of(function.func)
    name = str(getattr(function, "__name__", type(function).__name__))
    if _is_ufunc(function):
        library = type(inspect.unwrap(function)).__module__.partition(".")[0]
        return f"{library}.{name.removeprefix('cupy_')}"
    return "impl" if name == "<lambda>" else name


def _is_ufunc(function: Callable[..., Any]) -> bool:
    return type(inspect.unwrap(function)).__name__ == "ufunc"  # NumPy's and CuPy's


def _is_dense(contract: Contract, case: Case, call: Call) -> bool:
    return (
        all((x.layout is None) == (x.role == "fill") for x in call.operands)
        and all(x.as_layout().is_dense for x in case.arrays)
        and case.out.startswith(("dense", "offset"))
        and (not contract.broadcasts or len({x.shape for x in case.arrays}) == 1)
        and case.name != "mixed dtypes"
    )
