"""labkit's own kernel for a PyTorch reference, where the engine reaches."""

from collections.abc import Callable, Sequence
from typing import Any

from labkit.errors import TraceError
from labkit.spec.call import Params
from labkit.spec.signature import Signature
from labkit.trace.nodes import Traced


def traced(
    function: Callable[..., Any], signature: Signature, inputs: Sequence[Traced], params: Params
) -> tuple[Traced, ...]:
    """Raises TraceError, which names the step that is in the way."""
    raise TraceError(f"{signature.op_name} has no kernel.")
