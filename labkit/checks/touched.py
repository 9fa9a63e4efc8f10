"""How much of a mutated input a call touches: a scatter or a cache write leaves nearly all of it alone."""

from collections.abc import Sequence

import numpy as np

from labkit import dtypes
from labkit.checks.oracle import Oracle
from labkit.graph.contract import Call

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
        if not array.size or _fills_sectors(wide[number] != dtypes.widen(array), array.itemsize):
            continue
        # On a constant, an op such as a clamp changes every element or none. A scatter changes its own.
        fills = dtypes.cast(
            np.maximum(_FILLS, 0) if array.dtype.kind in "ub" else np.array(_FILLS), array.dtype
        )
        try:
            low, high = (_results(oracle, arrays, position, fill) for fill in fills)
        except Exception:  # the reference counts on what the array holds
            continue
        written = (low[number] != dtypes.widen(fills)[0]) | (high[number] != dtypes.widen(fills)[1])
        if not written.any() or _fills_sectors(written, array.itemsize):
            continue
        share = float(written.mean())
        outputs[number] = output._replace(share_written=share)
        if all(_same(low[i], high[i]) for i in range(len(outputs)) if i != number):
            is_read = not _same(low[number][written], high[number][written])
            at = operands.index(call.arrays[position])
            operands[at] = operands[at]._replace(share_read=share * is_read)
    return call._replace(operands=tuple(operands), outputs=tuple(outputs))


def _results(
    oracle: Oracle, arrays: Sequence[np.ndarray], position: int, fill: np.ndarray
) -> list[np.ndarray]:
    filled = [np.broadcast_to(fill, x.shape) if i == position else x for i, x in enumerate(arrays)]
    return oracle.unrounded(filled, oracle.case.params)


def _fills_sectors(changed: np.ndarray, itemsize: int) -> bool:
    """Whether the memory would move nearly all of the array anyway, as under a mask."""
    rows = np.atleast_1d(changed)
    starts = np.arange(0, rows.shape[-1], max(1, _SECTOR_BYTES // itemsize))
    return bool(np.logical_or.reduceat(rows, starts, axis=-1).mean() > _NEARLY_ALL)


def _same(first: np.ndarray, second: np.ndarray) -> bool:
    return np.array_equal(first, second, equal_nan=True)
