"""How much faster, and how sure: the statistics of a comparison."""

import math
from collections.abc import Sequence
from functools import cache
from statistics import median
from typing import NamedTuple

from labkit.runs.rows import Row

CONFIDENCE = 0.99
# Two graphs of one kernel can differ by about 1% in every round, which no number of rounds averages away.
PAIRED_FLOOR = 0.015
# Timings that were not interleaved also differ by clocks, temperature and the placement of their buffers.
UNPAIRED_FLOOR = 0.05
# From this percentage of copy speed, a case's time is taken to follow the speed of the memory.
MEMORY_BOUND = 50


class Speedup(NamedTuple):
    ratio: float  # time before / time after
    low: float | None = None  # no interval: the timings were not paired
    high: float | None = None

    @property
    def verdict(self) -> str:
        direction = "faster" if self.ratio > 1 else "slower"
        if self.low is None or self.high is None:
            return direction if _change(self.ratio) >= UNPAIRED_FLOOR else "unclear"
        if _change(self.ratio) > PAIRED_FLOOR and not self.low <= 1 <= self.high:
            return direction
        return "same" if max(_change(self.low), _change(self.high)) <= PAIRED_FLOOR else "unclear"


def speedup(before: Row, after: Row) -> Speedup:
    """Of two rows that were timed together. Every table and plot takes its figure from here."""
    paired = paired_speedup(before["samples_us"], after["samples_us"])
    return paired or Speedup(before["time_us"] / after["time_us"])


def ratio_text(ratio: float) -> str:
    """And its digits from here."""
    return f"{ratio:.2f}" if 0.1 <= ratio < 10 else f"{ratio:,.0f}" if ratio >= 100 else f"{ratio:.3g}"


def unpaired_speedup(before: Row, after: Row) -> Speedup:
    """Of rows from two runs. A gain must show both as measured and when scaled by each run's copy speed.

    A loss is scaled only where memory sets the time: a tiny case takes a launch, whatever a copy takes.
    """
    measured = scaled = before["time_us"] / after["time_us"]
    if before["copy_gbps"] and after["copy_gbps"]:
        scaled *= before["copy_gbps"] / after["copy_gbps"]
    if (gain := min(measured, scaled)) > 1:
        return Speedup(gain)
    follows_memory = all((row["pct_of_copy"] or 0) >= MEMORY_BOUND for row in (before, after))
    return Speedup(min(1.0, scaled if follows_memory else measured))


def paired_speedup(before: Sequence[float], after: Sequence[float]) -> Speedup | None:
    """The median of the rounds' ratios, and the sign test's interval. None if the rounds allow no interval.

    Ratios cancel the drift that both contenders felt. Ranks assume no distribution, and ignore wild rounds.
    """
    if len(before) != len(after):
        return None
    rounds = zip(before, after, strict=True)
    ratios = sorted(old / new for old, new in rounds if 0 < old < math.inf and 0 < new < math.inf)
    rank = _interval_rank(len(ratios))
    return Speedup(median(ratios), ratios[rank - 1], ratios[-rank]) if rank else None


@cache
def _interval_rank(rounds: int) -> int:
    """The largest k for which the k-th lowest and k-th highest ratios still enclose the true median."""
    rank, tail = 0, 0.0
    while (tail := tail + math.comb(rounds, rank) / 2**rounds) <= (1 - CONFIDENCE) / 2:
        rank += 1
    return rank


def _change(ratio: float) -> float:
    return max(ratio, 1 / ratio) - 1
