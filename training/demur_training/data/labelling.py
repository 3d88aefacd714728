"""A folder or an archive as a source: by its tables if it has any, else by its class folders."""

from dataclasses import replace

from demur.core.errors import DataError
from demur_training.data.class_folders import check_subfolders, layout_of
from demur_training.data.columns import guess_groups
from demur_training.data.combining import combine
from demur_training.data.discovery import Inventory, Listing
from demur_training.data.label_choice import NAME_THE_LABEL, settle_label
from demur_training.data.label_files import group_copies
from demur_training.data.matching import Matcher
from demur_training.data.request import Findings, some
from demur_training.data.source import Entry, Source


def read_classes(inventory: Inventory, findings: Findings) -> Source:
    """The images that a named table lists, or else all that tables and class folders label."""
    matcher, table, listing = inventory.matcher, inventory.named, inventory.listing
    files, wrapper = matcher.files, ""
    tables = guess_groups([settle_label(c, listing, findings) for c in listing.tables], findings)
    if not listing.is_whole:
        idle = [columns for columns in tables if columns.says_nothing]
        reasons = [*listing.reasons, *(f"{c.table.describe()} {NAME_THE_LABEL}" for c in idle)]
        tables = [columns for columns in tables if not columns.says_nothing]
        listing = replace(listing, reasons=reasons)
    listing = replace(listing, tables=tables)
    if tables:
        entries = combine(listing, findings)
    elif table:
        raise DataError(f"{' '.join(listing.reasons)} {findings.request.where_to_look}")
    else:
        entries, wrapper = _from_folders(matcher, listing, findings)
    if table is None:
        _note_other_files(matcher, listing, findings)
        if listing.is_whole and (rest := len(matcher.images) - len(entries)) > 0:
            findings.notes.append(f"{rest:,} other images in {files.place} are not used.")
    group_copies(entries, findings.request)
    return Source.of_entries(entries, wrapper)


def _from_folders(
    matcher: Matcher, listing: Listing, findings: Findings
) -> tuple[list[Entry], str]:
    files, request = matcher.files, findings.request
    layout = layout_of(matcher, matcher.images, findings)
    if not layout.places:
        if listing.reasons and len(request.paths) == 1:
            findings.check_flags()
        reasons = ["", *listing.reasons[:3], findings.request.where_to_look]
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
    findings.note_unlabelled(unlabelled)
    return entries, layout.wrapper


def _note_other_files(matcher: Matcher, listing: Listing, findings: Findings) -> None:
    files = matcher.files
    if len(matcher.images) < len(files.images):
        masks = sorted(set(files.images).difference(matcher.images))
        findings.notes.append(f"Ignored as masks: {some(masks)}. --task segmentation uses them.")
    if len(files.images) < len(files.names):
        used = {columns.table.name.partition(":")[0] for columns in listing.tables}
        if others := sorted(set(files.names).difference(files.images, used)):
            findings.notes.append(f"Ignored files: {some(others, 5)}.")
