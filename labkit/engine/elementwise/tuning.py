"""Overrides for the planner's choices."""

from dataclasses import dataclass, fields
from typing import Any

_CHOICES: dict[str, Any] = {
    "vector": (1, 2, 4, 8, 16),
    "block": (32, 64, 128, 256, 512, 1024),
    "unroll": range(1, 17),
    "turns": range(1, 1025),
    "index_bits": (32, 64),
    "walk": ("flat", "strips", "tiles"),
    "tile": (1, 2, 4, 8, 16, 32, 64, 128, 256),
    "warp": (1, 2, 4, 8, 16, 32),
}


@dataclass(frozen=True, kw_only=True, repr=False)
class Tuning:
    """Forces choices that the planner would make. None leaves it the choice; what it cannot honour raises."""

    vector: int | None = None  # elements in a vector
    block: int | None = None  # threads in a block
    unroll: int | None = None  # vectors a thread
    merge: bool | None = None  # whether neighbouring dimensions are merged
    index_bits: int | None = None
    walk: str | None = None  # "flat", "strips" (along one dimension) or "tiles" (for a permuted one)
    turns: int | None = None  # in strips, the most times that a thread takes `unroll` more vectors
    tile: int | None = None  # vectors across a tile
    warp: int | None = None  # vectors across a warp's part of the tile
    shared: bool | None = None  # whether a transposed operand goes through shared memory
    overlap: bool | None = None  # programmatic dependent launch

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

    def refuse(self, reason: str) -> ValueError:
        return ValueError(f"{self} cannot be honoured: {reason}.")


AUTOMATIC = Tuning()
