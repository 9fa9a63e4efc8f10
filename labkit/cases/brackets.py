"""Text with brackets and commas, as nested lists of words. Nothing is evaluated."""

import re
from collections import deque
from typing import Any

from labkit import limits

_TOKEN = re.compile(r"""'[^']*'|"[^"]*"|[][(){},;:'"]|[^][(){},;:'"\s]+""")
_CLOSING = {"[": "]", "(": ")", "{": "}"}
_PUNCTUATION = frozenset("[](){},;:'\"")


class Operands(tuple[Any, ...]):
    """Items joined by semicolons: one for each operand."""


def read_items(text: str) -> list[Any]:
    """The items of `text`, which commas or spaces separate: each a word, list, tuple, dict or Operands."""
    limits.require_within(len(text), limits.FILE_BYTES, "characters in a parameter")
    try:
        return _items(deque(_TOKEN.findall(text)), closing=None, depth=0)
    except IndexError:
        raise ValueError("it ends too early: a bracket is open, or a value is missing.") from None


def _items(tokens: deque[str], closing: str | None, depth: int) -> list[Any]:
    limits.require_within(depth, limits.NESTING, "nested brackets")
    items: list[Any] = []
    while tokens or closing:
        if tokens[0] == closing:
            tokens.popleft()
            break
        if tokens[0] == "," or (tokens[0] == ":" and closing == "}"):
            tokens.popleft()
            continue
        operands = [_item(tokens, depth)]
        while tokens and tokens[0] == ";":
            tokens.popleft()
            operands.append(_item(tokens, depth))
        items.append(Operands(operands) if len(operands) > 1 else operands[0])
    return items


def _item(tokens: deque[str], depth: int) -> Any:
    token = tokens.popleft()
    if token in _CLOSING:
        items = _items(tokens, _CLOSING[token], depth + 1)
        return _mapping(items) if token == "{" else tuple(items) if token == "(" else items
    if token in _PUNCTUATION:
        raise ValueError(f"{token!r} is out of place.")
    return token[1:-1] if token[0] in "'\"" else token


def _mapping(items: list[Any]) -> dict[str, Any]:
    if len(items) % 2 or not all(isinstance(name, str) for name in items[::2]):
        raise ValueError("braces must hold pairs, as in {depth: [10, 1000]}.")
    return dict(zip(items[::2], items[1::2], strict=True))
