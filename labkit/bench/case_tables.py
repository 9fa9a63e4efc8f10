"""Tables of cases in CSV."""

import re
from pathlib import Path
from typing import Any

from labkit import limits
from labkit.cases.spelling import parse_dtypes, parse_names, parse_shapes, parse_value
from labkit.spreadsheet import read_sheet

CASE_COLUMNS = ("op", "shape", "dtype", "layout")
REMARKS = re.compile(r"(note|remark|comment)s?", re.IGNORECASE)


def read_case_table(path: str | Path) -> list[dict[str, Any]]:
    """One dict for each row, without its empty cells.

    op, shape, dtype and layout stay text. Remarks are passed over. Any other column is an argument of the
    op, and is parsed.
    """
    plurals = {f"{name}s": name for name in CASE_COLUMNS}
    sheet = read_sheet(limits.small_file(path), [*CASE_COLUMNS, *plurals])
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
