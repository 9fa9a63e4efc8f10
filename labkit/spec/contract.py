"""What an op promises. Cases, checks and sweeps know an op by this alone."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from labkit import dtypes
from labkit.dtypes import DType
from labkit.layout import Layout, Shape
from labkit.spec.call import Call, CallOutput, Params
from labkit.spec.dimensions import Dims, Listed
from labkit.spec.signature import Operand, Signature

# What an op raises for operands that it does not take. A chain may index a shape that is too short.
REFUSALS = (TypeError, ValueError, OverflowError, IndexError)
AUTO = "auto"  # as a budget: a bound for each element, derived from the reference
RANKS = (2, 1, 3, 4, 5, 6)  # of small calls that find out what an op takes. A chain may count on one


class Output(NamedTuple):
    """One result of every call."""

    dtype: DType | None = None  # None: it follows from the call
    ulp: Any = 0  # a count or AUTO, or a dict of those by the dtype that the op computes in
    atol: Any = 0  # a number, or such a dict
    name: str = ""
    dims: Dims | None = None
    mutated: bool = False  # it is the new value of the input of that name

    def budget(self, dtype: dtypes.DTypeLike) -> Any:
        return _for_dtype(self.ulp, dtypes.as_dtype(dtype))

    def in_call(self, dtype: DType, shape: Shape | None, promoted: DType) -> CallOutput:
        budget, atol = self.budget(promoted), _for_dtype(self.atol, promoted)
        ulp = budget if budget != AUTO and dtypes.kind(dtype) in "fc" else 0
        return CallOutput(dtype, shape, ulp, atol, budget == AUTO, self.name, returned=not self.mutated)


def _for_dtype(tolerance: Any, dtype: DType) -> Any:
    return tolerance.get(dtype, 0) if isinstance(tolerance, Mapping) else tolerance


@dataclass(frozen=True)
class Parameters:
    """What an op's parameters are, and the values that cases give them where the user gives none."""

    axis: str = ""  # the one that says along which axis the op works
    start: str = ""  # the one that says at which axis the shorter operand starts
    dtype: str = ""  # the one that names the result's dtype
    sizes: Sequence[str] = ()  # those that are the size of an input's dimension, or have listed sizes
    usual: Params = field(default_factory=dict)  # in every case
    given: Params = field(default_factory=dict)  # as if every check and sweep had them in its `params`
    varied: Sequence[Params] = ()  # each in a case of its own
    huge: Params = field(default_factory=dict)  # with which a few rows pass 2^31 elements
    axes: Sequence[int] = ()  # values of `axis` that take paths of their own, so that most cases get each
    fill: float = 3  # for a fill operand among floats

    def are_tried(self, name: str) -> bool:
        """Whether cases give that parameter several values."""
        return name in (self.axis, self.start, self.dtype) or any(name in each for each in self.varied)


class Cost(Protocol):
    """Of an op's reference."""

    @property
    def loops(self) -> bool:
        """Whether it takes more steps on larger arrays."""

    def at(self, sizes: Mapping[str, int]) -> float:
        """In elements of all its steps."""


class Origin(NamedTuple):
    """Of an op that is made of another library's function. A plain callable gets that library's arrays."""

    library: str
    function: Callable[..., Any]
    examples: Sequence[Layout]  # of the operands of the call that the user cares for
    as_function: Callable[[Any], Callable[..., Any]]  # for an impl, which may be a module with weights
    untried: Sequence[str] = ()  # what no generated case covers, for the verdict


@dataclass(frozen=True, eq=False)
class Contract:
    """Of an op under one choice of its parameters. `op.contract(params)` resolves it, once."""

    name: str
    signature: Signature
    operands: Sequence[Operand]  # those that a case supplies, with the roles and dimensions that they need
    outputs: Sequence[Output]
    dtypes: Sequence[DType]
    parameters: Parameters
    # From a Layout or a number for each operand, and the parameters. Raises one of REFUSALS.
    infer: Callable[[Sequence[Any], Params], Call]
    rank: int = 2  # at which it takes a small call
    broadcasts: bool = True  # operands may be numbers, and differ in dtype and from their dimensions
    by_rows: bool = False  # a result may combine the elements along any dimension
    pointwise: bool = False  # it takes any shape, and treats all elements alike
    special_rows: str = ""  # one more family of hard rows, on which its right kernels all agree
    has_run: bool = True  # false if its reference has raised on a small case with these parameters
    sizes: Listed = field(default_factory=dict)  # for which it is defined
    limits: Mapping[str, range] = field(default_factory=dict)  # within which its reference takes a size
    origin: Origin | None = None
    cost: Cost | None = None
    primal: "Contract | None" = None  # of a gradient: its op's, whose operands follow the cotangents

    @property
    def arrays(self) -> list[Operand]:
        return [x for x in self.operands if x.role != "fill"]

    @property
    def cotangents(self) -> list[Operand]:
        return list(self.operands[: -len(self.primal.operands)]) if self.primal else []

    def given_sizes(self, params: Params) -> dict[str, int]:
        """Those that `params` give, and the defaults of the parameters that have no listed sizes."""
        defaults = {name: n for name, n in self.signature.param_defaults.items() if name not in self.sizes}
        return {name: n for name, n in {**defaults, **params}.items() if name in self.parameters.sizes}

    def is_count(self, name: str) -> bool:
        """Whether that parameter takes whole numbers, going by its default and its usual value."""
        usual = {**self.signature.param_defaults, **self.parameters.usual}
        counts = self.parameters.axis, self.parameters.start, *self.parameters.sizes
        return name in counts or type(usual.get(name)) is int
