"""The cases of an exported random sample that have no truth, and so count against a promise."""

import csv
import posixpath
from collections.abc import Callable
from dataclasses import replace

from demur.tables import from_text
from demur_training.data.files import Files
from demur_training.data.names import loose_spelling
from demur_training.data.source import Source
from demur_training.data.splits import Split

UNKNOWN = "unknown.csv"
HEADER = ["path", "group", "case"]


def with_unknown_cases(files: Files, read: Callable[[Files], Source]) -> Source:
    """What `read` finds among the other files, and then the cases that `unknown.csv` lists."""
    tables = {
        name: rows
        for name in files.names
        if posixpath.basename(name) == UNKNOWN and (rows := _rows(files, name))
    }
    listed = [
        (posixpath.join(posixpath.dirname(table), path) if path else None, group)
        for table, rows in tables.items()
        for path, group, _ in rows
    ]
    paths = [path for path, _ in listed if path]
    groups = [loose_spelling(from_text(group)) for path, group in listed if path]
    if not listed:
        return read(files)
    hidden = {*tables, *paths}
    files.names = [name for name in files.names if name not in hidden]
    source = replace(read(files), lost=len(listed) - len(paths))
    return source.with_unknown(paths, groups, lambda row: files.image(paths[row]), Split.UNASSIGNED)


def _rows(files: Files, name: str) -> list[list[str]]:
    """None of them, unless it is the table that `demur cases export` writes."""
    lines = files.read(name).decode("utf-8-sig", errors="replace").splitlines()
    header, *rows = csv.reader(lines or [""])
    return [row for row in rows if len(row) == len(HEADER)] if header == HEADER else []
