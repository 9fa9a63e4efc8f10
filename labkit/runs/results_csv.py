"""results.csv: the rows as a table."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TextIO

from labkit.errors import unknown_name
from labkit.runs.rows import KNOWN_COLUMNS, MAX_ULP, STATUSES, Row, column_names
from labkit.spreadsheet import decimal_mark, read_sheet, read_value, to_cell

REQUIRED = ("case", "impl", "status", "time_us")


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
    mark = decimal_mark(path, sheet, KNOWN_COLUMNS)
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


def as_read(value: object) -> str:
    """A cell's text, less what the table does not keep: the kind of line end, and spaces before one."""
    return re.sub(r" *(\r\n?|\n)", "\n", str(value).strip())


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
    value = read_value(cell, kind, mark)
    return min(value, MAX_ULP) if kind is int and value else value
