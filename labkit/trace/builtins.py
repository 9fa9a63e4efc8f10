"""The built-in ops by name, for the mechanism on which they are declared."""

from typing import Any

import labkit


def builtin(name: str) -> Any:
    """`x + y` on traced values means `lk.add(x, y)`, and is looked up as that would be."""
    return getattr(labkit, name)
