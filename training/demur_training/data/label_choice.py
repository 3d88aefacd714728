"""Choosing between a table's columns and the class folders, if no column is plainly the label."""

from dataclasses import replace

from demur.core.errors import DataError
from demur_training.data.class_folders import are_serial, layout_if_any
from demur_training.data.columns import Columns, label_candidates
from demur_training.data.discovery import Listing
from demur_training.data.names import NO_VALUE
from demur_training.data.request import Findings, some

NAME_THE_LABEL = "Name the one with the labels with --label-column."


def settle_label(columns: Columns, listing: Listing, findings: Findings) -> Columns:
    """Where no column has a label's usual name, choose between the others and the folders."""
    table = columns.table
    if columns.label:
        # A competition's test table has the column, and nothing in it.
        is_blank = all(NO_VALUE.issuperset(table.columns[index]) for index in columns.label)
        return replace(columns, label=()) if is_blank and len(listing.tables) > 1 else columns
    candidates = label_candidates(columns)
    if not candidates or findings.request.folder_level("label"):
        return columns
    if findings.request.label_column and len(findings.request.paths) == 1:
        return columns
    layout = layout_if_any(table.matcher, table.matcher.images, findings)
    found = (table.matcher.find(cell, table.folder).names for cell in table.columns[columns.path])
    places = [layout.place_of(names[0]) if names else None for names in found]
    folders = [place.label if place else "" for place in places]
    has_folders = any(folders) and len(layout.classes) > 1
    is_bare = len(columns.unused) == 1
    if has_folders and any(agree(table.columns[index], folders) for index in candidates):
        return columns
    if len(candidates) == 1 and ((listing.is_whole and is_bare) or not has_folders):
        return replace(columns, label=(candidates[0],))
    if has_folders and not (listing.is_whole or is_bare or are_serial(layout.classes)):
        findings.notes.append(
            f"The classes are the folders; to take them from {table.name}, pass --label-column."
        )
        return columns
    named = [
        index
        for other in listing.tables
        for label in other.label
        for index in candidates
        if table.header[index] == other.table.header[label]
    ]
    if not named and any(other.label for other in listing.tables):
        return columns
    or_folders = f", or 'folder1' for {some(sorted(layout.classes))}" if has_folders else ""
    raise DataError(
        f"{table.describe()} Which is the label? Name it with --label-column{or_folders}."
    )


def agree(cells: list[str], folders: list[str]) -> bool:
    """Whether they sort the rows into the same sets, under whatever names."""
    pairs = {(cell, folder) for cell, folder in zip(cells, folders, strict=True) if folder}
    return len(pairs) == len({cell for cell, _ in pairs}) == len({folder for _, folder in pairs})
