"""A notebook-driven lab for GPU kernels: prove them right, time them honestly, paste the table."""

import lazy_loader

__version__ = "0.2.0"

# Each name in __init__.pyi loads at first use: a program that calls ops never pays for pandas.
_load, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
# `from labkit import *` leaves Python's own alone.
__all__ = [name for name in _names if name not in ("sum", "max", "min", "any", "all", "round")]


def __getattr__(name: str) -> object:
    value = globals()[name] = _load(name)  # kept, as loading it again would cost a tenth of a call
    return value
