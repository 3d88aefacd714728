"""Splits that are written in the names of tables, or of the folders of their images."""

import posixpath

from demur_training.data.columns import Columns
from demur_training.data.names import folded, splits_among
from demur_training.data.source import Entry
from demur_training.data.splits import Split


def take_splits_from_names(read: list[tuple[Columns, list[Entry]]]) -> None:
    """Where a table has no split column, use its name or its images' folders."""
    silent = [(c.table, entries) for c, entries in read if c.split is None]
    by_table = splits_of_paths({_without_ending(c.table.name) for c, _ in read})
    by_folder = splits_of_paths({e.name.rpartition("/")[0] for _, es in silent for e in es})
    tables_differ = len(set(by_table.values())) > 1
    for table, entries in silent:
        of_table = by_table[_without_ending(table.name)]
        for entry in entries:
            folder = entry.name.rpartition("/")[0]
            of_folder = by_folder[folder]
            # The folder `train` may hold the class of that name.
            if of_folder >= 0 and folded(folder.rpartition("/")[2]) == folded(entry.label):
                of_folder = by_folder.get(folder.rpartition("/")[0], _outer_split(folder))
            prefer_table = (tables_differ and of_table >= 0) or of_folder < 0
            entry.split = of_table if prefer_table else of_folder


def _without_ending(table_name: str) -> str:
    file_name, _, sheet = table_name.partition(":")
    return posixpath.join(posixpath.splitext(file_name)[0], sheet).rstrip("/")


def splits_of_paths(paths: set[str]) -> dict[str, Split]:
    """The split that the innermost part of each path names, apart from what all paths share."""
    parts = {path: path.split("/") for path in paths}
    shared = len(posixpath.commonprefix(list(parts.values()))) if len(paths) > 1 else 0
    named = splits_among(part for path in parts.values() for part in path[shared:])
    return {
        path: next((named[p] for p in reversed(own[shared:]) if p in named), Split.UNASSIGNED)
        for path, own in parts.items()
    }


def _outer_split(folder: str) -> Split:
    outer = folder.rpartition("/")[0]
    return splits_of_paths({outer})[outer]
