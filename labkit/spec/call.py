"""What a contract says of one call: its operands, its outputs, its reference and its bytes."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from types import MappingProxyType
from typing import Any, NamedTuple

from labkit import dtypes
from labkit.dtypes import DType
from labkit.layout import Layout, Shape
from labkit.spec.dimensions import Domain, Sizes
from labkit.spec.products import Products
from labkit.spec.signature import PROMOTED, Operand

Params = Mapping[str, Any]
# Given a step's value, its dtype, its `ulp` and `atol`, and whether it rounds.
Rounding = Callable[[Any, DType, int, float, bool], Any]
# From all the inputs, with floats widened, and all the parameters, to each output before it is rounded.
Reference = Callable[[Sequence[Any], Params], tuple[Any, ...]]


class CallOutput(NamedTuple):
    dtype: DType
    shape: Shape | None
    ulp: int
    atol: float
    auto: bool = False
    name: str = ""
    returned: bool = True  # else it is the new value of a mutated input
    written_to: int | None = None  # which of the input arrays it replaces
    share_written: float = 1  # of its elements
    is_exact: bool = False  # no right kernel rounds it otherwise, so "auto" allows nothing
    any_zero: bool = False  # it may have either sign
    falls_back: bool = False  # to the bound, if on this call's data the reference is not exact after all
    is_open: bool = False  # its shape is a forecast, or None. The reference's result decides

    def as_exact(self, picks_zeros: bool) -> "CallOutput":
        any_zero = self.auto and picks_zeros
        return self._replace(auto=False, is_exact=True, any_zero=any_zero, falls_back=self.auto)


class CallOperand(NamedTuple):
    name: str
    role: str
    layout: Layout | None  # None for a number
    axes: Shape | None = None  # where its dimensions lie in the result, if that has a meaning
    domain: Domain | None = None
    share_read: float = 1  # of its elements
    gathers: bool = False  # an index that picks what is read
    declared: Operand = Operand("")
    known: Params = MappingProxyType({})  # the call's sizes and parameters, from which its values are drawn
    is_length: bool = False  # an index that says how much is read. The call's bytes count the most


class Separable(NamedTuple):
    """Axes of the results along which all elements are computed alike, each from its own operands."""

    axes: Shape = ()
    steps: object = None  # equal for two calls that differ only in their sizes


class Call(NamedTuple):
    operands: tuple[CallOperand, ...]
    outputs: tuple[CallOutput, ...]
    promoted: DType  # in which the operands meet
    reference: Reference | None  # None: the op itself, with a launch for each step
    by_steps: Reference | None = None  # where it has none: its steps' references, in turn
    converts: bool = False  # its operands to `promoted`, before the reference sees them
    by_rows: bool = False  # a result may combine elements. Its operands then have dimensions
    sizes: Sizes = MappingProxyType({})  # of those
    largest_step: int = 0  # of its reference, in elements
    separable: Separable = Separable()
    flops: int | None = None  # as declared
    products: Callable[[], Products] | None = None  # counts those of its reference
    declared_bytes: int | None = None
    shares_needed: Callable[[], Sequence[float]] | None = None  # of each operand, as its trace shows
    canonical: Callable[..., Any] | None = None  # puts the outputs into one order
    is_translated: bool = False  # on bounded values, its reference goes by other rules than on plain ones
    # From the reference's arguments and the number of an output that falls back, to whether it need not.
    is_exact_on: Callable[[Sequence[Any], Params, int], bool] = lambda *given: True

    @property
    def arrays(self) -> list[CallOperand]:
        return [x for x in self.operands if x.layout]

    @property
    def numbers(self) -> list[DType]:
        """The dtypes of the arrays that are neither indices nor masks."""
        return [x.layout.dtype for x in self.operands if x.layout and x.role in PROMOTED]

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
    def quantises(self) -> bool:
        """Whether it makes one-byte numbers of wider floats."""
        inputs = [x.layout.dtype for x in self.operands if x.layout]
        has_floats = any(dtypes.kind(x) == "f" and x.itemsize > 1 for x in inputs)
        return has_floats and any(x.dtype.itemsize == 1 and x.dtype != dtypes.BOOL for x in self.outputs)

    @property
    def elements(self) -> int:
        """Of the largest output whose shape is known."""
        return max((prod(x.shape) for x in self.outputs if x.shape is not None), default=0)

    @property
    def nbytes(self) -> int:
        """The least that a kernel must move: what it reads, once, and its outputs."""
        if self.declared_bytes is not None:
            return self.declared_bytes
        written = (
            x.share_written * prod(x.shape) * x.dtype.itemsize for x in self.outputs if x.shape is not None
        )
        return self.bytes_read + round(sum(written))

    @property
    def bytes_read(self) -> int:
        needed = self.shares_needed() if self.shares_needed else [1] * len(self.operands)
        shares = [(min(x.share_read, n), x.layout) for x, n in zip(self.operands, needed, strict=True)]
        return round(sum(share * x.size * x.dtype.itemsize for share, x in shares if x))

    @property
    def added_axes(self) -> list[int]:
        """The axes of the first output along which no operand lies."""
        covered = {axis for x in self.operands for axis in x.axes or ()}
        return [axis for axis in range(len(self.outputs[0].shape or ())) if axis not in covered]
