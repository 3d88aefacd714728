"""A CSV or TSV file as people save it, read into rows of named cells."""

import codecs
import csv
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from demur.errors import DataError
from demur.offline import from_text
from demur_training.datasets.source import clean_text

DELIMITERS = ",;\t|"
ROWS_BEFORE_HEADER = 50
# The first spelling of each column wins over the others.
COLUMNS = {
    "path": "path file filename filepath image imagepath imagefile imagename img imgpath",
    "label": "label labels class classname category diagnosis target",
    "group": "group groupid patient patientid lot lotid subject subjectid slide slideid",
    "split": "split subset set",
    "sampling": "sampling",
}


@dataclass(frozen=True)
class Row:
    line: int
    cells: dict[str, str]


def read_table(path: Path, is_image: Callable[[str], bool]) -> list[Row]:
    """`is_image` tells a file with no header by the path in its first cell."""
    text = _decode(path.read_bytes())
    for delimiter in DELIMITERS:
        for line, cells in islice(_records(path, text, delimiter), ROWS_BEFORE_HEADER):
            if columns := _find_columns(path, cells):
                return _rows_below(path, text, delimiter, line, cells, columns)
    for delimiter in DELIMITERS:
        _, cells = next(_records(path, text, delimiter), (0, []))
        if len(cells) == 2 and is_image(cells[0]):
            columns = {"path": 0, "label": 1}
            return _rows_below(path, text, delimiter, 0, list(columns), columns)
    raise DataError(f"{path} has no header with the columns 'path' and 'label'.")


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return data.decode("utf-32", errors="replace")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    if b"\0" in data[:2]:
        return data.decode("utf-16-le" if data[0] else "utf-16-be", errors="replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        # What Excel's plain "CSV" is on a Western Windows.
        return data.decode("cp1252", errors="replace")


def _records(path: Path, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Rows that hold something, without their trailing empty cells."""
    lines = io.StringIO(text.rstrip("\x1a\0"), newline="")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for record in reader:
            cells = [from_text(cell.strip().strip("\u200b\ufeff")) for cell in record]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield reader.line_num, cells
    except csv.Error as error:
        raise DataError(f"{path}, line {reader.line_num}: {error}.") from error


def _find_columns(path: Path, header: list[str]) -> dict[str, int] | None:
    names = [re.sub(r"[\W_]", "", clean_text(cell).casefold()) for cell in header]
    found = {
        column: [index for index, name in enumerate(names) if name == column]
        or [index for index, name in enumerate(names) if name in spellings.split()]
        for column, spellings in COLUMNS.items()
    }
    if not (found["path"] and found["label"]):
        return None
    for column, indices in found.items():
        if len(indices) > 1:
            first, second = (header[index] for index in indices[:2])
            raise DataError(
                f"{path}: both '{first}' and '{second}' could be the {column} column; "
                f"call just one of them '{column}'."
            )
    return {column: indices[0] for column, indices in found.items() if indices}


def _rows_below(
    path: Path, text: str, delimiter: str, start: int, header: list[str], columns: dict[str, int]
) -> list[Row]:
    rows = []
    for line, cells in _records(path, text, delimiter):
        if line <= start or cells == header or (len(cells) == 1 and cells[0].startswith("#")):
            continue
        if len(cells) > len(header):
            raise DataError(
                f"{path}, line {line}: {len(cells)} cells under {len(header)} column names. "
                f"Put quotes around any value that holds {delimiter!r}."
            )
        named = {
            name: cells[index] if index < len(cells) else "" for name, index in columns.items()
        }
        if any("\n" in cell or "\r" in cell for cell in named.values()):
            raise DataError(f"{path}, line {line}: a cell spans lines; is a quote left open?")
        rows.append(Row(line, named))
    return rows
