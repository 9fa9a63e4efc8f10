"""Impl: a callable, and all that is known of how to call it. `as_impl` makes one at each entry point."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial, update_wrapper
from numbers import Integral
from typing import Any, ClassVar, Literal, overload

from labkit.api.gradient import Gradient
from labkit.api.op import Op
from labkit.backends.base import Array, Backend
from labkit.cases.alignment import MOST_ALIGNED, alignment, with_outs
from labkit.cases.case import IN_PLACE, Case, Tag
from labkit.errors import Unsupported, unknown_name
from labkit.frameworks import ADAPTERS, ARRAYS, as_own, is_installed, wait_for
from labkit.frameworks.base import Adapter
from labkit.impls.isolation import Isolation
from labkit.spec.call import Call, Params
from labkit.spec.contract import Contract
from labkit.spec.dimensions import LEADING, Listed, names_of, open_names, plain_sizes
from labkit.spec.size_rules import SizesLike, read_sizes

Arrays = Literal["torch", "jax"] | None

_ALIGNMENTS = [1 << power for power in range(MOST_ALIGNED.bit_length())]
_OPTIONAL_OUT = inspect.Parameter("out", inspect.Parameter.KEYWORD_ONLY, default=None)


@dataclass(frozen=True, eq=False, repr=False)
class Impl:
    """A function that takes an op's arguments, with how it is to be called. `lk.impl` makes one."""

    function: Callable[..., Any]
    name: str
    library: str | None = None  # whose arrays it takes. None: the back end's own
    dense: bool = False  # it takes only C-contiguous arrays of one shape and dtype
    baseline: bool = False  # another library's, timed for comparison
    multiples: Mapping[str, int] = field(default_factory=dict)  # of which these dimensions must be
    in_place: bool = False  # `out` may be an input
    sizes: Listed = field(default_factory=dict)  # the only ones that it takes of these dimensions
    aligned: int = 1  # bytes
    is_known_form: ClassVar[bool] = False  # labkit's own spelling of a built-in in that library

    def __post_init__(self) -> None:
        # Like functools.wraps, which would also copy another Impl's fields.
        vars(self).update(__name__=self.name, __doc__=self.function.__doc__, __signature__=self._signature())

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self.function(*args, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        return Impl, (self.function, self.name, *self._settings)

    @property
    def _settings(self) -> tuple[Any, ...]:
        """Its fields after the name."""
        return tuple(getattr(self, each.name) for each in fields(Impl)[2:])

    def __repr__(self) -> str:
        return f"<Impl {self.name}>"

    def _signature(self) -> inspect.Signature:
        try:
            parameters = list(inspect.signature(self.function).parameters.values())
        except (TypeError, ValueError):  # compiled code
            parameters = []
        if _is_ufunc(self.function):
            parameters = [_OPTIONAL_OUT]
        if self.baseline or not self._adapter_type.writable:
            parameters = [p for p in parameters if p.name != "out"]
        return inspect.Signature(parameters)

    @property
    def _adapter_type(self) -> type[Adapter]:
        return (ADAPTERS if self.baseline else ARRAYS)[self.library] if self.library else Adapter

    @cached_property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self).parameters

    @cached_property
    def adapter(self) -> Adapter:
        if self.library and not is_installed(self.library):
            raise Unsupported(f"{self.library} is not installed")
        return self._adapter_type(self.function)

    @property
    def takes_out(self) -> bool:
        return "out" in self._parameters

    @property
    def needs_out(self) -> bool:
        return self.takes_out and self._parameters["out"].default is inspect.Parameter.empty

    @property
    def is_op(self) -> bool:
        return isinstance(self.function, Op)

    @property
    def is_labkits(self) -> bool:
        """Whether labkit wrote all of it, so that it remembers no results."""
        return self.is_known_form or (self.is_op and _name_of(self.function) == "labkit")

    @cached_property
    def isolation(self) -> Isolation:
        return Isolation()

    def isolated(self, backend: Backend, work: Callable[[], Any]) -> Any:
        """For work that calls it. `isolation.settle()` follows, once the results have been read."""
        if self.is_known_form or self.is_op:  # neither sets a flag or starts a thread
            return work()
        with self.isolation.turn(backend.name == "cuda"):
            return work()

    def result(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """Call it on the back end's arrays. Its result, or `out`, comes back as those."""
        result = self.run(partial(self.adapter.bind, args, keywords))
        return keywords["out"] if "out" in keywords else as_own(result)

    def run(self, bind: Callable[[], Callable[[], Any]]) -> Any:
        """Bind a call and make it."""
        result = bind()()
        wait_for(result)
        return result

    def arrange(
        self, contract: Contract, operands: Sequence[Any], params: Params
    ) -> tuple[list[Any], dict[str, Any]]:
        """As the op's signature has them, but a parameter goes by name if the impl has no place for it."""
        needless = self._needless_sizes(contract)
        params = {name: value for name, value in params.items() if name not in needless}
        args, keywords = contract.signature.arrange(operands, params)
        names = contract.signature.positional[: len(args)]
        while args and names[len(args) - 1] in params and not self._has_place(names[: len(args)]):
            keywords[names[len(args) - 1]] = args[-1]
            args.pop()
        return args, keywords

    def _needless_sizes(self, contract: Contract) -> list[str]:
        """Parameters that it lacks, as it can tell them from the shapes or takes only one size."""
        only = [name for name, sizes in {**contract.sizes, **self.sizes}.items() if len(sizes) == 1]
        lacking = [name for name in (*contract.parameters.sizes, *self.sizes) if not self._accepts(name)]
        if not lacking:
            return []
        dims = [x.dims for x in contract.arrays]
        unknown = open_names(dims, [*only, *filter(self._accepts, contract.parameters.sizes)])
        return [name for name in lacking if name in only or (name in names_of(dims) and name not in unknown)]

    def _has_place(self, names: Sequence[str]) -> bool:
        """For the last of these, given by position. It may go by another name there, such as `dim`."""
        own = list(self._parameters.values())
        positional = [p.name for p in own if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        if len(positional) < len(names):
            return not own or any(p.kind == p.VAR_POSITIONAL for p in own)
        there = positional[len(names) - 1]
        return there == names[-1] or (there != "out" and names[-1] not in self._parameters)

    def fitted(self, contract: Contract, case: Case) -> Case:
        """The same call, without the op's defaults that the impl lacks, and with those that it needs."""
        args, keywords = self.arrange(contract, case.operands, case.params)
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
        for name in self.arrange(contract, case.operands, self.fitted(contract, case).params)[1]:
            if name not in asked and not self._accepts(name):
                return f"it takes no `{name}`"
        for name in case.params if case.has(Tag.GUESSED) else ():
            if name not in asked and not self._plainly_takes(contract, name, case.params[name]):
                return f"it takes no `{name}`"
        if case.out != "dense" and not self.takes_out:
            return "it takes no `out`"
        for name, multiple in self.multiples.items():
            if name not in call.sizes or call.sizes[name][0] % multiple:
                return f"it takes only multiples of {multiple} for {name}"
        sizes = {**contract.signature.param_defaults, **case.params, **plain_sizes(call.sizes)}
        for name, taken in self.sizes.items():
            if sizes.get(name) not in taken:
                return f"it takes only {', '.join(map(str, taken))} for {name}"
        if self.dense and not _is_dense(contract, case, call):
            return "it takes dense arrays only"
        if (
            self.aligned > 1
            and alignment(with_outs(case, call) if self.takes_out else case.arrays) < self.aligned
        ):
            return f"it takes only arrays that are aligned to {self.aligned} bytes"
        return ""

    def _plainly_takes(self, contract: Contract, name: str, value: Any) -> bool:
        """By that name, or in its place with its default. Another argument there may be a block size."""
        signature = contract.signature
        if name not in signature.defaults or repr(value) == repr(signature.defaults[name]):
            return True
        if name in self._parameters or name in self._needless_sizes(contract):
            return True
        if name in self.arrange(contract, contract.operands, {name: value})[1]:
            return self._accepts(name)
        own = list(self._parameters.values())[: signature.positional.index(name) + 1]
        if any(p.kind == p.VAR_POSITIONAL for p in own):  # a wrapper that hands on all that it gets
            return self._accepts(name)
        return bool(own) and repr(own[-1].default) == repr(signature.defaults[name])

    def require_fits(self, op: Op) -> None:
        """Raises if what is said of it has no meaning for this op."""
        known = [name for name in names_of(x.dims for x in op.definition.signature.inputs) if name != LEADING]
        for name in self.multiples:
            if name not in known:
                raise unknown_name(f"dimension of {op.name}, in {self.name}'s multiples:", name, known)
        known += op.definition.signature.params
        for name in self.sizes:
            if name not in known:
                raise unknown_name(
                    f"dimension or parameter of {op.name}, in {self.name}'s sizes:", name, known
                )

    def _accepts(self, name: str) -> bool:
        return any(p.name == name or p.kind == p.VAR_KEYWORD for p in self._parameters.values())


class Peer(Impl):
    """`function`, which takes the op's arguments as arrays of `library`, as a baseline.

    It is checked like any impl, but keeps its time where its error has the size of rounding or flushing.
    "torch.compile", "jax" and "cupy.fuse" compile it, for each shape. For a kernel of your own, see `impl`.
    """

    def __init__(self, library: str, function: Callable[..., Any]) -> None:
        if library not in ADAPTERS:
            raise unknown_name("peer library", library, ADAPTERS)
        super().__init__(function, library, library, baseline=True)

    def __call__(self, *args: Any, **keywords: Any) -> Array:
        return self.result(args, keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.library, self.function)


class dense_only(Impl):
    """Marks an impl that takes only C-contiguous arrays of one shape and dtype, at any address.

    The other cases are left out, counted and shown. It wraps a function, or decorates one.
    """

    def __init__(self, impl: Callable[..., Any]) -> None:
        inner = replace(_on_trial(impl), dense=True)
        super().__init__(impl, inner.name, *inner._settings)
        update_wrapper(self, impl, updated=())


@overload
def impl(
    function: Callable[..., Any],
    *,
    arrays: Arrays = None,
    dense: bool = False,
    multiples: Mapping[str, int] | None = None,
    sizes: SizesLike | None = None,
    aligned: int | None = None,
    in_place: bool = False,
    name: str | None = None,
) -> Impl: ...
@overload
def impl(
    *,
    arrays: Arrays = None,
    dense: bool = False,
    multiples: Mapping[str, int] | None = None,
    sizes: SizesLike | None = None,
    aligned: int | None = None,
    in_place: bool = False,
    name: str | None = None,
) -> Callable[[Callable[..., Any]], Impl]: ...
def impl(
    function: Callable[..., Any] | None = None,
    *,
    arrays: Arrays = None,
    dense: bool = False,
    multiples: Mapping[str, int] | None = None,
    sizes: SizesLike | None = None,
    aligned: int | None = None,
    in_place: bool = False,
    name: str | None = None,
) -> Impl | Callable[[Callable[..., Any]], Impl]:
    """Say how `check`, `sweep` and `tune` are to call a function. Also a decorator.

    arrays:    "torch" for tensors, as Triton and C++ extensions take, or "jax". By default the back end's.
    dense:     it takes only C-contiguous arrays of one shape and dtype. Other cases are left out.
    multiples: it takes these dimensions only in multiples, as in {"m": 128}. Cases are made to fit.
    sizes:     it takes only these sizes, as in {"d": [64, 128]}. Cases are made to fit.
    aligned:   the bytes to which each array's address must be aligned, and the pitch of a view with gaps.
    in_place:  `out` may be an input, which `check` then tries.
    name:      in verdicts and rows. By default the function's.
    """
    if arrays is not None and arrays not in ARRAYS:
        raise unknown_name("kind of arrays", arrays, ARRAYS)
    if not isinstance(dense, bool) or not (name is None or (isinstance(name, str) and name)):
        raise TypeError(f"dense is True or False, and name is text: got {dense!r} and {name!r}.")
    if not isinstance(in_place, bool):
        raise TypeError(f"in_place is True or False, not {in_place!r}. An op names what it `mutates`.")
    multiples = {} if multiples is None else multiples
    if not isinstance(multiples, Mapping) or not all(
        isinstance(n, Integral) and n > 0 for n in multiples.values()
    ):
        raise TypeError(f"multiples maps dimensions to whole numbers, as in {{'m': 128}}, not {multiples!r}.")
    listed = read_sizes(sizes)
    if aligned is not None and not (
        isinstance(aligned, Integral) and aligned is not True and aligned in _ALIGNMENTS
    ):
        raise ValueError(
            f"aligned is a number of bytes, a power of two up to {MOST_ALIGNED}, not {aligned!r}."
        )
    if function is None:
        return partial(
            impl,
            arrays=arrays,
            dense=dense,
            multiples=multiples,
            sizes=listed,
            aligned=aligned,
            in_place=in_place,
            name=name,
        )
    inner = _on_trial(function)
    made = Impl(
        function,
        name or inner.name,
        arrays or inner.library,
        dense or inner.dense,
        multiples={**inner.multiples, **{dim: int(n) for dim, n in multiples.items()}},
        in_place=in_place or inner.in_place,
        sizes={**inner.sizes, **listed},
        aligned=int(aligned or inner.aligned),
    )
    if inner.needs_out and not made.takes_out:
        raise TypeError(
            f"{arrays} arrays cannot be written, so {made.name} must return its result, not take `out`."
        )
    if made.in_place and not made.takes_out:
        raise TypeError(f"in_place says that `out` may be an input, but {made.name} takes no `out`.")
    return made


def as_impl(function: Any) -> Impl:
    return function if isinstance(function, Impl) else _on_trial(function)


def _on_trial(function: Any) -> Impl:
    """With what was said of the impl that it wraps, if it does. A Peer converts its own arrays."""
    if not callable(function):
        raise TypeError(f"An impl is a callable with the op's arguments, not {type(function).__name__}.")
    inner = function
    while not isinstance(inner, Impl) and (isinstance(inner, partial) or hasattr(inner, "__wrapped__")):
        inner = inner.func if isinstance(inner, partial) else inner.__wrapped__
    if isinstance(inner, Impl) and not inner.baseline:
        return Impl(function, _name_of(function), *inner._settings)
    return Impl(function, _name_of(function))


def own_impl(op: Op, remedy: str) -> Impl:
    """labkit's kernel for the op."""
    if not op.definition.has_kernel:
        raise TypeError(f"{op.name} is declared by its reference alone. {remedy}")
    return Impl(op, "labkit")


def _name_of(function: Callable[..., Any]) -> str:
    primal = function
    while isinstance(primal, Gradient):
        primal = primal.primal
    if isinstance(primal, Op) and primal.is_builtin:
        return "labkit"
    if isinstance(function, Impl):
        return function.name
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
        and case.out.startswith(("dense", "offset", IN_PLACE))
        and (not contract.broadcasts or bool(call.sizes) or len({x.shape for x in case.arrays}) == 1)
        and not case.has(Tag.MIXED_DTYPES)
    )
