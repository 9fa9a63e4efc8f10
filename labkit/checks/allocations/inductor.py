"""The buffers of Inductor's generated code, which it allocates past PyTorch's dispatcher."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any


@contextmanager
def through_dispatcher(torch: Any) -> Iterator[None]:
    """Within it, the code that Inductor has already loaded allocates with `torch.empty_strided`."""

    def allocate(device: str, shape: Any, strides: Any, dtype: Any) -> Any:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    cache = getattr(sys.modules.get("torch._inductor.codecache"), "PyCodeCache", None)
    scopes = [module.__dict__ for module in getattr(cache, "modules", ())]
    replaced = []
    for device in ("cpu", "cuda"):
        name = f"empty_strided_{device}"
        direct = getattr(torch._C._dynamo.guards, f"_{name}", None)
        for scope in scopes:
            if direct and scope.get(name) is direct:
                replaced.append((scope, name, direct))
                scope[name] = partial(allocate, device)
    try:
        yield
    finally:
        for scope, name, direct in replaced:
            scope[name] = direct
