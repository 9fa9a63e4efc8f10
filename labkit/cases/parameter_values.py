"""Other values for a user's parameters, chosen from their defaults alone.

A right kernel must take them. So a fraction stays a fraction, a large count only shrinks, and a large power
of two stays one. Each float has so few bits that every dtype holds it, and differs enough to show in 16 bits.
"""

import re
from collections.abc import Collection, Iterator
from math import copysign, frexp, isfinite, isnan
from typing import Any

import numpy as np

from labkit.spec.call import Params
from labkit.spec.contract import Contract
from labkit.spec.dimensions import names_of

_LOWER = re.compile(r"(^|_)(min|minimum|lo|low|lower|start|begin)(_|$)|min$")
_UPPER = re.compile(r"(^|_)(max|maximum|hi|high|upper|stop|end)(_|$)|max$")
_LEAST_TILE = 16


def other_params(contract: Contract, given: Params, tried: Collection[str]) -> Iterator[Params]:
    """Each that is not given or `tried` alone, and then all together, as one may matter only with another."""
    signature = contract.signature
    usual = {**signature.defaults, **contract.parameters.usual, **given}
    annotations = {p.name: str(p.annotation) for p in signature.parameters}
    together: dict[str, Any] = {}
    free = [name for name in usual if name not in (*given, *tried) and _is_free(contract, name, usual[name])]
    for name in free:
        for value in other_values(usual[name], annotations[name]):
            if _keeps_order(usual, {name: value}):
                yield {name: value}
                if name not in together and _keeps_order(usual, {**together, name: value}):
                    together[name] = value
    if len(together) > 1:
        yield together


def _is_free(contract: Contract, name: str, default: Any) -> bool:
    """Whether it has no meaning of its own, and nothing in the declaration counts on its default."""
    dims = names_of(x.dims for x in contract.operands)
    is_ignored = type(default) is int and any(x.ignore == default for x in contract.operands)
    return not (
        name in (contract.parameters.start, *contract.signature.optional)
        or (name in dims and name not in contract.parameters.sizes)
        or (is_ignored and name != "ignore_index")
    )


def other_values(default: Any, annotation: str = "") -> list[Any]:
    if default is None:  # only an annotation tells what else it may be
        words = set(re.findall(r"\w+", annotation)) - {"class", "typing", "Optional", "None"}
        return next((other_values(kind()) for kind in (bool, float, int) if words == {kind.__name__}), [])
    if isinstance(default, bool | np.bool_):
        return [not default]
    if isinstance(default, int | np.integer):
        return [n for n in dict.fromkeys(_counts(int(default))) if n != default]
    if isinstance(default, float | np.floating):
        return [x for x in _floats(float(default)) if abs(x - float(default)) > abs(x) / 10]
    if isinstance(default, tuple) and default and all(map(_is_fraction, default)):
        return [tuple(other_values(x)[0] for x in default)]  # as Adam's betas are
    return []


def _is_fraction(value: Any) -> bool:
    return isinstance(value, float) and 0 < value < 1


def _counts(default: int) -> list[int]:
    if default <= 0:  # it often turns something off, as a window of -1 does
        return [1, 4] if default else [1, 2]
    if default <= 2:
        return [1, 3] if default == 2 else [2, 5]
    is_tile = default >= _LEAST_TILE and default.bit_count() == 1
    return [min(default // 2, _LEAST_TILE) if is_tile else min(default - 1, 3), default // 2]


def _floats(default: float) -> list[float]:
    if isnan(default):
        return []
    size = abs(default)
    if size <= 1:
        sizes = [0.75, 0.5] if size >= 0.5 else [0.375, 0.0625]
    else:
        sizes = [1.5, 3.0 if size <= 3 or not isfinite(size) else 2.0 ** (frexp(size)[1] - 2)]
    return [copysign(x, default) for x in dict.fromkeys(sizes)]


def _keeps_order(usual: Params, changed: Params) -> bool:
    """Right clamps differ where the lower limit is above the upper one."""
    values = {name: x for name, x in {**usual, **changed}.items() if isinstance(x, int | float)}
    lower, upper = ([name for name in values if pattern.search(name)] for pattern in (_LOWER, _UPPER))
    return all(values[low] < values[high] for low in lower for high in upper if {low, high} & changed.keys())
