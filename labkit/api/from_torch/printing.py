"""The lines of a declaration that `print(op)` shows."""

from collections.abc import Mapping, Sequence

from labkit.spec.dimensions import ANY_SIZE, Listed
from labkit.spec.signature import Operand


def as_lines(title: str, facts: Mapping[str, str]) -> str:
    lines = (f"  {label + ':':<10}{text}" for label, text in facts.items() if text)
    return "\n".join([title, *lines])


def spelled_sizes(listed: Listed, limits: Mapping[str, range]) -> str:
    texts = [f"{name} in {list(sizes)}" for name, sizes in listed.items()]
    for name, sizes in limits.items():
        words = [name]
        if sizes.step > 1:
            words.append(f"a multiple of {sizes.step}")
        if sizes.start > sizes.step:
            words.append(f"from {sizes.start}")
        if sizes.stop < ANY_SIZE.stop:
            words.append(f"up to {sizes[-1]}")
        texts.append(" ".join(words))
    return "; ".join(texts)


def spelled_values(operands: Sequence[Operand]) -> str:
    """A function goes by its name. A buffer's own values have none."""
    texts = []
    for x in (x for x in operands if x.values):
        name = x.values if isinstance(x.values, str) else getattr(x.values, "__name__", "as in the module")
        texts.append(f"{x.name} {name.replace('_', ' ')}")
    return "; ".join(texts)
