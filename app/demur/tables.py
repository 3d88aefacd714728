"""The one reader of users' tables, and writing CSV whose text a spreadsheet keeps as text."""

import codecs
import csv
import io
import json
import re
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any

from demur.cells import PICTURE_NAME, squashed
from demur.core.errors import DataError, OptionError

Cell = str | float | bool | None
# A line's number and its cells.
Record = tuple[int, list[str]]

UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# A few class names are too little to tell more code pages apart.
CODE_PAGES = ("cp1252", "cp1251")
WORKBOOK_ENDINGS = (".xlsx", ".xlsm", ".xls", ".ods")
JSON_ENDINGS = (".json", ".jsonl", ".ndjson")
# In order of preference, since a table with one of the first may hold the later ones in its cells.
DELIMITERS = "\t;,| "
ROWS_SAMPLED = 100
COLUMNS_AT_ONCE = 32
# The usual names of each column. Those of an earlier line win over those of a later one.
SPELLINGS = {
    "path": ("path", "file filename filepath image imagepath imagefile imagename img imgpath"),
    "id": ("id", "imageid", "reference", "name"),
    "label": (
        "label ytrue truelabel trueclass truth groundtruth actual",
        "labels class classname category diagnosis target",
        "choice choices dx tag tags labelname classlabel categoryname",
        "classid labelid categoryid",
    ),
    "findings": ("findings findinglabels",),
    "value": ("value",),
    "mask": ("mask", "maskpath maskfile maskname"),
    "group": ("group", "groupid patient patientid lot lotid subject subjectid slide slideid"),
    "split": ("split", "subset set"),
    "sampling": ("sampling",),
    "draw": ("draw",),
    "model": ("model",),
}
USUAL_NAMES = {name for lines in SPELLINGS.values() for line in lines for name in line.split()}

# What pandas and readr call a column that had no heading, such as the rows' numbers.
_NO_HEADING = re.compile(r"Unnamed: [\d.]+|\.\.\.\d+")
_FORMULA = re.compile(r"'*(?:[\t\r]|\s*[=+\-@])")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


@dataclass(frozen=True)
class Table:
    name: str
    # Its encoding, or its kind of file.
    form: str
    header: list[str]
    # Gives the rows below the header anew each time, so that a wide table need not be held.
    records: Callable[[], Iterable[Record]]
    delimiter: str = ""
    header_line: int = 0
    _columns: dict[int, list[str]] = field(default_factory=dict, init=False)
    _lines: "array[int]" = field(default_factory=lambda: array("q"), init=False)

    def rows(self) -> Iterator[Record]:
        """Each with as many cells as the header."""
        width = len(self.header)
        for line, cells in self.records():
            # In a workbook, a remark beside the table has a cell of its own and shifts nothing.
            if len(cells) > width and self.delimiter:
                raise DataError(
                    f"{self.name}, line {line}: {len(cells)} cells under {width} column names. "
                    f"Put quotes around any value that holds {self.delimiter!r}."
                )
            yield line, cells[:width] + [""] * (width - len(cells))

    @cached_property
    def sample(self) -> list[list[str]]:
        return [cells for _, cells in islice(self.rows(), ROWS_SAMPLED)]

    def cells(self, column: int) -> list[str]:
        """One column. Its neighbours are read with it, since each reading takes the whole file."""
        if column not in self._columns:
            start = column - column % COLUMNS_AT_ONCE
            block: list[list[str]] = [[] for _ in self.header[start : start + COLUMNS_AT_ONCE]]
            # Labels and groups repeat, and one copy of each saves most of the memory.
            shared: dict[str, str] = {}
            del self._lines[:]
            for line, cells in self.rows():
                self._lines.append(line)
                if len(shared) > 100_000:
                    shared.clear()
                for kept, cell in zip(block, cells[start:], strict=False):
                    kept.append(shared.setdefault(cell, cell))
            self._columns.update(enumerate(block, start))
        return self._columns.get(column, [])

    @property
    def lines(self) -> Sequence[int]:
        self.cells(0)
        return self._lines

    def usual(self, role: str, taken: Iterable[int | None] = ()) -> list[int]:
        """The columns with the best of the usual names for a role, but for those `taken`."""
        free = sorted(set(range(len(self.header))).difference(taken))
        for spellings in map(str.split, SPELLINGS[role]):
            found = [index for index in free if squashed(self.header[index]) in spellings]
            if found:
                return found
        return []

    def called(self, name: str) -> int | None:
        """A column by its name, however that is spelt, or by its number from 1."""
        if name and name in self.header:
            return self.header.index(name)
        alike = [i for i, cell in enumerate(self.header) if squashed(cell) == squashed(name) != ""]
        if len(alike) == 1:
            return alike[0]
        return int(name) - 1 if name.isdecimal() and 1 <= int(name) <= len(self.header) else None

    def without_header(self, is_file: Callable[[str], bool]) -> "Table":
        """With its columns numbered, if its first row is like the others and names a file."""
        has_file = any(map(PICTURE_NAME.search, self.header)) or (
            not _usual_names_in(self.header) and any(map(is_file, self.header))
        )
        if not (has_file and self.header_line):
            return self

        def records() -> Iterable[Record]:
            return chain([(self.header_line, self.header)], self.records())

        width = max(len(cells) for _, cells in islice(records(), ROWS_SAMPLED))
        return replace(self, header=[str(n + 1) for n in range(width)], records=records)

    def describe(self) -> str:
        """Its columns, each with a value, so that the user can name one."""
        shown = []
        for index, name in enumerate(self.header[:COLUMNS_AT_ONCE]):
            value = next((cells[index] for cells in self.sample if cells[index]), "empty")
            shown.append(f"{name or index + 1} ({value[:40]})")
        return (
            f"{self.name} has the columns {', '.join(shown)}."
            if shown
            else f"{self.name} is empty."
        )


def decode(
    name: str, content: bytes, encoding: str | None, code_pages: Sequence[str] = CODE_PAGES
) -> tuple[str, str]:
    """The text, and the usual name of its encoding, which is detected unless it is given."""
    import chardet

    try:
        if encoding is None:
            candidates = (*UNICODE, *code_pages)
            found = chardet.detect(content, max_bytes=2**40, include_encodings=candidates)
            encoding = found["encoding"] or "utf-8"
        text = content.decode(encoding)
    except LookupError as error:
        raise OptionError(f"--encoding: '{encoding}' is unknown; try windows-1250.") from error
    except ValueError as error:
        raise DataError(f"{name} is not {encoding} text ({error}).") from error
    return text.strip("\ufeff\x1a"), codecs.lookup(encoding).name.replace("cp125", "windows-125")


def text_table(name: str, text: str, form: str) -> Table:
    """Its delimiter is the one under which a header shows, or else the most rows come apart."""
    # One cell may hold a whole picture.
    csv.field_size_limit(max(csv.field_size_limit(), len(text) + 2))
    content = (text + "\n").encode(errors="replace")

    def fit(delimiter: str) -> tuple[bool, bool, bool, int]:
        head = list(islice(_cut(content, delimiter), ROWS_SAMPLED))
        filled = [cells for _, cells in head if any(cells)]
        apart = [cells for cells in filled if len(cells) > 1]
        is_usual = 2 * len(apart) >= len(filled)
        return is_usual, any(map(_usual_names_in, apart)), delimiter != " ", len(apart)

    delimiter = max(DELIMITERS, key=fit)
    _, has_names, *_ = fit(delimiter)
    if delimiter == " " and not has_names:
        content = _with_quoted_paths(content)
    return _below_header(name, form, partial(split_rows, name, content, delimiter), delimiter)


def split_rows(name: str, content: bytes, delimiter: str) -> Iterator[Record]:
    """The rows of UTF-8 text that hold something, but for comments."""
    previous = 0
    for line, cells in _cut(content, delimiter):
        if cells and cells[-1].endswith("\n\0"):
            raise DataError(f"{name}, line {previous + 1}: is a quote left open?")
        previous, cells = line, tidy(cells)
        if cells and not (cells[0].startswith("#") and (len(cells) == 1 or delimiter == " ")):
            yield line, cells


def _cut(content: bytes, delimiter: str) -> Iterator[Record]:
    # The added line is a row of its own, unless an open quote swallows it.
    lines = chain(io.TextIOWrapper(io.BytesIO(content), "utf-8", newline=""), "\0")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    return ((reader.line_num, cells) for cells in reader if cells != ["\0"])


def _with_quoted_paths(content: bytes) -> bytes:
    """In a plain list, a path starts the line and may hold spaces up to its ending."""
    path = rf'(?im)^[^"#\r\n]{{1,300}}?{PICTURE_NAME.pattern}(?=\s)'
    return re.sub(path.encode(), rb'"\g<0>"', content)


def tidy(row: Iterable[str]) -> list[str]:
    """The cells without stray spaces, and without the empty ones at the end."""
    cells = [cell.strip().strip("\0\u200b\ufeff") for cell in row]
    if "'" in "".join(cells):
        cells = list(map(from_text, cells))
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _usual_names_in(cells: list[str]) -> int:
    return len(USUAL_NAMES.intersection(squashed(cell) for cell in cells if len(cell) < 30))


def _below_header(
    name: str, form: str, records: Callable[[], Iterable[Record]], delimiter: str = ""
) -> Table:
    """The header is the first row with two usual names, or else the first that is no title."""
    head = list(islice(records(), ROWS_SAMPLED))
    widths = Counter(len(cells) for _, cells in head)
    usual_width = max(widths, key=lambda width: (widths[width], width), default=0)

    def is_no_title(cells: list[str]) -> bool:
        has_name = len(cells) > 1 and _usual_names_in(cells) > 0
        return len(cells) >= usual_width or has_name or any(map(PICTURE_NAME.search, cells))

    named = [record for record in head if _usual_names_in(record[1]) > 1]
    full = [record for record in head if is_no_title(record[1])]
    start, header = (named or full or [(0, [])])[0]

    def below() -> Iterator[Record]:
        return ((line, cells) for line, cells in records() if line > start and cells != header)

    # R's write.table starts each row with its name, and gives that column no heading.
    first = [cells for line, cells in head if line > start]
    row_names = {cells[0] for cells in first if len(cells) == len(header) + 1}
    has_row_names = delimiter != "," and bool(delimiter) and len(row_names) == len(first) > 1
    headings = ["" if _NO_HEADING.fullmatch(cell) else cell for cell in header]
    return Table(name, form, [""] * has_row_names + headings, below, delimiter, start)


def workbook_tables(name: str, content: bytes) -> list[Table]:
    """One for each sheet."""
    from python_calamine import CalamineError, CalamineWorkbook

    tables = []
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(content))
        for title in book.sheet_names:
            rows = book.get_sheet_by_name(title).to_python(skip_empty_area=False)
            numbered = enumerate((tidy(map(cell_text, row)) for row in rows), start=1)
            records = [(line, cells) for line, cells in numbered if cells]
            called = f"{name}:{title}" if len(book.sheet_names) > 1 else name
            tables.append(_below_header(called, "workbook", records.copy))
    except CalamineError as error:
        raise DataError(f"{name} is not a readable workbook: {error}.") from error
    return tables


def json_rows(name: str, text: str) -> dict[str, list[dict[str, Any]]]:
    """Each table's rows by its name. Several lists in one object are as a workbook's sheets.

    A table is one object a line, a list of objects, or an object of files and their labels.
    """
    try:
        if name.lower().endswith("l") or re.match(r"\s*\{.*\}\s*\n\{", text):
            found = [json.loads(line) for line in text.split("\n") if line.strip()]
        else:
            found = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{name} is not valid JSON: {error}.") from error
    if isinstance(found, dict):
        lists = {
            f"{name}:{key}": rows
            for key, rows in found.items()
            if isinstance(rows, list) and rows and all(isinstance(row, dict) for row in rows)
        }
        if lists:
            return lists if len(lists) > 1 else {name: lists.popitem()[1]}
        found = [{"filename": key, **_as_row("label", value)} for key, value in found.items()]
    return {name: [_as_row("path", row) for row in found] if isinstance(found, list) else []}


def _as_row(column: str, value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {column: value}


def table_of_rows(name: str, form: str, rows: Sequence[dict[str, Any]]) -> Table:
    rows = list(map(_flat, rows))
    header = list(dict.fromkeys(column for row in rows for column in row))
    cells = (tidy(cell_text(row.get(column)) for column in header) for row in rows)
    return Table(name, form, header, list(enumerate(cells, start=1)).copy)


def _flat(row: dict[str, Any]) -> dict[str, Any]:
    """An object in a cell gives a column for each of its fields, such as `meta.label`."""
    flat = {}
    for column, cell in row.items():
        if isinstance(cell, dict):
            flat.update({f"{column}.{key}": value for key, value in cell.items()})
        else:
            flat[column] = cell
    return flat


def cell_text(value: object) -> str:
    if isinstance(value, list):
        return "|".join(map(str, value))
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None else str(value)


def as_text(cell: str) -> str:
    """Put an apostrophe before anything that a spreadsheet would run."""
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell


def from_text(cell: str) -> str:
    """Undo `as_text`."""
    return cell[1:] if cell.startswith("'") and as_text(cell[1:]) == cell else cell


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
