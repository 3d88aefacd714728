"""Finding the tables that list the images of a folder or an archive."""

import posixpath
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from demur.core.errors import DataError, OptionError
from demur_training.data.columns import Columns, choose_columns, names_files, path_column
from demur_training.data.files import TABLE_ENDINGS, Files, open_files
from demur_training.data.matching import Matcher
from demur_training.data.names import splits_among
from demur_training.data.request import DataRequest, Findings
from demur_training.data.table_formats import Sheet, read_sheets
from demur_training.data.tables import ROWS_SAMPLED, Table, describe_sheet, read_table

# Deeper tables, or more in one folder, describe single images or classes.
DEEPEST_TABLE = 2
MOST_TABLES_IN_A_FOLDER = 30


@dataclass(frozen=True)
class Listing:
    """The tables that list images, and why each other one does not."""

    tables: list[Columns]
    reasons: list[str]
    # The table was named, or is plainly the folder's one label file, so only its rows count.
    is_whole: bool


@dataclass
class Inventory:
    """One DATA argument's files, and the table among them that was named, if any."""

    matcher: Matcher
    named: str | None
    findings: Findings

    @property
    def name(self) -> str:
        return str(self.matcher.files.place / (self.named or ""))

    @cached_property
    def listing(self) -> Listing:
        return find_tables(self.matcher, self.named, self.findings)


def find_tables(own: Matcher, named: str | None, findings: Findings) -> Listing:
    """Read the table `named`, or else whichever tables among the files list images."""
    files = own.files
    matchers = matchers_for(own, findings.request)
    if sole := named or _plain_label_file(files):
        tables, reasons = _read(files, [sole], matchers, findings, strict=True)
        if named or any(columns.label for columns in tables):
            if not named and tables[0].split is None:
                others = [name for name in tables_near_top(files) if name != sole]
                stems = {name: posixpath.splitext(name.rpartition("/")[2])[0] for name in others}
                splits = splits_among(stems.values())
                lists = [name for name in others if stems[name] in splits]
                tables += _read(files, lists, matchers, findings, strict=False)[0]
            return Listing(tables, reasons, is_whole=True)
    tables, reasons = _read(files, tables_near_top(files), matchers, findings, strict=False)
    numeric = list(filter(_may_fit_by_chance, tables))
    if numeric and 3 * sum(len(c.table.lines) for c in numeric) < len(matchers[0].images):
        reasons += [columns.table.describe() for columns in numeric]
        tables = [columns for columns in tables if not any(columns is c for c in numeric)]
    return Listing(tables, reasons, is_whole=False)


def _may_fit_by_chance(columns: Columns) -> bool:
    """Any table of numbers, such as a list of the classes, seems to name 1.png and 2.png."""
    table = columns.table
    labels_repeat = any(2 * len(set(table.columns[i])) <= len(table.lines) for i in columns.label)
    return not labels_repeat and all(map(str.isdigit, table.columns[columns.path][:ROWS_SAMPLED]))


def matchers_for(own: Matcher, request: DataRequest) -> list[Matcher]:
    """Where to look for a table's images, in order."""
    if request.images is None:
        return [own]
    if elsewhere := open_files(Path(request.images)):
        given = Matcher(elsewhere)
    else:
        inside = f"/{request.images.strip('/')}/"
        name = next((f"/{name}" for name in own.files.names if inside in f"/{name}"), None)
        if name is None:
            raise OptionError(f"--images: there is no folder or archive {request.images}.")
        given = Matcher(own.files, name[1 : name.index(inside) + len(inside)])
    # Of several DATA arguments, some may have their images with them.
    return [given, own] if len(request.paths) > 1 else [given]


def _plain_label_file(files: Files) -> str | None:
    tables = [n for n in files.names if "/" not in n and n.lower().endswith((".csv", ".tsv"))]
    if len(named := [name for name in tables if name.lower()[:-4] == "labels"]) == 1:
        return named[0]
    folders = {name.partition("/")[0] for name in files.names if "/" in name}
    is_alone = len(tables) == 1 and len(folders) < 2 and "submission" not in tables[0].lower()
    return tables[0] if is_alone else None


def tables_near_top(files: Files) -> list[str]:
    tables = [name for name in files.names if name.lower().endswith(TABLE_ENDINGS)]
    if not tables:
        return []
    wrapper = posixpath.commonprefix([files.names[0], files.names[-1]]).count("/")
    stems = {posixpath.splitext(name.rpartition("/")[2])[0] for name in files.images}
    crowding = Counter(posixpath.dirname(name) for name in tables)
    return [
        name
        for name in tables
        if name.count("/") - wrapper <= DEEPEST_TABLE
        and (crowding[posixpath.dirname(name)] <= MOST_TABLES_IN_A_FOLDER or "parquet" in name)
        and posixpath.splitext(name.rpartition("/")[2])[0] not in stems
        # A competition's example of an answer has made-up labels.
        and "submission" not in name.rpartition("/")[2].lower()
    ]


def _read(
    files: Files, names: list[str], matchers: list[Matcher], findings: Findings, strict: bool
) -> tuple[list[Columns], list[str]]:
    """With `strict`, a table counts even if none of its files is found."""
    tables, reasons = [], []
    for name in names:
        try:
            sheets = read_sheets(files, name, findings.request.encoding)
            read = [_read_sheet(sheet, matchers, findings) for sheet in sheets]
        except DataError as error:
            # A licence or a log may mention images, and need not be a table at all.
            if strict or name.lower().endswith((".csv", ".tsv", ".parquet", ".jsonl")):
                raise
            reasons.append(str(error))
            findings.notes.append(f"Ignored: {error}")
            continue
        for sheet, (table, path, found) in zip(sheets, read, strict=True):
            if table and table.describe() not in findings.columns_seen:
                findings.columns_seen.append(table.describe())
            if table and path is not None and (found or (strict and len(sheets) == 1)):
                tables.append(choose_columns(table, path, findings))
            elif table and table.lines:
                reasons.append(f"{table.describe()} None of them names a file that is there.")
            else:
                reasons.append(describe_sheet(sheet))
    return tables, reasons


def _read_sheet(
    sheet: Sheet, matchers: list[Matcher], findings: Findings
) -> tuple[Table | None, int | None, bool]:
    """The table, its column of files, and whether any of those was found."""
    table, path = None, None
    for matcher in [Matcher(sheet.embedded)] if sheet.embedded else matchers:
        table = read_table(sheet, matcher, findings.request)
        path = path_column(table, findings) if table else None
        if table and matcher is matchers[0]:
            findings.flags_used.add("images")
        if table and path is not None and names_files(table, path):
            return table, path, True
    return table, path, False
