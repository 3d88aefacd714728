"""Keeping users' text as text when a CSV file is opened in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable

Cell = str | float | bool | None

_FORMULA = re.compile(r"'*(?:[\t\r]|\s*[=+\-@])")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")
_DECIMAL = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?")


def as_text(cell: str) -> str:
    """Put an apostrophe before anything that a spreadsheet would run."""
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell


def as_list(names: Iterable[str] | None) -> str:
    """Several names in one cell."""
    return as_text("; ".join(names or ()))


def from_text(cell: str) -> str:
    """Undo `as_text`."""
    return cell[1:] if cell.startswith("'") and as_text(cell[1:]) == cell else cell


def from_number(cell: str) -> float | str:
    """A number with a decimal point or a decimal comma. Any other text is returned as it is."""
    return float(cell.replace(",", ".")) if _DECIMAL.fullmatch(cell) else cell


def csv_lines(rows: Iterable[Iterable[Cell]]) -> str:
    """Rows as CSV, with all text kept as text."""
    buffer = io.StringIO()
    csv.writer(buffer).writerows(map(as_cell, row) for row in rows)
    return buffer.getvalue()


def as_cell(cell: Cell) -> Cell:
    if isinstance(cell, bool):
        # Spreadsheets, R and pandas all read these as booleans.
        return "TRUE" if cell else "FALSE"
    return as_text(cell) if isinstance(cell, str) else cell
