"""How much of a mutated input a call touches: a scatter or a cache write leaves nearly all of it alone."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from labkit import dtypes
from labkit.reference.oracle import Oracle
from labkit.spec.call import Call

_SECTOR_BYTES = 32
_NEARLY_ALL = 0.9
_FILLS = (-7, 100)  # to either side of plain values, so that a scatter of maxima or minima changes one


def with_touched(
    call: Call, oracle: Oracle, arrays: Sequence[np.ndarray], wide: Sequence[np.ndarray]
) -> Call:
    """`call` with the shares that it reads and writes. `wide` is what the oracle gives for `arrays`."""
    operands, outputs = list(call.operands), list(call.outputs)
    for number, output in enumerate(call.outputs):
        position = output.written_to
        if output.returned or position is None:
            continue
        array = arrays[position]
        changed = ~np.isclose(wide[number], dtypes.widen(array), 0, 0, equal_nan=True)
        if not array.size or _fills_sectors(changed, array.itemsize):
            continue
        with suppress(Exception):  # the reference counts on what the array holds
            read, written = _shares(_Probe(oracle, arrays, position), number, changed, wide)
            at = operands.index(call.arrays[position])
            operands[at] = operands[at]._replace(share_read=min(read, operands[at].share_read))
            outputs[number] = output._replace(share_written=written)
    return call._replace(operands=tuple(operands), outputs=tuple(outputs))


class _Probe(NamedTuple):
    oracle: Oracle
    arrays: Sequence[np.ndarray]
    position: int  # of the mutated array

    def results(self, content: np.ndarray) -> list[np.ndarray]:
        given = [
            np.broadcast_to(content, x.shape) if i == self.position else x for i, x in enumerate(self.arrays)
        ]
        return self.oracle.unrounded(given)


def _shares(
    probe: _Probe, number: int, changed: np.ndarray, wide: Sequence[np.ndarray]
) -> tuple[float, float]:
    """Of the array, that are read and written. `number` is its place among the outputs."""
    array = probe.arrays[probe.position]
    fills = dtypes.cast(np.maximum(_FILLS, 0) if array.dtype.kind in "ub" else np.array(_FILLS), array.dtype)
    # On a constant, an op such as a clamp changes every element or none. A scatter changes its own.
    low, high = (probe.results(fill) for fill in fills)
    written = (low[number] != dtypes.widen(fills)[0]) | (high[number] != dtypes.widen(fills)[1])
    if not written.any() or (changed & ~written).any() or _fills_sectors(written, array.itemsize):
        return 1, 1

    def agree(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> bool:
        parts = [written if i == number else ... for i in range(len(wide))]
        each = zip(first, second, parts, strict=True)
        return all(np.array_equal(x[part], y[part], equal_nan=True) for x, y, part in each)

    share = float(written.mean())
    if not all(agree(wide, probe.results(np.where(written, array, fill))) for fill in fills):
        return 1, share  # it reads other elements too, and there is no telling how many
    return 0 if agree(low, high) else share, share


def _fills_sectors(changed: np.ndarray, itemsize: int) -> bool:
    """Whether the memory would move nearly all of the array anyway, as under a mask."""
    rows = np.atleast_1d(changed)
    starts = np.arange(0, rows.shape[-1], max(1, _SECTOR_BYTES // itemsize))
    return bool(np.logical_or.reduceat(rows, starts, axis=-1).mean() > _NEARLY_ALL)
