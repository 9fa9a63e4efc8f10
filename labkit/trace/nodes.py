"""Stand-ins for an op's operands. An op runs once on these, for each kind of call, and leaves a graph."""

import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, NoReturn

import numpy as np

from labkit import dtypes
from labkit.dtypes import DType, Weak
from labkit.errors import TraceError
from labkit.layout import Layout, Shape, dense_strides, phantom
from labkit.scalars import Number
from labkit.spec.dimensions import Domain
from labkit.spec.signature import Operand
from labkit.trace.builtins import builtin
from labkit.trace.bytecode import classes_named
from labkit.trace.refusals import is_in_library, needs_value, refusals, untraceable
from labkit.trace.sizes import WatchedShape, size_watch

_ARRAY_CLASSES = ("ndarray", "Tensor", "Array")
NOWHERE = -1  # the place of an axis of size 1
_MOST_DEPTH = 256  # the graph is walked by recursion, and a kernel this long takes many seconds to compile

_ON_BOOLS = {
    "bitwise_and": "logical_and",
    "bitwise_or": "logical_or",
    "bitwise_xor": "not_equal",
    "bitwise_not": "logical_not",
}


def _require_bits(*operands: "Traced") -> None:
    """An argument of no declared role is taken for a mask, unless it meets integers."""
    if any(x.kind not in "biu" for x in operands):
        for x in operands:
            x.ask_for("index" if any(each.kind in "iu" for each in operands) else "mask")
        raise untraceable("&, |, ^ and ~ take bools and integers. Compare a float with 0, or cast it.")
    if any(x.is_mask for each in operands if each.kind != "b" for x in arguments_behind(each)):
        raise untraceable("&, |, ^ and ~ would act on each bit of a mask of integers. Compare it with 0.")


def _binary(name: str, python: Callable[[Any, Any], Any], reflected: bool = False) -> Any:
    def method(self: "Traced", other: Any) -> "Traced":
        x, y = (as_traced(other), self) if reflected else (self, as_traced(other))
        if isinstance(x, Scalar) and isinstance(y, Scalar) and x.is_weak and y.is_weak:
            return Scalar.derived(python, x, y)
        if name in _ON_BOOLS and x.kind == y.kind == "b":
            return builtin(_ON_BOOLS[name])(x, y)
        if name in _ON_BOOLS:
            _require_bits(x, y)
        return builtin(name)(x, y)

    return method


def _unary(name: str, python: Callable[[Any], Any]) -> Any:
    def method(self: "Traced") -> "Traced":
        if name in _ON_BOOLS:
            _require_bits(self)
        if isinstance(self, Scalar) and self.is_weak:
            if name in _ON_BOOLS and self.kind == "b":
                raise untraceable("~ of a Python bool is -1 or -2. Use lk.logical_not.")
            return Scalar.derived(python, self)
        return builtin(_ON_BOOLS.get(name, name) if self.kind == "b" else name)(self)

    return method


class BuiltinCall(NamedTuple):
    """A call of a built-in, as a chain wrote it."""

    name: str
    inputs: Sequence["Traced"]
    params: Mapping[str, Any]


@dataclass(eq=False, repr=False)
class Traced:
    """A traced value: what an array or a number is inside a function given to `lk.fuse`.

    It has no contents. It supports labkit's ops, Python's operators, `astype`, and NumPy's views: slices,
    `reshape`, `transpose`, `swapaxes` and `T`. See docs/reference/fusion.md.

    Attributes:
        dtype: Its dtype. For a Python number, this is the number's type.
        shape: Its shape.
        ndim: Its number of dimensions.
    """

    dtype: DType | Weak
    shape: Shape
    depth: int = field(default=0, init=False)  # the longest run of steps that leads here
    step: BuiltinCall | None = field(default=None, init=False)  # which made it, for a peer to repeat

    __array_ufunc__ = None  # so that a NumPy scalar's operators defer to the ones below

    __add__, __radd__ = _binary("add", operator.add), _binary("add", operator.add, True)
    __sub__, __rsub__ = _binary("subtract", operator.sub), _binary("subtract", operator.sub, True)
    __mul__, __rmul__ = _binary("multiply", operator.mul), _binary("multiply", operator.mul, True)
    __truediv__, __rtruediv__ = _binary("divide", operator.truediv), _binary("divide", operator.truediv, True)
    __pow__, __rpow__ = _binary("power", operator.pow), _binary("power", operator.pow, True)
    __and__ = __rand__ = _binary("bitwise_and", operator.and_)
    __or__ = __ror__ = _binary("bitwise_or", operator.or_)
    __xor__ = __rxor__ = _binary("bitwise_xor", operator.xor)
    __lshift__ = _binary("left_shift", operator.lshift)
    __rlshift__ = _binary("left_shift", operator.lshift, True)
    __rshift__ = _binary("right_shift", operator.rshift)
    __rrshift__ = _binary("right_shift", operator.rshift, True)
    __eq__, __ne__ = _binary("equal", operator.eq), _binary("not_equal", operator.ne)
    __lt__, __le__ = _binary("less", operator.lt), _binary("less_equal", operator.le)
    __gt__, __ge__ = _binary("greater", operator.gt), _binary("greater_equal", operator.ge)
    __neg__, __abs__ = _unary("negative", operator.neg), _unary("abs", operator.abs)
    __invert__ = _unary("bitwise_not", operator.invert)

    def __post_init__(self) -> None:
        if self.shape and size_watch.get():
            self.watched_shape = vars(self).pop("shape")

    def __repr__(self) -> str:
        return f"<traced {getattr(self.dtype, '__name__', self.dtype)}{list(self.shape)}>"

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks this before it says no. One trace serves every library's arrays."""
        frame = sys._getframe(1)
        is_users = refusals.get(None) is not None and not is_in_library(frame)
        if is_users and any(kind.__name__ in _ARRAY_CLASSES for kind in classes_named(frame)):
            raise needs_value(
                "A traced value is not an instance of any library's array class. To tell it from a number, "
                "test `x.ndim`, or `isinstance(x, numbers.Number)`."
            )
        return type(self)

    def _follow(self, *sources: "Traced") -> None:
        self.depth = 1 + max(source.depth for source in sources)
        if self.depth > _MOST_DEPTH:
            raise untraceable(f"A chain may be at most {_MOST_DEPTH} steps deep. Split it in two.")

    def __pos__(self) -> "Traced":
        return self

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_weak(self) -> bool:
        return not isinstance(self.dtype, np.dtype)

    @property
    def kind(self) -> str:
        return dtypes.kind(np.dtype(self.dtype))

    def astype(self, dtype: dtypes.DTypeLike) -> "Traced":
        return builtin("astype")(self, dtype)

    def __getitem__(self, index: Any) -> "Traced":
        items = tuple(map(_basic_index, index if isinstance(index, tuple) else (index,)))
        return self._as_in_numpy("__getitem__", items if ... in items else (*items, ...))

    def reshape(self, *shape: Any) -> "Traced":
        return self._as_in_numpy("reshape", _integers(shape))

    def transpose(self, *axes: Any) -> "Traced":
        is_reversal = not axes or axes[0] is None
        return self._as_in_numpy(
            "transpose", tuple(range(self.ndim))[::-1] if is_reversal else _integers(axes)
        )

    def swapaxes(self, first: int, second: int) -> "Traced":
        return self._as_in_numpy("swapaxes", operator.index(first), operator.index(second))

    @property
    def T(self) -> "Traced":
        return self.transpose()

    def expanded(self, axes: Sequence[int], rank: int) -> "Traced":
        """With its own dimensions at `axes` of `rank`, and size 1 elsewhere."""
        sizes = dict(zip(axes, self.shape, strict=True))
        return Expanded(self.dtype, tuple(sizes.get(axis, 1) for axis in range(rank)), self, tuple(axes))

    def with_unit_axes(self, shape: Shape) -> "Traced":
        """In a shape that differs from its own only by axes of size 1."""
        if shape == self.shape:
            return self
        places = (axis for axis, size in enumerate(shape) if size != 1)
        return Expanded(
            self.dtype, shape, self, tuple(NOWHERE if n == 1 else next(places) for n in self.shape)
        )

    def viewed(self, shape: Shape, strides: Shape, offset: int) -> "Traced":
        """`strides` and `offset` count its elements in C order."""
        is_in_order = Layout(dtypes.BOOL, shape, strides).is_dense and not offset
        if is_in_order and [n for n in shape if n != 1] == [n for n in self.shape if n != 1]:
            return self.with_unit_axes(shape)
        source = self.astype(np.dtype(self.dtype)) if isinstance(without_new_axes(self), Scalar) else self
        return View(source.dtype, shape, source, strides, offset)

    def _as_in_numpy(self, method: str, *args: Any) -> "Traced":
        """NumPy works out where the elements lie, and raises its own errors."""
        whole = phantom(Layout(dtypes.BOOL, self.shape, dense_strides(self.shape)))
        part = getattr(whole, method)(*args)
        offset = part.ctypes.data - whole.ctypes.data if part.size else 0
        result = self.viewed(part.shape, part.strides, offset)
        if result is not self:
            result.step = BuiltinCall(method, [self], {"args": args})
        return result

    def as_rounded(self) -> "Traced":
        """Stored in its dtype. The same node where nothing changes, as gradients find theirs by identity."""
        return self

    def made_of(self) -> Sequence["Traced"]:
        return ()

    def ask_for(self, role: str) -> None:
        """Note that a step has refused this value, and would take it if its arrays had `role`."""
        for argument in arguments_behind(self):
            argument.asked_role = role

    def passed_on(self) -> Sequence["Traced"]:
        """Those of its operands whose dtype and values it takes on."""
        return ()

    def placements(self, axes: Shape) -> Iterator[tuple["Traced", Shape]]:
        """What it is made of, each with the result's axes at which that lies when this lies at `axes`."""
        return iter(())

    def __bool__(self) -> NoReturn:
        raise needs_value("A fused function cannot branch on a traced value. Use lk.where.")

    def __hash__(self) -> NoReturn:
        raise needs_value(
            "A traced value cannot be looked up in a set or a dict. If the function needs a number's value, "
            "make that argument keyword-only, as in f(x, *, mode)."
        )

    def _refuse(self, *args: Any, **keywords: Any) -> NoReturn:
        raise untraceable(
            "A traced value has no contents yet, so only labkit's ops and operators can take it."
        )

    __array__ = __array_function__ = __float__ = __complex__ = __iter__ = _refuse

    def __index__(self) -> int:
        self.ask_for("fill")
        self._refuse()


Traced.shape = WatchedShape()  # type: ignore[assignment]


@dataclass(eq=False, repr=False)
class Argument(Traced):
    """An array that was passed in, or that an earlier stage wrote."""

    position: int
    layout: Layout
    offset: int = 0  # in bytes, if it is a part of that array
    domains: list[Domain] = field(default_factory=list)  # from the steps that take it as an index
    asked_role: str = ""
    is_mask: bool = False  # by the op's declaration, and of integers: all that are not 0 mean the same
    declared: Operand | None = None  # by the first op that takes it and names its dimensions


@dataclass(eq=False, repr=False)
class Pointer(Traced):
    """For a step that loads from `array` by itself."""

    array: Argument


@dataclass(eq=False, repr=False)
class Scalar(Traced):
    """A number that is known when the op is called, and reaches the kernel as a launch argument.

    One trace serves every value of its type. So whatever shows the value either pins it or is refused.
    """

    given: Any  # in the call that is being traced
    evaluate: Callable[[Sequence[Any]], Number]  # from any call's arguments
    sources: tuple["Scalar", ...] = ()
    function: Callable[..., Any] | None = None  # of its sources
    pinned: bool = False  # its value has shaped the graph
    is_constant: bool = False  # the same in every call

    @staticmethod
    def of(value: Any, position: int | None = None) -> "Scalar":
        """A constant, or the argument at `position`."""
        number = as_number(value)
        dtype = dtypes.as_dtype(value.dtype) if isinstance(value, np.generic) else type(number)
        if position is None:
            return Scalar(dtype, (), value, lambda _: number, is_constant=True)
        if number is value:
            return Scalar(dtype, (), value, operator.itemgetter(position))
        plain: Any = type(value).item if isinstance(value, np.generic) else dtype
        return Scalar(dtype, (), value, lambda values: plain(values[position]))

    @staticmethod
    def derived(function: Callable[..., Any], *sources: "Scalar") -> "Scalar":
        """Python's own arithmetic on Python numbers, done again at every call."""
        sample = function(*(source.sample for source in sources))
        scalar: Scalar = Scalar(
            type(sample), (), sample, lambda values: scalar._compute(values, {}), sources, function
        )
        scalar._follow(*sources)
        return scalar

    def _compute(self, values: Sequence[Any], known: dict[int, Number]) -> Number:
        """`known` spares a value that is used twice from being computed twice."""
        if self.function is None:
            return self.evaluate(values)
        if id(self) not in known:
            result = known[id(self)] = self.function(*[x._compute(values, known) for x in self.sources])
            if type(result) is not self.dtype:
                raise TraceError(
                    f"A scalar was traced as {type(self.given).__name__}, but is now {result!r}. Pass floats."
                )
        return known[id(self)]

    @property
    def sample(self) -> Number:
        return as_number(self.given)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance` and `match`. A call's key holds the type."""
        return type(self.given)

    def __index__(self) -> int:
        self.pin()
        return operator.index(self.sample)  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return repr(self.pin())

    def __str__(self) -> str:
        return str(self.pin())

    def __format__(self, spec: str) -> str:
        return format(self.pin(), spec)

    def _refuse_value(self) -> NoReturn:
        raise needs_value(
            "A number that is passed by position is traced, so only ops and operators can take it. "
            "Make it keyword-only, as in f(x, *, mode)."
        )

    __float__ = __complex__ = _refuse_value
    __iter__ = None  # type: ignore[assignment]

    def __getattr__(self, name: str) -> NoReturn:
        if not name.startswith("_") and hasattr(self.given, name):
            self._refuse_value()
        raise AttributeError(f"'Scalar' object has no attribute {name!r}", name=name)

    def pin(self) -> Any:
        """Its value, for which alone the trace then holds."""
        self.pinned = True
        for source in self.sources:
            if not source.pinned:
                source.pin()
        return self.given


@dataclass(eq=False, repr=False)
class Positions(Traced):
    """Each element's offset under `strides`, with no memory behind it."""

    strides: Shape


@dataclass(eq=False, repr=False)
class Moved(Traced):
    """Its source's elements, in other places."""

    source: Traced

    def __post_init__(self) -> None:
        super().__post_init__()
        self._follow(self.source)

    def passed_on(self) -> Sequence[Traced]:
        return (self.source,)

    def made_of(self) -> Sequence[Traced]:
        return (self.source,)

    def as_rounded(self) -> Traced:
        source = self.source.as_rounded()
        if source is self.source:
            return self
        result = replace(self, source=source)
        result.step = self.step
        return result


@dataclass(eq=False, repr=False)
class View(Moved):
    """Any slice, reshape, permutation, flip or broadcast: `as_strided` of its source in C order."""

    strides: Shape
    offset: int


@dataclass(eq=False, repr=False)
class Expanded(Moved):
    """With new axes of size 1. Unlike a View, a kernel's operand can be placed so without more ado."""

    axes: Shape  # where its source's lie. One of size 1 may be NOWHERE

    def placements(self, axes: Shape) -> Iterator[tuple[Traced, Shape]]:
        yield self.source, tuple(NOWHERE if axis == NOWHERE else axes[axis] for axis in self.axes)


def _basic_index(item: Any) -> Any:
    if item is None or item is ...:
        return item
    if isinstance(item, slice):
        return slice(*(x if x is None else operator.index(x) for x in (item.start, item.stop, item.step)))
    is_array = type(item) is not Scalar and (isinstance(item, Traced) or np.ndim(item) > 0)
    if is_array or isinstance(item, bool | np.bool_) or not hasattr(item, "__index__"):
        raise untraceable(
            "Only integers, slices, None and ... can index a traced value. Index by an array outside the op."
        )
    return operator.index(item)


def _integers(given: tuple[Any, ...]) -> Shape:
    """Of `reshape(2, 3)` or `reshape((2, 3))`."""
    listed = given[0] if len(given) == 1 and isinstance(given[0], tuple | list) else given
    return tuple(map(operator.index, listed))


def without_new_axes(node: Traced) -> Traced:
    return without_new_axes(node.source) if isinstance(node, Expanded) else node


def arguments_behind(node: Traced) -> list[Argument]:
    found, waiting = {id(node): node}, [node]
    while waiting:
        new = {id(x): x for x in waiting.pop().passed_on() if id(x) not in found}
        found |= new
        waiting += new.values()
    return [x for x in found.values() if isinstance(x, Argument)]


def stand_ins(operands: Sequence[Any]) -> list[Traced]:
    """For a call's operands, each a Layout or a number."""
    return [
        Argument(x.dtype, x.shape, position, x) if isinstance(x, Layout) else Scalar.of(x, position)
        for position, x in enumerate(operands)
    ]


def positions(length: int) -> Traced:
    """Inside a fused function, give the integers from 0 to `length - 1`, without using memory.

    Use it like `arange`, to make a causal mask for example.

    Args:
        length: How many integers.
    """
    length = operator.index(length)
    if length < 0:
        raise ValueError(f"positions needs a length of 0 or more, not {length}.")
    return Positions(dtypes.INT32 if length < 2**31 else dtypes.INT64, (length,), (1,))


def as_number(value: Any) -> Any:
    """A NumPy scalar, or a subclass of a Python number such as an enum, as the plain number."""
    if isinstance(value, np.generic):
        return value.item()
    kinds: tuple[type, ...] = dtypes.WEAK_TYPES
    return next((kind(value) for kind in kinds if isinstance(value, kind)), value)


def as_traced(value: Any) -> Traced:
    if isinstance(value, Traced):
        return value
    if isinstance(value, np.ndarray) and not value.ndim:
        value = value[()]
    if isinstance(value, (*dtypes.WEAK_TYPES, np.generic)):
        return Scalar.of(value)
    if hasattr(value, "__dlpack__"):
        raise untraceable("A fused function cannot use an array from outside. Pass it as an argument.")
    raise untraceable(
        f"A fused function's operands are traced values and numbers, not {type(value).__name__}."
    )
