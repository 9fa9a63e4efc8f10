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
    """Forces choices that the planner would make. None leaves it the choice; what it cannot honour raises.

    vector:     elements in a vector.
    block:      threads in a block.
    unroll:     vectors a thread.
    merge:      whether neighbouring dimensions are merged.
    index_bits: 32 or 64.
    walk:       "flat", "strips" or "tiles"; in a reduction "rows", "short", "columns" or "interleaved".
    turns:      the times that a thread takes `unroll` more vectors of a strip, or a short row.
    tile, warp: vectors across a tile, and across a warp's part of it.
    shared:     whether a transposed operand goes through shared memory.
    overlap:    programmatic dependent launch.
    hold:       where a row waits between passes: "registers", "shared" or "none".
    team:       threads of a block that share a row.
    cluster:    blocks that share a row, and meet in shared memory.
    splits:     parts of a row, whose results a second launch merges.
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
