"""A user's constraint on an input whose values the problem gives, such as a triangle or a mask."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from labkit.errors import unknown_name
from labkit.spec.constraints import CONSTRAINTS, meets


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
        if self.kind not in CONSTRAINTS:
            raise unknown_name("constraint", self.kind, CONSTRAINTS)

    def require(self, values: np.ndarray) -> None:
        if (broken := values[~meets(values, self.kind)]).size:
            raise ValueError(
                f"`{self.name}` cannot be {self.kind}: the problem gives it a structure, with the value "
                f"{broken[0]:g}. Take it out of `values`, or change the problem."
            )
