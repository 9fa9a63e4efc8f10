"""The order in which the host runs a user kernel's blocks, warps and lanes. A right kernel suits them all."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from labkit.errors import unknown_name

# In the sequence of `Order` in shim/order.h.
ORDERS: tuple[str, ...] = (
    "warps and blocks in ascending order",
    "warps and blocks in reverse order",
    "warps and blocks in shuffled order",
)


@dataclass
class Usage:
    order: str
    launches: int = 0  # of users' kernels on the host, failed ones too


_open: ContextVar[tuple[Usage, ...]] = ContextVar("host_orders", default=())


@contextmanager
def use(order: str) -> Iterator[Usage]:
    """Run users' kernels in this order, and count their launches."""
    if order not in ORDERS:
        raise unknown_name("order", order, ORDERS)
    usage = Usage(order)
    token = _open.set((*_open.get(), usage))
    try:
        yield usage
    finally:
        _open.reset(token)


def begin_launch() -> int:
    """Count a launch in every open context, and return its order's place in ORDERS."""
    usages = _open.get()
    for usage in usages:
        usage.launches += 1
    return ORDERS.index(usages[-1].order) if usages else 0
