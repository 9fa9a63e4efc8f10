"""A call under torch.compile. Importing this imports Dynamo, which takes seconds."""

from typing import Any

import torch

from labkit.api.pytorch import eager

_bind_and_call = torch.compiler.disable(eager.bind_and_call)


@torch.compiler.allow_in_graph
def in_graph(label: str, /, *args: Any, **keywords: Any) -> Any:
    """Dynamo does not look inside, and so nothing is cached on disk under an op's mere name."""
    return _bind_and_call(eager.ops[label], args, keywords)
