"""Watching users' kernels on the host for unordered writes to one address."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from labkit.backends.host.shared_arrays import SharedArrays

_found: ContextVar[list[str] | None] = ContextVar("host_races", default=None)


@contextmanager
def watch() -> Iterator[list[str]]:
    """Run users' kernels in an instrumented build. The list gets the first race of each launch, in words."""
    found: list[str] = []
    token = _found.set(found)
    try:
        yield found
    finally:
        _found.reset(token)


def is_watching() -> bool:
    return _found.get() is not None


def report(race: str) -> None:
    if (found := _found.get()) is not None:
        found.append(race)


def describe(
    kernel: str,
    arrays: SharedArrays,
    writers: Sequence[tuple[list[int], list[int], int]],
    space: str,
    offset: int,
) -> str:
    """From the scheduler's account. A global offset counts from the start of the arrays' memory."""
    if space != "global":
        place = f"byte {offset} of the {space} memory"
    elif 0 <= offset < arrays.size:
        place = arrays.locate(offset)
    else:
        place = "a __device__ variable"
    first, second = (
        f"thread {tuple(thread)} of block {tuple(block)}{' (with an atomic)' if is_atomic else ''}"
        for block, thread, is_atomic in writers
    )
    return f"a race in {kernel}, at {place}: {first} and {second} write different values, in no fixed order"
