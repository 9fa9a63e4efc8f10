"""A library's own form of a built-in or of a chain of them, as a baseline."""

import inspect
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from labkit.api.gradient import Gradient
from labkit.api.op import Op
from labkit.api.transcript import is_chain
from labkit.cases import layers
from labkit.cases.case import Case
from labkit.errors import Unsupported, unknown_name
from labkit.frameworks import ADAPTERS, is_installed
from labkit.frameworks.base import Adapter
from labkit.frameworks.jax import JaxBackward
from labkit.frameworks.torch_autograd import (
    CompiledTorchBackward,
    CompiledTorchBothPasses,
    TorchBackward,
    TorchBothPasses,
    Wrt,
)
from labkit.impls.binding import mutated_by, wrt_of
from labkit.impls.impl import Impl, Peer
from labkit.impls.peers import liger_layers
from labkit.impls.peers.chain_form import chain_form
from labkit.impls.peers.forms import JaxForms, LigerForms, NumPyForms, TorchForms
from labkit.ops import NAMED

_FORMS = {"torch": TorchForms, "torch.compile": TorchForms, "jax": JaxForms, "liger": LigerForms}
_BACKWARDS: dict[str, Callable[..., Adapter]] = {
    "torch": TorchBackward,
    "torch.compile": CompiledTorchBackward,
    "jax": JaxBackward,
    "liger": TorchBackward,
}
_BOTH_PASSES: dict[str, Callable[..., Adapter]] = {
    "torch": TorchBothPasses,
    "torch.compile": CompiledTorchBothPasses,
    "liger": TorchBothPasses,
}


def is_known(op: Op) -> bool:
    primal = op.primal if isinstance(op, Gradient) else op
    return NAMED.get(primal.name) is primal


def peer_for(library: str, op: Op, case: Case | None = None, both_passes: bool = False) -> Peer:
    """A user's chain has a form only for a given `case`. `both_passes`: a gradient's runs forwards too."""
    if library not in ADAPTERS:
        raise unknown_name("peer", library, ADAPTERS)
    if (origin := op.definition.origin) and library.partition(".")[0] == origin.library:
        if isinstance(op, Gradient):
            return gradient_peer(library, origin.function, wrt_of(op), both_passes, mutated_by(op.primal))
        return _KnownForm(library, origin.function)
    if name := layers.name_of(op.primal if isinstance(op, Gradient) else op):
        return _layer_peer(library, name, op, both_passes)
    if not is_known(op):
        return _KnownForm(library, _users_form(library, op, case))
    if isinstance(op, Gradient):
        return _builtin_gradient_peer(library, op, both_passes)
    return _KnownForm(library, _forms(library).form(op))


def _forms(library: str) -> NumPyForms:
    return _FORMS.get(library, NumPyForms)(library)


def _users_form(library: str, op: Op, case: Case | None) -> Callable[..., Any]:
    if not case or not is_chain(op.definition):
        raise ValueError(
            f"labkit does not know {op.name} in {library}. Pass lk.Peer({library!r}, function) as an impl."
        )
    try:
        return chain_form(op, case, _forms(library))
    except Unsupported as reason:
        return partial(_lacking, str(reason))


def _layer_peer(library: str, name: str, op: Op, both_passes: bool) -> Peer:
    if library != "liger":
        return _KnownForm(library, partial(_lacking, f"the layers are written in PyTorch, not in {library}"))
    if not (form := liger_layers.FORMS.get(name)):
        return _KnownForm(library, partial(_lacking, liger_layers.LACKING.get(name, f"Liger has no {name}")))
    overwrites = liger_layers.OVERWRITES.get(name, ())
    if isinstance(op, Gradient):
        return gradient_peer(library, form, wrt_of(op), both_passes, overwrites)
    return _KnownForm(library, form, overwrites)


def _builtin_gradient_peer(library: str, op: Gradient, both_passes: bool) -> Peer:
    form = _forms(library).form(op.primal)
    if (library, op.primal.name) != ("liger", "cross_entropy"):
        return gradient_peer(library, form, wrt_of(op), both_passes)
    if both_passes:
        return gradient_peer(library, form, wrt_of(op), both_passes, overwrites=("logits",))
    return _KnownForm(library, partial(_lacking, "Liger computes this gradient in its forward pass"))


def gradient_peer(
    library: str, function: Callable[..., Any], wrt: Wrt, both_passes: bool, overwrites: tuple[str, ...] = ()
) -> Peer:
    """The library's own derivative of a function. `wrt` counts its arguments; None takes the float arrays."""
    if library not in _BACKWARDS:
        return _KnownForm(library, partial(_lacking, f"{library} has no autodiff"))
    if both_passes and library not in _BOTH_PASSES:
        reason = f"the other impls are timed with their forward pass, of which {library} would drop a part"
        return _KnownForm(library, partial(_lacking, reason))
    return _KnownGradient(library, function, wrt, both_passes, overwrites)


def _lacking(reason: str, /, *args: Any, **keywords: Any) -> Any:
    raise Unsupported(reason)


class _KnownForm(Peer):
    """The call is the library's own, so if it raises, the library lacks the case."""

    is_known_form = True

    def __init__(self, library: str, function: Callable[..., Any], overwrites: tuple[str, ...] = ()) -> None:
        Impl.__init__(self, function, library, library, baseline=True, overwrites=overwrites)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.library, self.function, self.overwrites)

    def run(self, bind: Callable[[], Callable[[], Any]]) -> Any:
        try:
            return super().run(bind)
        except (MemoryError, Unsupported):
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error).strip()[:200]}"
            raise Unsupported(f"{self.library} raises {cause}") from error


class _KnownGradient(_KnownForm):
    def __init__(
        self,
        library: str,
        function: Callable[..., Any],
        wrt: Wrt,
        both_passes: bool,
        overwrites: tuple[str, ...] = (),
    ) -> None:
        Impl.__init__(
            self, function, library, library, baseline=True, overwrites=overwrites, autograd=both_passes
        )
        self._wrt = wrt

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.library, self.function, self._wrt, self.autograd, self.overwrites)

    def _signature(self) -> inspect.Signature:
        cotangent = inspect.Parameter("cotangent", inspect.Parameter.POSITIONAL_ONLY)
        return inspect.Signature([cotangent, *super()._signature().parameters.values()])

    @cached_property
    def adapter(self) -> Adapter:
        if not is_installed(self.name):
            raise Unsupported(f"{self.name} is not installed")
        return (_BOTH_PASSES if self.autograd else _BACKWARDS)[self.name](self.function, self._wrt)
