"""Bounded: an array that NumPy's functions accept, and that knows how far a right kernel may be from it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, ClassVar, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from labkit import dtypes
from labkit.dtypes import FLOAT32, FLOAT64, DType
from labkit.errors import TraceError
from labkit.numerics.bounds.ties import Ties
from labkit.numerics.device import as_array, to_host
from labkit.spec.precision import FULL, Precision

Rule = Callable[..., Any]
Noise = Callable[[np.ndarray], np.ndarray]  # about ±1 for each value, and alike for equal ones

# By NumPy function, or by the name of a ufunc's method. Each takes the arithmetic, then NumPy's arguments.
RULES: dict[Any, Rule] = {}
# The bound of an infinity or a NaN for which a kernel may give either: inf - inf depends on the algebra.
NOT_FINITE = 1.0

_METHODS = (
    *("sum", "mean", "var", "std", "prod", "cumsum", "cumprod", "dot", "trace", "any", "all"),
    *("max", "min", "argmax", "argmin", "argsort", "argpartition", "clip", "round", "nonzero"),
    *("ravel", "squeeze", "swapaxes", "repeat", "take", "diagonal"),
)


def rule(*keys: Any) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(keys, function))
        return function

    return register


def cannot_follow(
    call: str, remedy: str = "Write it with other functions, or give `ulp` a number."
) -> NoReturn:
    raise TraceError(f'ulp="auto" cannot follow {call} in the reference. {remedy}')


class BoundedFloat(float):
    """A Python number that a kernel holds only to within `bound`."""

    bound: float


@dataclass
class Arithmetic:
    """What a right kernel computes in, for one run of a reference. The bounds are the worst case."""

    operands: DType
    # Whether to cover what is slow to find: what a plain loop loses on each sum, and parameters in float32.
    is_generous: bool = False
    precision: Precision = FULL
    ties: Ties = field(default_factory=Ties)
    largest_input: int = 0  # in elements
    cut_off: float = 0  # the share of a whole operand that a product may lose to its format
    has_table: bool = False  # of floats that depend on no operand
    longest_product: int = 0  # the most terms in a sum of any matrix product so far
    sums: int = 0  # so far, with the additions
    has_product: bool = False  # of matrices, one of them computed
    has_powers: bool = False  # of two, made from exponents. Scaling by one is then exact
    has_collision: bool = False  # of different values that are stored in one place
    is_statistical: ClassVar[bool] = False

    def __post_init__(self) -> None:
        self.compute_for(self.operands)

    def compute_for(self, stored: DType) -> None:
        """From here on, steps give results of that dtype. In a NumPy reference it is always the operands'."""
        self.stored = stored
        self.dtype = FLOAT64 if self.operands == stored == FLOAT64 else FLOAT32
        # 2 ULP, which CUDA documents for exp, rsqrt and division. In float64 the reference errs as much.
        self.eps = 2.0**-50 if self.dtype == FLOAT64 else 2.0**-22
        # Approximate instructions flush below this, and overflow above its reciprocal.
        self.tiny = 2.0**-1022 if self.dtype == FLOAT64 else 2.0**-126

    def loss(self, value: np.ndarray) -> np.ndarray:
        """Of one step that gives `value`."""
        size = np.abs(value)
        flushed = np.minimum(size, self.tiny)
        size *= self.eps
        size += flushed
        return size

    def exact(self, value: Any) -> "Bounded":
        value = _as_number_array(value)
        return Bounded(self, value, np.zeros_like(value, FLOAT64))

    def wrap(self, value: Any) -> "Bounded":
        """What depends on no operand is a constant, which a kernel holds rounded."""
        if isinstance(value, Bounded):
            return value
        if isinstance(value, BoundedFloat):
            return Bounded(self, float(value), value.bound, True)
        if isinstance(value, list | tuple) and any(isinstance(x, Bounded | list | tuple) for x in value):
            return RULES[np.stack](self, [self.wrap(x) for x in value])
        value = _as_number_array(value)
        if value.dtype != FLOAT64:
            return self.exact(value)
        held = np.where(np.abs(value) < 1 / self.tiny, value, 0)
        bound = np.where(held.astype(self.dtype) == held, 0, self.loss(held))
        self.has_table |= value.size > 1 and bool(bound.any())
        return Bounded(self, value, bound, True)

    def step(self, value: Any, inherited: Any, operands: Sequence["Bounded"] = ()) -> "Bounded":
        """A computed float. `operands` are given where they line up with it, element by element."""
        value = _as_number_array(value)
        bound = self.loss(value) + inherited
        largest = max(-value.min(initial=0), value.max(initial=0)) + bound.max(initial=0)
        in_range = largest < 1 / self.tiny  # false for NaN
        if not in_range:
            bound = np.where(np.abs(value) + bound < 1 / self.tiny, bound, np.inf)
        if operands and not (in_range and all(np.isfinite(x.value).all() for x in operands)):
            bound = _beside_infinities(value, bound, operands)
        return self.after_step(Bounded(self, value, bound, True))

    # The search for a reference's jumps replaces these two.

    def at_comparison(self, a: "Bounded", b: "Bounded") -> None:
        """`a` is compared with `b`."""

    def at_stairs(self, x: "Bounded") -> None:
        """`x` is rounded to a whole number."""

    # The statistical rule replaces these five.

    def after_loss(self, x: "Bounded", loss: Any, typical: Callable[[Noise], np.ndarray]) -> "Bounded":
        """For what a Precision allows. `typical` gives values that a kernel might have."""
        return Bounded(self, x.value, x.bound + loss, True)

    def after_step(self, x: "Bounded") -> "Bounded":
        return x

    def after_jump(self, bound: np.ndarray) -> np.ndarray:
        """For a float that a kernel may put on either side of a jump, as that of a floor."""
        return bound

    def after_rounding(self, x: "Bounded", dtype: DType) -> "Bounded":
        return x

    def after_sum(self, total: "Bounded", terms: Sequence["Bounded"] = ()) -> "Bounded":
        """`terms` are given for an addition of two arrays."""
        self.sums += 1
        return total


def _beside_infinities(value: np.ndarray, bound: np.ndarray, operands: Sequence["Bounded"]) -> np.ndarray:
    """An infinity or a NaN is certain if an operand was one, or lies exactly on a pole. Overflow is not."""

    def any_operand(test: Callable[["Bounded"], Any]) -> Any:
        return reduce(np.logical_or, map(test, operands))

    given_nan = any_operand(lambda x: np.isnan(x.value))
    special = any_operand(lambda x: ~np.isfinite(x.value))
    vague = any_operand(lambda x: ~np.isfinite(x.value) & (x.bound > 0))
    unknown = any_operand(lambda x: np.isinf(x.bound))
    either_sign = any_operand(lambda x: (x.bound > 0) & (x.bound >= np.abs(x.value)))
    on_pole = (np.isnan(value) | any_operand(lambda x: x.value == 0)) & ~either_sign
    loose = vague | (np.isnan(value) & ~given_nan)
    not_finite = np.where((special | on_pole) & ~unknown, loose * NOT_FINITE, np.inf)
    return np.where(np.isfinite(value), np.where(vague, np.inf, bound), not_finite)


@np.errstate(invalid="ignore")
def differs_from_plain(x: "Bounded", plain: np.ndarray) -> bool:
    """Whether a run on bounded values has strayed from the reference's run on plain ones."""
    if x.shape != plain.shape:
        return True
    apart = np.abs(np.subtract(x.value, plain, dtype=FLOAT64))
    is_lost = np.isnan(x.value) & np.isfinite(plain) & np.isfinite(x.bound)
    return bool((apart > x.slack).any() or is_lost.any())


def _as_number_array(value: Any) -> np.ndarray:
    array = as_array(value)
    if dtypes.kind(array.dtype) not in "biuf":
        cannot_follow(f"{array.dtype} values")
    return array.astype(FLOAT64, copy=False) if dtypes.kind(array.dtype) == "f" else array


def _form(array: np.ndarray) -> tuple[Any, ...]:
    return type(array), array.shape, array.flags.c_contiguous


class Bounded(NDArrayOperatorsMixin):
    """A right kernel's value lies within `bound` of `value`. It is 0 for an input, and inf if unknown."""

    shape = property(lambda self: self.value.shape)
    ndim = property(lambda self: self.value.ndim)
    size = property(lambda self: self.value.size)
    dtype = property(lambda self: self.value.dtype)
    T = property(lambda self: np.transpose(self))
    mT = property(lambda self: np.swapaxes(self, -1, -2))
    is_count = False  # a quotient of single exact integers, which np.arange takes to find its length
    factors: Sequence["Bounded"] = ()  # of an elementwise product, whose sum is then a matrix product
    is_dequantised = False  # fp8 values times scales, which no product cuts again
    labels: np.ndarray | None = None  # of indices that a kernel may choose among ties; 0 for other elements
    of_powers: np.ndarray | None = None  # of a log2: where its operand is exactly a power of two
    if_scaled: np.ndarray | None = None  # of whole numbers: their slack in a kernel that has q*s - zero*s
    scaled: np.ndarray | None = None  # of an input times a literal power of two: its exact values, else NaN
    cast_to: DType | None = None  # of a cast's result: the format whose bits a view shows

    def __init__(self, arithmetic: Arithmetic, value: Any, bound: Any, has_slack: bool = False) -> None:
        self.arithmetic, self.has_slack = arithmetic, has_slack
        self.value, self.bound = _as_number_array(value), as_array(bound).astype(FLOAT64, copy=False)
        if _form(self.bound) != _form(self.value):  # a reshape must be a view of both or neither
            self.bound = np.empty_like(self.value, FLOAT64)
            self.bound[...] = bound

    @property
    def is_float(self) -> bool:
        return self.value.dtype == FLOAT64

    @property
    def is_exact(self) -> bool:
        return not self.bound.any()

    @property
    def may_swap(self) -> Any:
        """Where the bound cannot tell this index from that of an unequal value."""
        return self.labels is not None and self.labels < 0

    @property
    def slack(self) -> np.ndarray:
        """The bound with which it enters arithmetic. A kernel may scale an input first, as in x*k - max*k."""
        if self.has_slack:
            return self.bound
        if self.is_float:
            loss = self.arithmetic.loss(self.value)
            return np.maximum(self.bound, np.where(np.isfinite(loss), loss, 0))
        size = np.abs(self.value.astype(FLOAT64))
        return self.arithmetic.after_jump(self.bound) + self.arithmetic.eps * size * (
            size * self.arithmetic.eps > 4
        )

    def moved(self, move: Callable[[np.ndarray], Any]) -> "Bounded":
        """With its elements picked or rearranged."""
        result = Bounded(self.arithmetic, move(self.value), move(self.bound), self.has_slack)
        result.is_dequantised = self.is_dequantised
        if self.if_scaled is not None:
            result.if_scaled = as_array(move(self.if_scaled))
        if self.scaled is not None:
            result.scaled = as_array(move(self.scaled))
        return result.labelled(move, self)

    def labelled(self, move: Callable[..., Any], *sources: "Bounded") -> "Bounded":
        """With the labels of its `sources`, of which `move` has made it."""
        if not self.is_float and any(x.labels is not None for x in sources):
            self.labels = to_host(move(*(x.all_labels() for x in sources)))
        return self

    def all_labels(self) -> np.ndarray:
        return np.zeros(self.shape, np.int64) if self.labels is None else self.labels

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        if method not in RULES:
            cannot_follow(f"np.{ufunc.__name__}.{method}")
        return RULES[method](self.arithmetic, ufunc, *inputs, **keywords)

    def __array_function__(self, function: Any, types: Any, args: Any, keywords: Any) -> Any:
        name = f"{function.__module__.replace('numpy', 'np')}.{function.__name__}"
        if function not in RULES:
            cannot_follow(name)
        try:
            return RULES[function](self.arithmetic, *args, **keywords)
        except TraceError:
            raise
        except TypeError as error:
            cannot_follow(f"these arguments of {name} ({error})")

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        """Exact integers may leave, to index a table. Anything else would lose its bound."""
        if self.is_float or not self.is_exact:
            cannot_follow(
                "np.asarray, np.array, np.vectorize or an assignment into a plain array",
                "Use the operands as they are, np.stack, np.frompyfunc, or np.zeros_like(x, shape=...).",
            )
        return np.array(self.value, dtype, copy=copy)

    def item(self) -> Any:
        if self.is_float or not self.is_exact:
            cannot_follow("a conversion to a Python number", "Keep the value as an array.")
        return self.value.item()

    def tolist(self) -> Any:
        return self.item() if self.ndim == 0 else [x.tolist() for x in self]

    def __bool__(self) -> bool:
        if not self.is_exact:
            cannot_follow("an `if` on a computed value", "Use np.where.")
        return bool(self.value)

    def __index__(self) -> int:
        if self.ndim or self.value.dtype.kind not in "iu":
            raise TypeError("Only one integer can be an index.")
        return int(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        if self.is_count:
            return float(self.value)
        if self.is_float:
            cannot_follow("float(), or an assignment into a plain array", "Use np.zeros_like(x, shape=...).")
        return float(self.item())

    def __hash__(self) -> int:
        return hash(self.item())

    def __len__(self) -> int:
        return len(self.value)

    def __iter__(self) -> Iterator["Bounded"]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        return RULES["getitem"](self.arithmetic, self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        RULES["setitem"](self.arithmetic, self, key, value)

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            return lambda *args, **keywords: getattr(np, name)(self, *args, **keywords)
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"An array has no attribute {name!r}.")
        cannot_follow(f"an array's .{name}")

    def reshape(self, *shape: Any, **keywords: Any) -> "Bounded":
        return self.moved(lambda x: x.reshape(*shape, **keywords))

    def transpose(self, *axes: Any) -> "Bounded":
        return self.moved(lambda x: x.transpose(*axes))

    def flatten(self) -> "Bounded":
        return self.moved(lambda x: x.flatten())

    def copy(self, order: Any = "C") -> "Bounded":
        return self.moved(lambda x: x.copy(order))

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        return RULES[np.astype](self.arithmetic, self, dtype)

    def view(self, dtype: Any) -> Any:
        return RULES["view"](self.arithmetic, self, dtype)
