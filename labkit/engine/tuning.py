"""Overrides for the planner's choices."""

from dataclasses import dataclass, fields, replace
from typing import Any

_ELEMENTWISE_WALKS = ("flat", "strips", "tiles")
_REDUCTION_WALKS = ("rows", "short", "columns", "interleaved")
_ELEMENTWISE_FIELDS, _REDUCTION_FIELDS = ("tile", "warp", "shared"), ("hold", "team", "cluster", "splits")
_CHOICES: dict[str, Any] = {
    "vector": (1, 2, 4, 8, 16),
    "block": (32, 64, 128, 256, 512, 1024),
    "unroll": range(1, 17),
    "turns": range(1, 1025),
    "index_bits": (32, 64),
    "walk": (*_ELEMENTWISE_WALKS, *_REDUCTION_WALKS),
    "tile": (1, 2, 4, 8, 16, 32, 64, 128, 256),
    "warp": (1, 2, 4, 8, 16, 32),
    "hold": ("registers", "shared", "none"),
    "team": range(1, 1025),
    "cluster": (1, 2, 4, 8),
    "splits": range(1, 65_537),
}


@dataclass(frozen=True, kw_only=True, repr=False)
class Tuning:
    """Overrides for the planner of labkit's own kernels. Pass it to an op as `tuning=`.

    The planner chooses each field that is `None`, and `lk.Op.explain` shows its choices. A value that it
    cannot honour raises `ValueError`. `tile`, `warp` and `shared` apply only to elementwise kernels. `hold`,
    `team`, `cluster` and `splits` apply only to reductions. No field applies to the launch that merges a
    split reduction.

    Args:
        vector: Elements per vector: 1, 2, 4, 8 or 16.
        block: Threads per block: a power of two from 32 to 1,024.
        unroll: Vectors that a thread has in flight: 1 to 16.
        merge: Whether to merge neighbouring dimensions.
        index_bits: The width of indices: 32 or 64.
        walk: The order in which threads visit elements. See below.
        turns: A thread's loop count, from 1 to 1,024. In `"strips"`, it is the most times that a thread takes
            `unroll` more vectors. In a reduction, it is the number of rows that each team loops over, if the
            rows are short or are also summed across.
        tile: Vectors across a tile: a power of two up to 256.
        warp: Vectors across a warp's part of a tile: a power of two up to 32.
        shared: Whether a transposed operand goes through shared memory.
        overlap: Whether to use programmatic dependent launch, on sm_90 and later.
        hold: Where a row is kept between passes: `"registers"`, `"shared"`, or `"none"` to read it again for
            each pass.
        team: How many of a block's threads share a row: 1 to 1,024. Along rows, it must be a power of two up
            to 32, or a multiple of 32.
        cluster: How many blocks share a row: 1, 2, 4 or 8. It needs sm_90 and NVRTC 12.1 or newer.
        splits: The number of parts of a row in a split reduction, which a second launch merges: 1 to 65,536.

    Walks of an elementwise kernel:
        - `"flat"`: in memory order.
        - `"strips"`: along one dimension, with broadcast operands held in registers.
        - `"tiles"`: in tiles, for a permuted operand.

    Walks of a reduction:
        - `"rows"`: for rows that are contiguous in memory. Threads load vectors along the row.
        - `"short"`: for short rows that follow each other. A block copies a tile of them to shared memory.
        - `"columns"`: for when neighbours in memory belong to different rows. A thread takes the same
          position in several rows.
        - `"interleaved"`: for a row op down columns of odd width, or into a transposed `out`. A thread loads
          vectors along one row, while its neighbours take the next rows.
    """

    vector: int | None = None
    block: int | None = None
    unroll: int | None = None
    merge: bool | None = None
    index_bits: int | None = None
    walk: str | None = None
    turns: int | None = None
    tile: int | None = None
    warp: int | None = None
    shared: bool | None = None
    overlap: bool | None = None
    hold: str | None = None
    team: int | None = None
    cluster: int | None = None
    splits: int | None = None

    def __post_init__(self) -> None:
        for name, value in self._chosen().items():
            choices = _CHOICES.get(name, (False, True))
            if value not in choices or isinstance(value, bool | float) != isinstance(choices[0], bool):
                raise ValueError(f"Tuning({name}={value!r}) is not possible. Choose from {choices}.")
            object.__setattr__(self, name, type(choices[0])(value))  # a NumPy integer as a plain one

    def _chosen(self) -> dict[str, Any]:
        return {f.name: value for f in fields(self) if (value := getattr(self, f.name)) is not None}

    def __repr__(self) -> str:
        return f"Tuning({', '.join(f'{name}={value!r}' for name, value in self._chosen().items())})"

    def for_elementwise(self) -> "Tuning":
        return self._without(_REDUCTION_FIELDS, _REDUCTION_WALKS)

    def for_reduction(self) -> "Tuning":
        return self._without(_ELEMENTWISE_FIELDS, _ELEMENTWISE_WALKS)

    def _without(self, names: tuple[str, ...], walks: tuple[str, ...]) -> "Tuning":
        cleared: dict[str, Any] = dict.fromkeys(names)
        walk = None if self.walk in walks else self.walk
        return self if self is AUTOMATIC else replace(self, walk=walk, **cleared)

    def refuse(self, reason: str) -> ValueError:
        return ValueError(f"{self} cannot be honoured: {reason}.")


AUTOMATIC = Tuning()
