"""A library's own form of an op that labkit knows, as a baseline."""

from collections.abc import Callable
from typing import Any

from labkit.bench.forms import JaxForms, LigerForms, NumPyForms, TorchForms
from labkit.checks.impl import Peer
from labkit.errors import Unsupported
from labkit.graph.op import Op
from labkit.ops import NAMED


def is_known(op: Op) -> bool:
    return NAMED.get(op.name) is op


def peer_for(library: str, op: Op) -> Peer:
    if not is_known(op):
        raise ValueError(
            f"labkit does not know {op.name} in {library}. Pass lk.Peer({library!r}, function) as an impl."
        )
    forms = {"torch": TorchForms, "jax": JaxForms, "liger": LigerForms}.get(
        library.partition(".")[0], NumPyForms
    )
    return _KnownForm(library, forms(library).form(op))


class _KnownForm(Peer):
    """The call is the library's own, so if it raises, the library lacks the case."""

    is_known_form = True

    def run(self, bind: Callable[[], Callable[[], Any]]) -> Any:
        try:
            return super().run(bind)
        except (MemoryError, Unsupported):
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error).strip()[:200]}"
            raise Unsupported(f"{self.library} raises {cause}") from error
