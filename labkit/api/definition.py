"""An op as its author has defined it. Only this package knows in which way that was."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from labkit.dtypes import DType
from labkit.spec.call import Params
from labkit.spec.contract import Contract, Origin, Output, Parameters
from labkit.spec.signature import Operand, Signature
from labkit.trace.nodes import Traced


@dataclass(frozen=True, eq=False)
class OpDefinition(ABC):
    name: str
    signature: Signature
    outputs: tuple[Output, ...]
    dtypes: tuple[DType, ...]
    reference: Callable[..., Any] | None  # None: the op's own steps one by one, or their references
    parameters: Parameters
    # As in NumPy's sum: where `out` is a wider float, that is the default of `dtype`.
    accumulates_in_out: bool = field(default=False, kw_only=True)
    usual_dtypes: "tuple[DType, ...]" = field(default=(), kw_only=True)  # checked and timed by default
    usual_wrt: tuple[str, ...] | None = field(default=None, kw_only=True)  # for `grad`, if not all the floats
    origin: ClassVar[Origin | None] = None
    why_no_kernel: ClassVar[str] = ""

    @property
    def has_kernel(self) -> bool:
        return not self.why_no_kernel

    def declaration(self) -> str:
        """For `print`, where labkit has arrived at it and not the user."""
        return ""

    def gradient(self, name: str, wrt: tuple[str, ...] | None) -> "OpDefinition | None":
        """Its backward pass, if that does not come from its trace."""
        return None

    @abstractmethod
    def resolve(self, params: Params) -> Contract:
        """For calls that name `params`."""

    @abstractmethod
    def trace(self, inputs: Sequence[Traced], params: Params) -> tuple[Traced, ...]:
        """The graph of each output. `params` need not hold those that have defaults."""

    def _supplied(self, params: Params) -> list[Operand]:
        """The operands that a case must supply when it names `params`."""
        left_out = self.signature.defaults.keys() - self.signature.optional
        return [x for x in self.signature.supplied(params) if x.name not in left_out]

    def _contract(self, operands: Sequence[Operand], infer: Any, **facts: Any) -> Contract:
        facts = {"outputs": self.outputs, "parameters": self.parameters, "origin": self.origin, **facts}
        return Contract(self.name, self.signature, operands, dtypes=self.dtypes, infer=infer, **facts)

    def _apply_reference(self, inputs: Sequence[Any], params: Params) -> tuple[Any, ...]:
        assert self.reference is not None
        args, keywords = self.signature.arrange(inputs, params)
        result = self.reference(*args, **keywords)
        return result if isinstance(result, tuple) else (result,)
