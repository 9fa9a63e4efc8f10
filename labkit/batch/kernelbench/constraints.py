"""A user's constraint on an input whose values the problem gives, such as a triangle or a mask."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from labkit.errors import unknown_name

_ALLOWED: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "positive": lambda x: np.isfinite(x) & (x > 0),
    "nonnegative": lambda x: np.isfinite(x) & (x >= 0),
    "finite": np.isfinite,
}


@dataclass(frozen=True)
class Constraint:
    """The values must meet it as they are: to mend one might break their structure."""

    name: str
    kind: Any

    def __post_init__(self) -> None:
        if callable(self.kind):
            raise ValueError(
                f"The problem gives `{self.name}` a structure, which a function in `values` would discard. "
                "Change the problem instead."
            )
        if self.kind not in list(_ALLOWED):
            raise unknown_name("constraint", self.kind, _ALLOWED)

    def require(self, values: np.ndarray) -> None:
        if (broken := values[~_ALLOWED[self.kind](values)]).size:
            raise ValueError(
                f"`{self.name}` cannot be {self.kind}: the problem gives it a structure, with the value "
                f"{broken[0]:g}. Take it out of `values`, or change the problem."
            )
