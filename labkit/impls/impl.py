"""Impl: a callable, and all that is known of how to call it. `as_impl` makes one at each entry point."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial, update_wrapper
from numbers import Integral
from typing import Any, ClassVar, Literal, Self, overload

from labkit.api.gradient import Gradient
from labkit.api.op import Op
from labkit.backends.base import Array, Backend
from labkit.cases.alignment import MOST_ALIGNED
from labkit.errors import Unsupported, unknown_name
from labkit.frameworks import ADAPTERS, ARRAYS, as_own, flags, is_installed, wait_for
from labkit.frameworks.base import Adapter
from labkit.frameworks.torch_autograd import BothPasses
from labkit.impls.isolation import Isolation, Stateful
from labkit.spec.dimensions import Listed
from labkit.spec.precision import FULL, Precision
from labkit.spec.size_rules import SizesLike, read_sizes

Arrays = Literal["torch", "jax"] | None

_ALIGNMENTS = [1 << power for power in range(MOST_ALIGNED.bit_length())]
_OPTIONAL_OUT = inspect.Parameter("out", inspect.Parameter.KEYWORD_ONLY, default=None)


@dataclass(frozen=True, eq=False, repr=False)
class Impl:
    """A function together with the settings that `lk.impl` gave it. Calling it calls the function.

    Attributes:
        function: The function.
        name: Its name in verdicts and rows.
        precision: The `lk.Precision` that it is judged under.
    """

    function: Callable[..., Any]
    name: str
    library: str | None = None  # whose arrays it takes. None: the back end's own
    dense: bool = False  # it takes only C-contiguous arrays of one shape and dtype
    baseline: bool = False  # another library's, timed for comparison
    multiples: Mapping[str, int] = field(default_factory=dict)  # of which these dimensions must be
    in_place: bool = False  # `out` may be an input
    sizes: Listed = field(default_factory=dict)  # the only ones that it takes of these dimensions
    aligned: int = 1  # bytes
    overwrites: tuple[str, ...] = ()  # the inputs that it uses as scratch space
    autograd: bool = False  # it gives gradients, and a call runs the forward pass too
    precision: Precision = FULL  # what its author accepts
    is_extra: bool = False  # labkit's kernel, which a sweep has put beside the user's impls
    is_known_form: ClassVar[bool] = False  # labkit's own spelling of a built-in in that library

    def __post_init__(self) -> None:
        # Like functools.wraps, which would also copy another Impl's fields.
        vars(self).update(__name__=self.name, __doc__=self.function.__doc__, __signature__=self._signature())

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self.function(*args, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        return Impl, (self.function, self.name, *self.settings)

    @property
    def settings(self) -> tuple[Any, ...]:
        """Its fields after the name."""
        return tuple(getattr(self, each.name) for each in fields(Impl)[2:])

    def under(self, precision: Precision) -> Self:
        """The same impl, with its flags and what it has compiled, to be judged under that precision."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), isolation=self.isolation, precision=precision)
        return other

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
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self).parameters

    @cached_property
    def adapter(self) -> Adapter:
        if self.library and not is_installed(self.library):
            raise Unsupported(f"{self.library} is not installed")
        return self._adapter_type(self.function)

    @property
    def takes_out(self) -> bool:
        return "out" in self.parameters

    @property
    def needs_out(self) -> bool:
        return self.takes_out and self.parameters["out"].default is inspect.Parameter.empty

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
        with flags.held(self.function.flags) if isinstance(self.function, Stateful) else nullcontext():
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


class Peer(Impl):
    """A baseline from another library, for any op. Pass it to `lk.sweep` among the impls.

    A peer gets its library's arrays before the clock starts, and is checked like any impl. Unlike an impl, it
    keeps its time outside the op's budget, with the status `inexact`, if its errors are harmless in one of
    the ways below. For a kernel of your own, use `lk.impl`.

    Args:
        library: `"numpy"`, `"cupy"`, `"cupy.fuse"`, `"torch"`, `"torch.compile"`, `"jax"` or `"liger"`. With
            `"torch.compile"`, `"jax"` and `"cupy.fuse"`, labkit compiles the function for each shape.
        function: Takes the op's arguments as that library's arrays, and returns the result.

    Errors that leave a peer its time:
        - A subnormal was flushed to zero.
        - The error has the size of rounding: 4 ULP, or 2^-9 in float32 and 2^-20 in float64, relative to the
          result or to its terms. labkit takes the terms to be the smallest operand of an elementwise op, and
          the larger results of any other op.
        - An `lk.Precision` explains the errors. The row then names it.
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
    """Short for `lk.impl(function, dense=True)`. Also a decorator.

    Args:
        impl: A function that takes only C-contiguous arrays of one shape and dtype, at any address. Other
            cases are skipped, and the verdict counts them.
    """

    def __init__(self, impl: Callable[..., Any]) -> None:
        inner = replace(_on_trial(impl), dense=True)
        super().__init__(impl, inner.name, *inner.settings)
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
    overwrites: str | Sequence[str] = (),
    autograd: bool = False,
    precision: Precision | None = None,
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
    overwrites: str | Sequence[str] = (),
    autograd: bool = False,
    precision: Precision | None = None,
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
    overwrites: str | Sequence[str] = (),
    autograd: bool = False,
    precision: Precision | None = None,
    name: str | None = None,
) -> Impl | Callable[[Callable[..., Any]], Impl]:
    """Tell labkit how to call your function, and which inputs it supports. Also a decorator.

    An impl takes the op's arguments and returns the result. If it has an `out` parameter, labkit passes it an
    output between guard bands, and ignores what it returns. Any such function can be checked as it is. Use
    `lk.impl` when the defaults below do not suit it.

    The settings apply in `lk.check`, `lk.sweep` and `lk.tune`, under the sanitizer and in batch workers. They
    survive `functools.partial` and `functools.wraps`.

    Args:
        function: The function. Omit it to get a decorator.
        arrays: Which arrays it gets. The default is CuPy's on a GPU and NumPy's on the host, or tensors for
            an op from PyTorch. Use `"torch"` for PyTorch functions, Triton kernels and C++ extensions: `out`
            is then a tensor too, and cases with negative strides are skipped. With `"jax"` it gets dense JAX
            arrays and no `out`, and a call with a 64-bit array runs with JAX's 64-bit types on.
        dense: It takes only C-contiguous arrays of one shape and dtype, at any address, and fill values only
            as numbers. Other cases are skipped.
        multiples: It takes these dimensions only in multiples, as in `{"m": 128}`. A check rounds its sizes
            up, and a sweep skips other sizes.
        sizes: It takes only these sizes of a dimension, or values of an integer parameter, as in
            `{"d": [64, 128]}`. A check uses each size, with every kind of hard row. Your own cases and a
            sweep's are skipped at other sizes.
        aligned: Every array, including `out`, must start at a multiple of this many bytes, a power of two up
            to 256. The rows of a view with gaps between rows are aligned too. The rows of a dense array are
            not: use `multiples` for that. A check adjusts its offsets and pitches to fit, and skips other
            cases.
        in_place: `out` may be an input. A check then writes each output over each input of the same dtype and
            shape, as in `lk.Case(..., out="in:x")`.
        overwrites: The inputs that it uses as scratch space, as in `"x cotangent"`. A result may lie in one
            of them. labkit does not compare their contents afterwards, but still checks the memory around
            them. Every call of every impl starts from fresh data. The verdict and a row's `checked` column
            name these inputs. If the impl returns one unchanged, a sweep times a copy of it.
        autograd: `function` is a differentiable PyTorch function with the op's own arguments, such as one
            that applies a `torch.autograd.Function`. The result is an impl of `lk.grad(op)`. See below.
        precision: The shortcuts that it takes, as an `lk.Precision`. They widen the bound.
        name: Its name in verdicts and rows. The default is the function's.

    Returns:
        An `lk.Impl`.

    With autograd:
        - Each call runs the forward pass and then `torch.autograd.grad`, for the inputs in the op's `wrt`. An
          input that the function does not use gets zeros. Results that are not floats, or whose cotangent is
          `None`, are ignored.
        - The forward result is not judged. Use `lk.check(op, function)` for that.
        - The inputs are not copied. If either pass writes to an input or to the cotangent, name it in
          `overwrites`.
        - A sweep times both passes, because a forward pass may do some of the backward pass's work. The row's
          `checked` column says so. `bytes` and `gbps` count only the gradient's arrays.
        - The peers `torch`, `torch.compile` and `liger` are then timed with their forward pass too. `jax` is
          `unsupported`, because XLA drops the work that the gradients do not need.
        - Another impl in the sweep that runs only the backward pass, as labkit's kernel does, gets a
          `warning` in its row.
    """
    if arrays is not None and arrays not in ARRAYS:
        raise unknown_name("kind of arrays", arrays, ARRAYS)
    if not isinstance(dense, bool) or not (name is None or (isinstance(name, str) and name)):
        raise TypeError(f"dense is True or False, and name is text: got {dense!r} and {name!r}.")
    if not isinstance(in_place, bool):
        raise TypeError(f"in_place is True or False, not {in_place!r}. An op names what it `mutates`.")
    if not isinstance(autograd, bool):
        raise TypeError(f"autograd is True or False, not {autograd!r}.")
    if not isinstance(precision, Precision | None):
        raise TypeError(
            f'precision is an lk.Precision, as in lk.Precision(products="tf32"), not {precision!r}.'
        )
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
    scratch = overwrites.replace(",", " ").split() if isinstance(overwrites, str) else overwrites
    if not isinstance(scratch, list | tuple) or not all(isinstance(each, str) for each in scratch):
        raise TypeError(f"overwrites takes names of inputs, as in 'x cotangent', not {overwrites!r}.")
    if function is None:
        return partial(
            impl,
            arrays=arrays,
            dense=dense,
            multiples=multiples,
            sizes=listed,
            aligned=aligned,
            in_place=in_place,
            overwrites=scratch,
            autograd=autograd,
            precision=precision,
            name=name,
        )
    inner = _on_trial(function)
    if autograd and not inner.autograd:
        inner = _differentiated(inner)
    made = Impl(
        inner.function,
        name or inner.name,
        arrays or inner.library,
        dense or inner.dense,
        multiples={**inner.multiples, **{dim: int(n) for dim, n in multiples.items()}},
        in_place=in_place or inner.in_place,
        sizes={**inner.sizes, **listed},
        aligned=int(aligned or inner.aligned),
        overwrites=tuple(dict.fromkeys([*inner.overwrites, *scratch])),
        autograd=inner.autograd,
        precision=precision or inner.precision,
    )
    if made.autograd and made.library != "torch":
        raise TypeError(f"autograd is PyTorch's, so {made.name} takes tensors, not {made.library} arrays.")
    if made.overwrites and made.library == "jax":
        raise TypeError(f"jax arrays cannot be written, so {made.name} overwrites none of them.")
    if inner.needs_out and not made.takes_out:
        raise TypeError(
            f"{arrays} arrays cannot be written, so {made.name} must return its result, not take `out`."
        )
    if made.in_place and not made.takes_out:
        raise TypeError(f"in_place says that `out` may be an input, but {made.name} takes no `out`.")
    return made


def _differentiated(inner: Impl) -> Impl:
    if inner.needs_out:
        raise TypeError(f"autograd needs the result of {inner.name}, so it must return it, not take `out`.")
    return replace(
        inner, function=BothPasses(inner.function), library=inner.library or "torch", autograd=True
    )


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
        return Impl(function, _name_of(function), *inner.settings)
    return Impl(function, _name_of(function))


def own_impl(op: Op, remedy: str) -> Impl:
    """labkit's kernel for the op."""
    if not op.definition.has_kernel:
        raise TypeError(f"{op.name} has no kernel. {op.definition.why_no_kernel} {remedy}")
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
