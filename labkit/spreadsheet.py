"""CSV as spreadsheets save it: any usual delimiter or encoding, title rows, and a locale's numbers."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

DELIMITERS = ",;\t|"
HEADER_SEARCH_ROWS = 50
MAX_CELL_LENGTH = 32_000  # what a spreadsheet's cell holds; a compiler's log can be longer
# A spreadsheet runs a cell that starts with one of these as a formula, unless an apostrophe comes first.
_FORMULA = re.compile(r"'*[=+\-@\s]")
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


class Sheet(NamedTuple):
    delimiter: str
    rows: dict[int, dict[str, str]]  # by line number, for messages
    ends_mid_row: bool  # the last row has neither all its cells nor a line end


def read_sheet(path: str | Path, header_hints: Iterable[str]) -> Sheet:
    """The rows below the header, which is the row that holds the most of `header_hints`.

    A column that matches a hint, case and spacing aside, takes the hint's spelling. Cells are stripped.
    """
    text = _read_text(Path(path))
    hints = {_folded(hint): hint for hint in header_hints}
    delimiter, header_line = _find_header(path, text, hints)
    rows, is_short = {}, False
    try:
        records = _records(text, delimiter, first_line=header_line, strict=True)
        _, header = next(records)
        names = [hints.get(_folded(cell), cell) for cell in header]
        if repeated := next((name for name in names if name and names.count(name) > 1), None):
            raise ValueError(f"{path}, line {header_line}: two columns are named {repeated!r}. Remove one.")
        for line, cells in records:
            if any(cells[len(names) :]):
                raise ValueError(
                    f"{path}, line {line}: {len(cells)} cells under {len(names)} column names. "
                    f"Put double quotes around a value that holds {delimiter!r}."
                )
            if cells != header:  # exports that were pasted together repeat it
                is_short = len(cells) < len(names)
                cells += [""] * (len(names) - len(cells))
                rows[line] = {
                    name: _from_cell(cell) for name, cell in zip(names, cells, strict=False) if name
                }
    except csv.Error as error:
        line = max(rows, default=header_line)
        raise ValueError(
            f"{path}, after line {line}: {error}. Is a quote unclosed, or the file cut short?"
        ) from None
    return Sheet(delimiter, rows, is_short and not text.endswith("\n"))


def to_cell(text: str) -> str:
    """`text` in a form that a spreadsheet will not run, and that `read_sheet` turns back."""
    text = re.sub("\r\n?", "\n", text[:MAX_CELL_LENGTH]).replace("\0", "\ufffd")  # csv quotes no lone \r
    return f"'{text}" if _FORMULA.match(text) else text


def read_value(cell: str, kind: type, mark: str) -> Any:
    """A bool, int or float, or None if it is missing."""
    word = cell.casefold()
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
    return kind(number)


def _number(cell: str, kind: type, mark: str) -> Decimal | None:
    """The cell's value if `mark` is the decimal mark, or None if it cannot be."""
    cell = _SPACING.sub("", cell)
    if not _NUMBER[mark].fullmatch(cell):
        return None
    number = Decimal(cell.replace(_GROUPING[mark], "").replace(mark, "."))
    return number if kind is float or number == number.to_integral_value() else None


def decimal_mark(path: Path, sheet: Sheet, kinds: Mapping[str, type]) -> str:
    """Point or comma, from the first cell that can only be read one way. 1,234 alone could be either."""
    doubtful = None
    for line, cells in sheet.rows.items():
        for column, cell in cells.items():
            kind = kinds.get(column)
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


def _from_cell(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def _read_text(path: Path) -> str:
    from bs4 import UnicodeDammit  # slow to import, and most runs read no table

    text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "windows-1252"]).unicode_markup
    if text is None or "\0" in text:
        raise ValueError(f"{path} is not a text table. Save it from the spreadsheet as 'CSV UTF-8'.")
    if re.match("[^\r\n]*\n", text):  # where \n ends the rows, a lone \r is in a cell. \0 holds its place
        text = re.sub("\r(?!\n)", "\0", text)
    return re.sub("\r\n?", "\n", text)


def _folded(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def _records(
    text: str, delimiter: str, first_line: int = 1, strict: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with the line that it starts on."""
    lines = (line.rstrip(" \n") + "\n" for line in islice(io.StringIO(text), first_line - 1, None))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = first_line
    for record in reader:
        cells = [cell.replace("\0", "\n").strip() for cell in record]
        if any(cells):
            yield line, cells
        line = first_line + reader.line_num


def _find_header(path: str | Path, text: str, hints: dict[str, str]) -> tuple[str, int]:
    top = text[: csv.field_size_limit()]
    candidates = [
        (len(hints.keys() & map(_folded, cells)), delimiter, line)
        for delimiter in DELIMITERS
        for line, cells in islice(_records(top, delimiter), HEADER_SEARCH_ROWS)
    ]
    matches, delimiter, line = max(candidates, key=lambda candidate: candidate[0], default=(0, "", 0))
    if not matches:
        cause = "has no header row" if candidates else "is empty"
        raise ValueError(
            f"{path} {cause}. Expected column names such as: {', '.join(islice(hints.values(), 8))}."
        )
    return delimiter, line
