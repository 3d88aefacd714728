"""A table that lists images: finding its delimiter, its header and its column of files."""

import re
from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from demur.core.errors import DataError
from demur_training.data.matching import ENDING, Fit, Matcher
from demur_training.data.names import squashed
from demur_training.data.request import DataRequest
from demur_training.data.table_formats import Record, Sheet

ROWS_SAMPLED = 100
COLUMNS_LISTED = 30
VALUES_SHARED = 10_000
# Usual names of each column. Those of an earlier line win over those of a later one.
SPELLINGS = {
    "path": (
        "path",
        "file filename filepath image imagepath imagefile imagename img imgpath",
    ),
    "label": (
        "label",
        "labels class classname category diagnosis target",
        "choice choices dx tag tags labelname classlabel categoryname groundtruth",
        "classid labelid categoryid",
    ),
    "value": ("value",),
    "mask": ("mask", "maskpath maskfile maskname"),
    "group": (
        "group",
        "groupid patient patientid lot lotid subject subjectid slide slideid",
    ),
    "split": ("split", "subset set"),
    "sampling": ("sampling",),
}


@dataclass(frozen=True)
class Table:
    name: str
    form: str
    header: list[str]
    lines: Sequence[int]
    columns: list[list[str]]
    matcher: Matcher
    delimiter: str

    @property
    def folder(self) -> str:
        return folder_of(self.name)

    def describe(self) -> str:
        """Its columns, each with a value, so that the user can name one."""
        shown = [
            f"{name or number} ({next(filter(None, cells), 'empty')[:40]})"
            for number, (name, cells) in enumerate(zip(self.header, self.columns, strict=True), 1)
        ]
        if len(shown) > COLUMNS_LISTED:
            shown[COLUMNS_LISTED:] = ["..."]
        return f"{self.name} has the columns {', '.join(shown)}."


def folder_of(name: str) -> str:
    """With its final slash, or empty."""
    return name[: name.rfind("/") + 1]


def usual_columns(header: list[str], role: str) -> list[int]:
    """The columns with the best of the usual names. `data.image` counts as `image`."""
    names = [{squashed(cell), squashed(cell.rpartition(".")[2])} for cell in header]
    for exact in (True, False):
        for spellings in map(str.split, SPELLINGS[role]):
            found = [
                index
                for index, cell in enumerate(header)
                if (squashed(cell) in spellings if exact else names[index] & set(spellings))
            ]
            if found:
                return found
    return []


def column_called(header: list[str], name: str | None) -> int | None:
    """By its name, however that is spelt, or by its number from 1."""
    if not name:
        return None
    if name in header:
        return header.index(name)
    alike = [index for index, cell in enumerate(header) if squashed(cell) == squashed(name) != ""]
    if len(alike) == 1:
        return alike[0]
    return int(name) - 1 if name.isdecimal() and 1 <= int(name) <= len(header) else None


def read_table(sheet: Sheet, matcher: Matcher, request: DataRequest) -> Table | None:
    """None if no row names the usual columns and no cell names a file."""
    heads = {mark: _head(sheet, mark) for mark in sheet.readings}
    if sheet.headed:
        return _rows_below(sheet, "", *heads[""][0], matcher) if heads[""] else None
    for delimiter, head in heads.items():
        for line, cells in head:
            # A title is words with spaces between them, so spaces are trusted only beside files.
            if not delimiter.startswith(" ") and _names_path_and_label(cells, request):
                return _rows_below(sheet, delimiter, line, cells, matcher)
    fits = {
        mark: _best_column(head, matcher, folder_of(sheet.name)) for mark, head in heads.items()
    }
    delimiter = max(fits, key=lambda mark: (fits[mark][0], _usual_width(heads[mark]) > 1))
    score, column = fits[delimiter]
    if not score:
        return None
    line, header = _header_above(heads[delimiter], column, matcher, folder_of(sheet.name))
    return _rows_below(sheet, delimiter, line, header, matcher)


def describe_sheet(sheet: Sheet) -> str:
    """For a sheet that `read_table` could make nothing of."""
    first_rows = [cells for mark in sheet.readings for _, cells in _head(sheet, mark)[:1]]
    first = next((cells for cells in first_rows if len(cells) > 1), first_rows and first_rows[0])
    start = f"it starts with {', '.join(first[:COLUMNS_LISTED])[:300]}" if first else "it is empty"
    return (
        f"{sheet.name} has no header with the columns 'path' and 'label', and no column that "
        f"names a file; {start}."
    )


def files_named(cells: list[str], matcher: Matcher, beside: str) -> dict[str, Fit]:
    """The files that these cells name, with how well they fit."""
    matches = (matcher.find(cell, beside) for cell in dict.fromkeys(cells))
    return {match.names[0]: match.fit for match in matches if match.fit}


def _head(sheet: Sheet, delimiter: str) -> list[Record]:
    head: list[Record] = []
    try:
        head.extend(islice(sheet.readings[delimiter](), ROWS_SAMPLED))
    except DataError:
        # Under a wrong delimiter a quote can run on. Under the right one, it is raised again.
        return head
    return head


def _names_path_and_label(cells: list[str], request: DataRequest) -> bool:
    return all(
        usual_columns(cells, role)
        or (role == "label" and (usual_columns(cells, "value") or usual_columns(cells, "mask")))
        or (not (name := request.column(role) or "0").isdecimal() and name in cells)
        for role in ("path", "label")
    )


def _usual_width(head: list[Record]) -> int:
    widths = Counter(len(cells) for _, cells in head)
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _best_column(head: list[Record], matcher: Matcher, beside: str) -> tuple[int, int]:
    """How well the column that best names files does so, and its index."""
    scores = [(0, 0)]
    for column in range(max((len(cells) for _, cells in head), default=0)):
        cells = [cells[column] for _, cells in head if column < len(cells)]
        # A number in a sentence, or a class number, may be the stem of a file by chance.
        if 2 * len(found := files_named(cells, matcher, beside)) >= len(set(cells)) or any(
            fit is Fit.EXACT for fit in found.values()
        ):
            scores.append((sum(found.values()), column))
    return max(scores, key=lambda score: score[0])


def _header_above(head: list[Record], column: int, matcher: Matcher, beside: str) -> Record:
    """The row before the first that names a file, or else the numbers of the columns."""
    cells = [row[column] if column < len(row) else "" for _, row in head]
    first = next(index for index, cell in enumerate(cells) if matcher.find(cell, beside).fit)
    width = _usual_width(head[first:])

    def is_row(index: int) -> bool:
        """Whether it looks like the rows below, though its file is missing."""
        cell = cells[index]
        if ENDING.search(cells[first]):
            return bool(ENDING.search(cell)) and not usual_columns([cell], "path")
        return len(head[index][1]) == width and bool(re.search(r"\d", cell))

    while first and is_row(first - 1):
        first -= 1
    for line, row in reversed(head[:first]):
        if len(row) >= width and not row[0].startswith("#"):
            return line, row
    return head[first][0] - 1, [str(number + 1) for number in range(max(width, column + 1))]


def _rows_below(
    sheet: Sheet, delimiter: str, start: int, header: list[str], matcher: Matcher
) -> Table:
    lines = array("q")
    values: list[dict[str, str]] = [{} for _ in header]
    columns: list[list[str]] = [[] for _ in header]
    is_numbered = header == [str(number + 1) for number in range(len(header))]
    for line, cells in sheet.readings[delimiter]():
        is_comment = (
            cells and cells[0].startswith("#") and (len(cells) == 1 or delimiter.startswith(" "))
        )
        if line <= start or is_comment or (cells == header and not is_numbered):
            continue
        # In a workbook, a remark beside the table has a cell of its own and shifts nothing.
        if len(cells) > len(header) and delimiter:
            raise DataError(
                f"{sheet.name}, line {line}: {len(cells)} cells under {len(header)} column names. "
                f"Put quotes around any value that holds {delimiter!r}."
            )
        lines.append(line)
        cells += [""] * (len(header) - len(cells))
        for column, cell, known in zip(columns, cells, values, strict=False):
            # Labels and groups repeat, and one copy of each saves most of the memory.
            if len(known) > VALUES_SHARED:
                known.clear()
            column.append(known.setdefault(cell, cell))
    return Table(sheet.name, sheet.form, header, lines, columns, matcher, delimiter)
