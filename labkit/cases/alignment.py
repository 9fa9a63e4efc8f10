"""How well a case's arrays are aligned, and the nearest case that is aligned better."""

from collections.abc import Iterable
from dataclasses import replace
from math import gcd, prod

from labkit.cases.case import IN_PLACE, ArraySpec, Case
from labkit.cases.layouts import place
from labkit.layout import ceil_div
from labkit.spec.call import Call

MOST_ALIGNED = 256  # bytes, as buffers are


def alignment(arrays: Iterable[ArraySpec]) -> int:
    """In bytes: of each array's address, and of the pitch of each that has gaps between its rows."""
    found = MOST_ALIGNED
    for x in (x for x in arrays if 0 not in x.shape):
        length, offset, strides = place(x.shape, x.layout)
        used = sorted(abs(stride) for stride, size in zip(strides, x.shape, strict=True) if size > 1)
        pitches = used[1:] if length - offset > prod(x.shape) else []
        found = gcd(found, *(n * x.dtype.itemsize for n in (offset, *pitches)))
    return found


def with_outs(case: Case, call: Call) -> list[ArraySpec]:
    outs = [] if case.out.startswith(IN_PLACE) else call.returned
    return [*case.arrays, *(ArraySpec(x.dtype, x.shape or (), case.out) for x in outs)]


def aligned_to(case: Case, nbytes: int) -> Case:
    """Arrays at an offset and cropped ones move to the next multiple. Other views stay as they are."""
    operands = [_aligned(x, nbytes) if isinstance(x, ArraySpec) else x for x in case.operands]
    out = f"offset:{nbytes}" if nbytes > 1 and case.out.startswith("offset") else case.out
    return replace(case, operands=operands, out=out)


def _aligned(x: ArraySpec, nbytes: int) -> ArraySpec:
    if alignment([x]) >= nbytes:
        return x
    lanes = nbytes // x.dtype.itemsize
    if x.layout.startswith("offset"):
        return x._replace(layout=f"offset:{ceil_div(place(x.shape, x.layout).offset, lanes) * lanes}")
    if x.layout == "cropped":
        return x._replace(layout=f"cropped:{lanes - x.shape[-1] % lanes}")
    return x
