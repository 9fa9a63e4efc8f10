"""Parameter files in YAML or JSON."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from labkit import limits


def read_parameters(path: str | Path) -> dict[str, Any]:
    """The mapping in a YAML or JSON file."""
    data = limits.small_file(path).read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
        try:
            parameters = json.loads(text, object_pairs_hook=_without_repeats)
        except json.JSONDecodeError:
            if Path(path).suffix.lower() == ".json":
                raise
            parameters = yaml.load(text, _Loader)
        _require_within_limits(parameters)
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply: the limit is {limits.NESTING} levels.") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    except (ValueError, yaml.YAMLError) as error:
        raise ValueError(f"Cannot read {path}: {error}") from None
    if not isinstance(parameters, dict) or not parameters:
        raise ValueError(f"{path} holds no parameters. Write one on each line, as in 'shapes: 4096x4096'.")
    return parameters


class _Loader(yaml.SafeLoader):
    """Safe YAML, without its habit of reading 0x4096 as hexadecimal, 010 as octal and 1:30 as 90."""

    def compose_document(self) -> yaml.Node | None:
        document = super().compose_document()
        _count_values(document, {})  # before merge keys are expanded, which copies them
        return document

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        _without_repeats((key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        return node

    def construct_text(self, node: yaml.ScalarNode) -> str:
        return str(node.value)

    def construct_plain_integer(self, node: yaml.ScalarNode) -> int | str:
        return int(node.value) if re.fullmatch(r"[+-]?(0|[1-9](_?\d)*)", node.value) else node.value


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_plain_integer)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.construct_text)


def _count_values(node: Any, counted: dict[int, int]) -> int:
    """The size of `node` with its aliases expanded, found without expanding them. Long text counts more."""
    if isinstance(node, yaml.ScalarNode):
        return 1 + len(node.value) // 16
    if id(node) not in counted:
        children = [part for pair in node.value for part in pair] if node.id == "mapping" else node.value
        counted[id(node)] = 1 + sum(_count_values(child, counted) for child in children)
        limits.require_within(counted[id(node)], limits.VALUES, "values once aliases are expanded")
    return counted[id(node)]


def _require_within_limits(value: Any, depth: int = 0) -> None:
    limits.require_within(depth, limits.NESTING, "levels of nesting")
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _require_within_limits(item, depth + 1)


def _without_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    mapping = {}
    for name, value in pairs:
        if name in mapping:
            raise ValueError(f"{name!r} is given twice. Remove one.")
        mapping[name] = value
    return mapping
