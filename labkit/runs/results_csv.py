"""results.csv: writing it, and reading it after a spreadsheet has had its way with the numbers."""

import csv
import re
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, TextIO

from labkit.errors import unknown_name
from labkit.runs.rows import KNOWN_COLUMNS, MAX_ULP, STATUSES, Row, column_names
from labkit.spreadsheet import Sheet, read_sheet, to_cell

REQUIRED = ("case", "impl", "status", "time_us")
_MISSING = {"", "-", "na", "n/a", "#n/a", "nan", "null", "none", "<na>"}
_TRUE = {"true", "1", "yes", "y", "t", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar"}
_FALSE = {"false", "0", "no", "n", "f", "falsch", "faux", "falso", "onwaar"}
_GROUPING = {".": ",", ",": "."}
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(\d+|[1-9]\d{{0,2}}([{group}]\d{{3}})+|(?=[{mark}]\d))([{mark}]\d*)?([eE][+-]?\d{{1,3}})?"
    )
    for mark, group in _GROUPING.items()
}
_SPACING = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3})")


def write_rows(rows: Sequence[Row], file: TextIO) -> None:
    names = column_names(rows)
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(to_cell, names))
    for row in rows:
        writer.writerow(to_cell(value) if isinstance(value, str) else value for value in map(row.get, names))


def read_rows(path: Path) -> list[Row]:
    sheet = read_sheet(path, KNOWN_COLUMNS)
    first = next(iter(sheet.rows.values()), REQUIRED)
    if absent := [column for column in REQUIRED if column not in first]:
        raise ValueError(f"{path} is not a labkit results table: it has no column {', '.join(absent)}.")
    if sheet.ends_mid_row:
        raise ValueError(
            f"{path} is cut short: it ends in the middle of line {max(sheet.rows)}. Remove that line."
        )
    mark = _decimal_mark(path, sheet)
    rows = []
    for line, cells in sheet.rows.items():
        row = {}
        for column, cell in cells.items():
            try:
                row[column] = _parse(column, cell, mark)
            except ValueError as error:
                raise ValueError(f"{path}, line {line}, column {column}: {error}") from None
        rows.append(row)
    return rows


def _parse(column: str, cell: str, mark: str) -> Any:
    kind, word = KNOWN_COLUMNS.get(column, str), cell.casefold()
    if column in REQUIRED and kind is str and not cell:
        raise ValueError("the cell is empty. Remove notes and totals from below the table.")
    if column == "status":
        if word not in STATUSES:
            raise unknown_name("status", cell, STATUSES)
        return word
    if kind is str:
        return word if column in ("backend", "method") else cell
    if word in _MISSING:
        return None
    if kind is bool:
        if word not in _TRUE and word not in _FALSE:
            raise ValueError(f"{cell!r} is neither true nor false.")
        return word in _TRUE
    number = _number(cell, kind, mark)
    if number is None:
        wanted = "a whole number" if kind is int else "a number"
        raise ValueError(f"{cell!r} is not {wanted}. Format the column as plain numbers and save it again.")
    return min(int(number), MAX_ULP) if kind is int else float(number)


def _number(cell: str, kind: type, mark: str) -> Decimal | None:
    """The cell's value if `mark` is the decimal mark, or None if it cannot be."""
    cell = _SPACING.sub("", cell)
    if not _NUMBER[mark].fullmatch(cell):
        return None
    number = Decimal(cell.replace(_GROUPING[mark], "").replace(mark, "."))
    return number if kind is float or number == number.to_integral_value() else None


def _decimal_mark(path: Path, sheet: Sheet) -> str:
    """Point or comma, from the first cell that can only be read one way. 1,234 alone could be either."""
    doubtful = None
    for line, cells in sheet.rows.items():
        for column, cell in cells.items():
            kind = KNOWN_COLUMNS.get(column)
            if kind not in (int, float):
                continue
            point, comma = _number(cell, kind, "."), _number(cell, kind, ",")
            if (point is None) != (comma is None):
                return "," if point is None else "."
            # With commas between its cells, a file has 1.234 as labkit wrote it.
            if point != comma and (sheet.delimiter != "," or "," in cell):
                doubtful = doubtful or f"line {line}, column {column}: {cell!r} could be {point} or {comma}"
    if doubtful:
        raise ValueError(
            f"{path}, {doubtful}, and no other cell shows which is the decimal mark. "
            "Save it with more decimals and no thousands separators."
        )
    return "."
