"""Parameter files in YAML or JSON, and tables of cases in CSV."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from labkit import limits
from labkit.cases.spelling import parse_dtypes, parse_names, parse_shapes, parse_value
from labkit.spreadsheet import read_sheet

CASE_COLUMNS = ("op", "shape", "dtype", "layout")
REMARKS = re.compile(r"(note|remark|comment)s?", re.IGNORECASE)


def read_parameters(path: str | Path) -> dict[str, Any]:
    """The mapping in a YAML or JSON file."""
    data = _within_size_limit(path).read_bytes()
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


def read_case_table(path: str | Path) -> list[dict[str, Any]]:
    """One dict for each row, without its empty cells.

    op, shape, dtype and layout stay text. Remarks are passed over. Any other column is an argument of the
    op, and is parsed.
    """
    plurals = {f"{name}s": name for name in CASE_COLUMNS}
    sheet = read_sheet(_within_size_limit(path), [*CASE_COLUMNS, *plurals])
    limits.require_within(len(sheet.rows), limits.CASES, f"cases in {path}")
    cases, count = [], 0
    for line, row in sheet.rows.items():
        cells = {
            plurals.get(name, re.sub(r"[\s-]+", "_", name.lower())): cell
            for name, cell in row.items()
            if cell and not REMARKS.fullmatch(name)
        }
        try:
            if cells and "shape" not in cells and not {"shape", "shapes"}.isdisjoint(row):
                raise ValueError("this row has no shape. Give it one, or delete it if it is no case.")
            cases.append({name: _read_cell(name, cell) for name, cell in cells.items()})
            count += len(parse_shapes(cells["shape"])) if "shape" in cells else 0
            limits.require_within(count, limits.CASES, "cases up to this row")
        except (ValueError, TypeError) as error:
            raise ValueError(f"{path}, line {line}: {error}") from None
    if not any(cases):
        raise ValueError(f"{path} has a header and no cases.")
    return list(filter(None, cases))


def _read_cell(name: str, cell: str) -> Any:
    if name == "shape":
        if re.fullmatch(r"\d[.,]\d*[1-9]\d*E\+\d\d", cell):
            raise ValueError(
                f"a spreadsheet has rounded the size {cell}. Format the column as text, and retype it."
            )
    elif name == "dtype":
        parse_dtypes(cell)
    elif name not in CASE_COLUMNS:
        return _read_argument(name, cell)
    elif not all(word.partition(":")[0].isidentifier() for word in parse_names(cell)):
        raise ValueError(f"{cell!r} is no {name}'s name.")
    return cell.lower() if name == "layout" else cell  # a spreadsheet capitalises what is typed


def _read_argument(name: str, cell: str) -> Any:
    if re.fullmatch(r"[+-]?\d+,\d+([eE][+-]?\d+)?|[+-]?[1-9]\d{0,2}(\.000)+|\([\d.]+\)", cell):
        raise ValueError(f"{name} is {cell!r}, which locales read differently. Write 1000, -1.5 or [1, 5].")
    value = parse_value(cell)
    if isinstance(value, str) and not re.fullmatch(r"[A-Za-z][\w.]*", value):
        raise ValueError(f"{name} is {cell!r}. Write a number, one word, or a list in brackets.")
    return value


def _within_size_limit(path: str | Path) -> Path:
    path = Path(path).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"There is no file at {path}.")
    limits.require_within(path.stat().st_size, limits.FILE_BYTES, f"bytes in {path}")
    return path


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
