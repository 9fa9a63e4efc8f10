"""CuPy's arrays under guard, through its allocator."""

from typing import Any

from labkit.backends.base import Allocating
from labkit.checks.allocations.blocks import Blocks
from labkit.checks.guarded import GUARD_BYTES


class _Owner:
    """CuPy's memory takes no weak reference."""

    def __init__(self, memory: Any) -> None:
        self.memory = memory


def guarding_cupy(cupy: Any, blocks: Blocks) -> Allocating:
    cuda = cupy.cuda
    unguarded = cuda.get_allocator()

    def allocate(nbytes: int) -> Any:
        stream = cuda.get_current_stream().ptr
        if not blocks.takes(nbytes, cuda.runtime.getDevice(), stream):
            return unguarded(nbytes)
        blocks.make_room(nbytes)
        owner = _Owner(unguarded(nbytes + 2 * GUARD_BYTES))
        start = owner.memory.ptr
        blocks.add(owner, start, nbytes, stream)
        return cuda.MemoryPointer(cuda.UnownedMemory(start + GUARD_BYTES, nbytes, owner, blocks.device), 0)

    return cuda.using_allocator(allocate)
