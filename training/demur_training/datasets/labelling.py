"""Putting together what tables and folders say about a set of files."""

import posixpath
import re
from collections import Counter
from dataclasses import replace

from demur.errors import DataError
from demur_training.datasets.class_folders import Layout, are_serial, check_subfolders, read_layout
from demur_training.datasets.columns import Columns, guess_groups, label_candidates
from demur_training.datasets.discovery import Listing, find_tables
from demur_training.datasets.files import Files
from demur_training.datasets.label_files import merge_repeats, read_entries
from demur_training.datasets.matching import Matcher
from demur_training.datasets.names import NO_VALUE, clean_text, folded, splits_among
from demur_training.datasets.request import NO_COLUMN, Findings, some
from demur_training.datasets.source import Entry, Source
from demur_training.datasets.splits import Split

# Roboflow names each augmented copy after its original, and then adds this.
COPY_SUFFIX = re.compile(r"\.rf\.[0-9a-f]{32}\.\w+$")


def read_files(files: Files, table: str | None, findings: Findings) -> Source:
    """The images that `table` lists, or without it all that tables and class folders label."""
    matcher = Matcher(files)
    listing = find_tables(matcher, table, findings)
    wrapper = ""
    if listing.tables:
        entries = _from_tables(listing, findings)
    elif table:
        raise DataError(f"{' '.join(listing.reasons)} {_where_to_look(findings)}")
    else:
        entries, wrapper = _from_folders(matcher, listing, findings)
    if table is None:
        _note_other_files(matcher, listing, findings)
        if listing.is_whole and (rest := len(matcher.images) - len(entries)) > 0:
            findings.notes.append(f"{rest:,} other images in {files.place} are not used.")
    for entry in entries:
        if not entry.group and ".rf." in entry.name and findings.request.group_column != NO_COLUMN:
            original = COPY_SUFFIX.sub("", entry.name.rpartition("/")[2])
            entry.group = f"{entry.label}/{original}"
    return Source.of_entries(entries, wrapper)


def _where_to_look(findings: Findings) -> str:
    if findings.request.images:
        return f"The images were looked for in {findings.request.images}."
    return "If the images are elsewhere, name their folder with --images."


def _from_folders(
    matcher: Matcher, listing: Listing, findings: Findings
) -> tuple[list[Entry], str]:
    files, request = matcher.files, findings.request
    layout = _layout(matcher, matcher.images, findings)
    if not layout.places:
        reasons = ["", *listing.reasons[:3], _where_to_look(findings)]
        tables = " ".join(reasons) if listing.reasons else ""
        raise DataError(
            f"{files.place} holds no images in class folders. Put each class in a folder of its "
            f"own, or list the files and their labels in a table.{tables}"
        )
    settled = request.folder_level("label") or request.folder_level("group")
    if not settled and (note := check_subfolders(str(files.place), layout)):
        findings.notes.append(note)
    entries, unlabelled = [], []
    for name in matcher.images:
        if place := layout.place_of(name):
            entries.append(Entry(files, name, *place))
        elif name.rpartition("/")[0] in layout.unlabelled:
            unlabelled.append(name)
        else:
            findings.problems.append(f"{name}: It is not in a class folder.")
    _note_unlabelled(unlabelled, findings)
    return entries, layout.wrapper


def _layout(matcher: Matcher, names: list[str], findings: Findings) -> Layout:
    request = findings.request
    layout = read_layout(str(matcher.files.place), names, request)
    if request.folder_level("label") and layout.places:
        findings.flags_used.add("label")
    if any(place.group for place in layout.places.values()):
        findings.flags_used.add("group")
    return layout


def _layout_if_any(matcher: Matcher, names: list[str], findings: Findings) -> Layout:
    """Beside a table, folders may be arranged in any way."""
    try:
        return _layout(matcher, names, findings)
    except DataError:
        return Layout("", {}, set(), {})


def _from_tables(listing: Listing, findings: Findings) -> list[Entry]:
    tables = [_settle_label(columns, listing, findings) for columns in listing.tables]
    tables = guess_groups(tables, findings)
    read = [(columns, read_entries(columns, findings)) for columns in tables]
    for columns in tables:
        findings.notes.append(columns.describe())
        findings.notes += _encoding_note(columns, findings)
    matcher = tables[0].table.matcher
    is_labelled = any(columns.label for columns in tables)
    needs_folders = not (listing.is_whole and is_labelled) or findings.request.folder_level("group")
    layout = _layout_if_any(matcher, matcher.images if needs_folders else [], findings)

    listed: set[str] = set()
    unlisted: list[str] = []
    if not listing.is_whole:
        listed = {entry.name for _, entries in read for entry in entries}
        unlisted = [name for name in matcher.images if name not in listed]
        _name_numbered_classes([entry for _, entries in read for entry in entries], layout)
    classes = {entry.label for _, entries in read for entry in entries} - {""}
    rest = _layout_if_any(matcher, unlisted, findings) if layout.places == {} else layout
    # Folders label the unlisted images only if they speak of the same classes as the tables.
    folders_count = not is_labelled or not classes.isdisjoint(map(clean_text, rest.classes))
    more = [
        Entry(matcher.files, name, clean_text(place.label), place.split, place.group)
        for name in unlisted
        if folders_count and (place := rest.place_of(name))
    ]
    if not folders_count:
        _check_coverage(tables, listed, unlisted, layout)
    _take_splits_from_names(read)

    entries = merge_repeats([*((c.table.name, entries) for c, entries in read), ("", more)])
    for entry in entries:
        if (not entry.label or not entry.group) and (place := layout.place_of(entry.name)):
            entry.group = entry.group or place.group
            entry.label = entry.label or (place.label if folders_count else "")
    labelled = [entry for entry in entries if entry.label]
    if not labelled:
        raise _nothing_labelled(tables, findings)
    # One name for everything says what the user has, not how to split it.
    if all(c.split is None for c in tables) and len({entry.split for entry in labelled}) == 1:
        for entry in labelled:
            entry.split = Split.UNASSIGNED
    if more:
        findings.notes.append(f"{len(more):,} images in no table take the class of their folder.")
    joined = {entry.name for entry in more}
    left = [name for name in unlisted if name not in joined]
    _note_unlabelled([*(entry.name for entry in entries if not entry.label), *left], findings)
    return labelled


def _settle_label(columns: Columns, listing: Listing, findings: Findings) -> Columns:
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
    layout = _layout_if_any(table.matcher, table.matcher.images, findings)
    found = (table.matcher.find(cell, table.folder).names for cell in table.columns[columns.path])
    places = [layout.place_of(names[0]) if names else None for names in found]
    folders = [place.label if place else "" for place in places]
    has_folders = len(set(folders) - {""}) > 1
    if has_folders and any(_agree(table.columns[index], folders) for index in candidates):
        return columns
    if len(candidates) == 1 and (listing.is_whole or not has_folders):
        return replace(columns, label=(candidates[0],))
    is_bare = len(columns.unused) == 1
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


def _agree(cells: list[str], folders: list[str]) -> bool:
    """Whether they sort the rows into the same sets, under whatever names."""
    pairs = {(cell, folder) for cell, folder in zip(cells, folders, strict=True) if folder}
    return len(pairs) == len({cell for cell, _ in pairs}) == len({folder for _, folder in pairs})


def _name_numbered_classes(entries: list[Entry], layout: Layout) -> None:
    """A table that only numbers the class folders does not take their names away."""
    if not layout.places or not all(entry.label.isdigit() for entry in entries):
        return
    folders = [place.label if (place := layout.place_of(e.name)) else "" for e in entries]
    if all(folders) and len(set(folders)) > 1 and _agree([e.label for e in entries], folders):
        for entry, folder in zip(entries, folders, strict=True):
            entry.label = clean_text(folder)


def _check_coverage(
    tables: list[Columns], listed: set[str], unlisted: list[str], layout: Layout
) -> None:
    """A short table beside class folders, such as one of predictions, may not be the labels."""
    folders = {name.rpartition("/")[0] for name in listed}
    beside = sum(name.rpartition("/")[0] in folders for name in unlisted)
    if (
        beside > len(listed)
        and len({layout.places[f].label for f in folders & layout.places.keys()}) > 1
    ):
        names = some([columns.table.name for columns in tables])
        raise DataError(
            f"{names} lists only {len(listed):,} of {len(listed) + len(unlisted):,} images. To use "
            "just those, pass the table as DATA; to take the classes from the folders "
            f"({some(sorted(layout.classes))}), pass --label-column folder1."
        )


def _take_splits_from_names(read: list[tuple[Columns, list[Entry]]]) -> None:
    """Where a table has no split column, use its name or its images' folders."""
    silent = [(c.table, entries) for c, entries in read if c.split is None]
    by_table = _splits_of_paths({_without_ending(c.table.name) for c, _ in read})
    by_folder = _splits_of_paths({e.name.rpartition("/")[0] for _, es in silent for e in es})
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


def _splits_of_paths(paths: set[str]) -> dict[str, Split]:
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
    return _splits_of_paths({outer})[outer]


def _nothing_labelled(tables: list[Columns], findings: Findings) -> DataError:
    table = tables[0].table
    if not table.lines:
        return DataError(f"{table.name} lists no images.")
    if not tables[0].label:
        findings.check_flags()
        return DataError(f"{table.describe()} Name the one with the labels with --label-column.")
    return DataError(
        f"No row of {table.name} can be used. {' '.join(findings.problems[:3])} "
        f"{table.describe()} {_where_to_look(findings)}"
    )


def _encoding_note(columns: Columns, findings: Findings) -> list[str]:
    table = columns.table
    if findings.request.encoding or not table.form.startswith("windows"):
        return []
    cells = (cell for column in (table.header, *table.columns) for cell in column)
    examples = list(dict.fromkeys(cell[:40] for cell in cells if not cell.isascii()))
    return [
        f"{table.name} does not say its encoding. Read as {table.form}, it holds "
        f"{some(examples)}; if that is garbled, pass --encoding, such as windows-1250."
    ]


def _note_unlabelled(names: list[str], findings: Findings) -> None:
    if names:
        folders = Counter(name.rpartition("/")[0] or "." for name in names)
        counts = [f"{folder}/ ({count:,})" for folder, count in folders.most_common()]
        findings.notes.append(f"Unlabelled images, which are not used: {some(counts)}.")


def _note_other_files(matcher: Matcher, listing: Listing, findings: Findings) -> None:
    files = matcher.files
    if len(matcher.images) < len(files.images):
        masks = sorted(set(files.images).difference(matcher.images))
        findings.notes.append(f"Ignored as masks: {some(masks)}.")
    if len(files.images) < len(files.names):
        used = {columns.table.name.partition(":")[0] for columns in listing.tables}
        if others := sorted(set(files.names).difference(files.images, used)):
            findings.notes.append(f"Ignored files: {some(others, 5)}.")
