"""What an op promises. Cases, checks and sweeps know an op by this alone."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

from labkit import dtypes
from labkit.dtypes import DType
from labkit.layout import Layout, Shape
from labkit.spec.dimensions import Dims, Domain, Sizes
from labkit.spec.signature import Operand, Signature

Params = Mapping[str, Any]
# Given a step's value, its dtype, its `ulp` and `atol`, and whether it rounds.
Rounding = Callable[[Any, DType, int, float, bool], Any]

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

    def budget(self, dtype: DType) -> Any:
        return _for_dtype(self.ulp, dtype)

    def in_call(self, dtype: DType, shape: Shape | None, promoted: DType) -> "CallOutput":
        budget, atol = self.budget(promoted), _for_dtype(self.atol, promoted)
        ulp = budget if budget != AUTO and dtypes.kind(dtype) in "fc" else 0
        return CallOutput(dtype, shape, ulp, atol, budget == AUTO, self.name, returned=not self.mutated)


def _for_dtype(tolerance: Any, dtype: DType) -> Any:
    return tolerance.get(dtype, 0) if isinstance(tolerance, Mapping) else tolerance


@dataclass(frozen=True)
class Samples:
    """The values that cases give to an op's parameters, where the user gives none."""

    usual: Params = field(default_factory=dict)  # in every case
    varied: Sequence[Params] = ()  # each in a case of its own
    huge: Params = field(default_factory=dict)  # with which a few rows pass 2^31 elements
    dtype: str = ""  # the parameter that names the result's dtype
    axis: str = ""  # the parameter that says where the shorter operand starts
    along: str = ""  # the parameter that says along which axis the op works
    fill: float = 3  # for a fill operand among floats
    picks: bool = False  # it only compares, so that right kernels agree on any special value
    adds: bool = False  # it only adds, so that they agree on +inf. Right softmaxes do not

    def __contains__(self, name: str) -> bool:
        return name in (self.dtype, self.axis) or any(name in each for each in self.varied)


class CallOutput(NamedTuple):
    dtype: DType
    shape: Shape | None  # None where only the reference's result tells it
    ulp: int
    atol: float
    auto: bool = False
    name: str = ""
    returned: bool = True  # else it is the new value of a mutated input
    written_to: int | None = None  # which of the input arrays it replaces
    share_written: float = 1  # of its elements


class CallOperand(NamedTuple):
    name: str
    role: str
    layout: Layout | None  # None for a number
    axes: Shape | None = None  # where its dimensions lie in the result, if that has a meaning
    domain: Domain | None = None
    share_read: float = 1  # of its elements
    gathers: bool = False  # an index that picks what is read
    declared: Operand = Operand("")


class Call(NamedTuple):
    """What a contract says of one call."""

    operands: tuple[CallOperand, ...]
    outputs: tuple[CallOutput, ...]
    promoted: DType  # in which the operands meet
    sizes: Sizes = MappingProxyType({})  # of the named dimensions
    flops: int | None = None
    declared_bytes: int | None = None
    reduces: bool = False  # labkit's own kernel does
    largest_step: int = 0  # in elements, if it does
    # For a chain with no reference: its steps', given the inputs, the parameters and a Rounding.
    by_steps: Callable[[Sequence[Any], Params, Rounding], tuple[Any, ...]] | None = None

    @property
    def arrays(self) -> list[CallOperand]:
        return [x for x in self.operands if x.layout]

    @property
    def returned(self) -> list[CallOutput]:
        return [x for x in self.outputs if x.returned]

    @property
    def overwritten(self) -> list[int]:
        """Which of the input arrays the call writes to."""
        return [x.written_to for x in self.outputs if x.written_to is not None]

    @property
    def mutated(self) -> list[int]:
        """Those of them whose new values are not returned."""
        return [x.written_to for x in self.outputs if x.written_to is not None and not x.returned]

    @property
    def elements(self) -> int:
        """Of the largest output whose shape is known."""
        return max((prod(x.shape) for x in self.outputs if x.shape is not None), default=0)

    @property
    def nbytes(self) -> int:
        """The least that a kernel must move: what it reads, once, and its outputs."""
        if self.declared_bytes is not None:
            return self.declared_bytes
        known = (x for x in self.outputs if x.shape is not None)
        return self.bytes_read + round(
            sum(x.share_written * prod(x.shape or ()) * x.dtype.itemsize for x in known)
        )

    @property
    def bytes_read(self) -> int:
        read = (x.share_read * x.layout.size * x.layout.dtype.itemsize for x in self.operands if x.layout)
        return round(sum(read))

    @property
    def added_axes(self) -> list[int]:
        """The axes of the first output along which no operand lies."""
        covered = {axis for x in self.operands for axis in x.axes or ()}
        return [axis for axis in range(len(self.outputs[0].shape or ())) if axis not in covered]


@dataclass(frozen=True, eq=False)
class Contract(ABC):
    name: str
    signature: Signature
    outputs: tuple[Output, ...]
    dtypes: tuple[DType, ...]
    reference: Callable[..., Any] | None  # None: the op's own steps one by one, or their references
    samples: Samples
    # A result's element depends only on the operands' elements there, and on its place along added axes.
    pointwise: bool = field(default=False, kw_only=True)
    # As in NumPy's sum: where `out` is a wider float, that is the default of `dtype`.
    accumulates_in_out: bool = field(default=False, kw_only=True)

    # Of a gradient: the op that it belongs to, whose operands follow the cotangents.
    forward: "Contract | None" = field(default=None, kw_only=True)

    has_kernel: ClassVar[bool] = True
    broadcasts: ClassVar[bool] = True  # else its operands' shapes follow from their dimensions
    converts_operands: ClassVar[bool] = False  # to the promoted dtype, before the reference sees them

    @property
    def cotangent_count(self) -> int:
        return len(self.signature.inputs) - len(self.forward.signature.inputs) if self.forward else 0

    def operands(self, params: Params) -> list[Operand]:
        """Those that a case must supply when it names `params`."""
        return [x for x in self.signature.supplied(params) if x.name not in self.signature.defaults]

    def reduces(self, params: Params) -> bool:
        return False

    def samples_for(self, params: Params) -> Samples:
        return self.samples

    @abstractmethod
    def infer(self, operands: Sequence[Any], params: Params) -> Call:
        """For a Layout or a number an operand. Raises one of REFUSALS if the op does not take them."""

    @abstractmethod
    def trace(self, inputs: Sequence[Any], params: Params) -> tuple[Any, ...]:
        """The graph of each output. `params` need not hold those that have defaults."""

    def is_count(self, name: str) -> bool:
        """Whether that parameter takes whole numbers, going by its default and its sample."""
        usual = {**self.signature.param_defaults, **self.samples.usual}
        return name in (self.samples.axis, self.samples.along) or type(usual.get(name)) is int

    def bind(self, operands: Sequence[Any], params: Params) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """All the inputs and all the parameters of a call, defaults included."""
        return self.signature.bind(*self.signature.arrange(operands, params))

    def apply_reference(self, inputs: Sequence[Any], params: Params) -> tuple[Any, ...]:
        assert self.reference is not None
        args, keywords = self.signature.arrange(inputs, params)
        result = self.reference(*args, **keywords)
        return result if isinstance(result, tuple) else (result,)
