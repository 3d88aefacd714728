"""Putting together what several tables, and the class folders beside them, say of each image."""

from demur.core.errors import DataError
from demur_training.data.class_folders import Layout, layout_if_any
from demur_training.data.columns import Columns
from demur_training.data.discovery import Listing
from demur_training.data.label_choice import NAME_THE_LABEL, agree
from demur_training.data.label_files import forget_sole_split, merge_repeats, read_entries
from demur_training.data.named_splits import take_splits_from_names
from demur_training.data.names import clean_text
from demur_training.data.request import Findings, some
from demur_training.data.source import Entry


def combine(listing: Listing, findings: Findings) -> list[Entry]:
    """The labelled images of these tables, and of class folders that belong with them."""
    tables, known_problems = listing.tables, len(findings.problems)
    read = [(columns, read_entries(columns, findings)) for columns in tables]
    for columns in tables:
        findings.notes.append(columns.describe())
        findings.notes += _encoding_note(columns, findings)
    matcher = tables[0].table.matcher
    is_labelled = any(columns.label for columns in tables)
    needs_folders = not (listing.is_whole and is_labelled) or findings.request.folder_level("group")
    layout = layout_if_any(matcher, matcher.images if needs_folders else [], findings)

    listed: set[str] = set()
    unlisted: list[str] = []
    if not listing.is_whole:
        listed = {entry.name for _, entries in read for entry in entries}
        unlisted = [name for name in matcher.images if name not in listed]
        _name_numbered_classes([entry for _, entries in read for entry in entries], layout)
    classes = {entry.label for _, entries in read for entry in entries} - {""}
    rest = layout_if_any(matcher, unlisted, findings) if layout.places == {} else layout
    # Folders label the unlisted images only if they speak of the same classes as the tables.
    folders_count = not is_labelled or not classes.isdisjoint(map(clean_text, rest.classes))
    more = [
        Entry(matcher.files, name, clean_text(place.label), place.split, place.group)
        for name in unlisted
        if folders_count and (place := rest.place_of(name))
    ]
    if not folders_count:
        _check_coverage(tables, listed, unlisted, layout)
    elif not listing.is_whole and all(map(rest.place_of, listed)):
        # The folders say it all, so a row that is out of date is no reason to stop.
        if stale := findings.problems[known_problems:]:
            findings.notes.append(f"Ignored {len(stale):,} rows, such as {stale[0]}")
        del findings.problems[known_problems:]
    take_splits_from_names(read)

    entries = merge_repeats([*((c.table.name, entries) for c, entries in read), ("", more)])
    for entry in entries:
        if (not entry.label or not entry.group) and (place := layout.place_of(entry.name)):
            entry.group = entry.group or place.group
            entry.label = entry.label or (place.label if folders_count else "")
    labelled = [entry for entry in entries if entry.label]
    if not labelled:
        raise _nothing_labelled(tables, findings)
    if all(columns.split is None for columns in tables):
        forget_sole_split(labelled)
    if more:
        findings.notes.append(f"{len(more):,} images in no table take the class of their folder.")
    joined = {entry.name for entry in more}
    left = [name for name in unlisted if name not in joined]
    findings.note_unlabelled([*(entry.name for entry in entries if not entry.label), *left])
    return labelled


def _name_numbered_classes(entries: list[Entry], layout: Layout) -> None:
    """A table that only numbers the class folders does not take their names away."""
    if not layout.places or not all(entry.label.isdigit() for entry in entries):
        return
    folders = [place.label if (place := layout.place_of(e.name)) else "" for e in entries]
    if all(folders) and len(set(folders)) > 1 and agree([e.label for e in entries], folders):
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


def _nothing_labelled(tables: list[Columns], findings: Findings) -> DataError:
    table = tables[0].table
    if not table.lines:
        return DataError(f"{table.name} lists no images.")
    if not tables[0].label:
        findings.check_flags()
        return DataError(f"{table.describe()} {NAME_THE_LABEL}")
    return DataError(
        f"No row of {table.name} can be used. {' '.join(findings.problems[:3])} "
        f"{table.describe()} {findings.request.where_to_look}"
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
