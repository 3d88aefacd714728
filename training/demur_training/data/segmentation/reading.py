"""Masks as a source: from COCO files, from a table's column, or from files named as the images."""

import posixpath
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from demur.core.errors import DataError, OptionError
from demur_training.data.columns import Columns, guess_groups, names_files
from demur_training.data.discovery import Inventory, matchers_for
from demur_training.data.files import Files, open_files
from demur_training.data.label_files import Labels, forget_sole_split, group_copies, listed_entries
from demur_training.data.matching import ENDING, Fit, Matcher, plain_path
from demur_training.data.named_splits import splits_of_paths
from demur_training.data.names import NO_VALUE, loose_spelling, squashed
from demur_training.data.request import Findings, by_folder, some
from demur_training.data.segmentation.coco import coco_files, read_coco
from demur_training.data.segmentation.legend_files import USUAL_NAMES, find_legend_file
from demur_training.data.segmentation.pairing import (
    Pairs,
    check_one_mask_each,
    mask_marks,
    own_folders,
    pair,
    pair_by_name,
)
from demur_training.data.segmentation.scanning import scan_masks
from demur_training.data.segmentation.source import Annotation, SegmentationSource
from demur_training.data.source import Entry, Source
from demur_training.data.tables import ROWS_SAMPLED, usual_columns

# The images, what holds each mask file, and the names of each image's mask files.
Found = tuple[list[Entry], dict[str, Files], dict[str, list[str]]]


class _MaskMatcher(Matcher):
    """Searches `among` the masks of --masks, or else among files with a word for a mask."""

    def __init__(self, files: Files, among: list[str] | None) -> None:
        super().__init__(files)
        self._among = None if among is None else dict.fromkeys(among)

    @cached_property
    def images(self) -> list[str]:
        return list(self._among or filter(mask_marks, self.files.images))

    def mask_for(self, cell: str, beside: str) -> str | DataError:
        if cell in NO_VALUE:
            return DataError("the mask is missing")
        names = self.find(cell, beside).names
        if self._among and not self._among.keys() >= set(names):
            names = self._search(plain_path(cell), beside, "", None).names
        if len(names) > 1:
            return DataError(f"the mask could be {some(list(names))}")
        return names[0] if names else DataError(f"there is no mask {cell}")


def is_plainly_segmentation(inventory: Inventory, findings: Findings) -> bool:
    """Whether the images have masks, and no classes."""
    if findings.request.folder_level("label"):
        return False
    if coco_files(inventory):
        return True
    tables = _image_tables(inventory)
    if any(_mask_columns(columns) for columns in tables):
        return all(set(columns.label) <= set(_mask_columns(columns)) for columns in tables)
    if inventory.named or any(columns.label for columns in tables):
        return False
    names = inventory.matcher.files.images
    if not any(map(mask_marks, names)):
        return False
    pairs = pair_by_name(names)
    folders = set(map(own_folders, pairs.masks))
    # A class, such as that of good parts, may have no masks.
    depths = set(map(len, folders))
    folders.update(each for each in map(own_folders, pairs.lone_images) if len(each) in depths)
    has_classes = 1 < len(folders) < len(pairs.masks) + len(pairs.lone_images)
    return 2 * pairs.plain > len(pairs.lone_masks) + len(pairs.masks) and not has_classes


def read_segmentation(inventory: Inventory, findings: Findings) -> Source:
    request = findings.request
    if not request.masks and (names := coco_files(inventory)):
        entries, annotations = read_coco(inventory, names, findings)
        forget_sole_split(entries)
    else:
        entries, annotations = _from_files(inventory, findings)
    if level := request.folder_level("group"):
        wrapper = posixpath.commonprefix([entry.name for entry in entries]).count("/")
        for entry in entries:
            entry.group = loose_spelling(
                "".join(own_folders(entry.name.split("/", wrapper)[-1])[level - 1 :][:1])
            )
        if any(entry.group for entry in entries):
            findings.flags_used.add("group")
    images = [replace(entry, label="") for entry in entries]
    group_copies(images, request)
    return SegmentationSource.of(
        Source.of_entries(images), annotations, annotations[0].legend.classes
    )


def _from_files(inventory: Inventory, findings: Findings) -> tuple[list[Entry], list[Annotation]]:
    listing = inventory.listing
    tables = guess_groups(
        [_with_masks(columns, findings) for columns in _image_tables(inventory)], findings
    )
    tables = [columns for columns in tables if listing.is_whole or not columns.says_nothing]
    in_table = any(columns.label for columns in tables)
    entries, homes, masks = (_from_column if in_table else _from_names)(inventory, tables, findings)
    exported = in_table and all(columns.sampling is not None for columns in tables)
    request = replace(findings.request, legend=None) if exported else findings.request
    first = masks[entries[0].name][0]
    listed = find_legend_file(homes[first], first, request) or find_legend_file(
        inventory.matcher.files, entries[0].name, request
    )
    annotations = scan_masks(homes, masks, listed, findings, exported)
    entries = [entry for entry in entries if entry.name in annotations]
    return entries, [annotations[entry.name] for entry in entries]


def _image_tables(inventory: Inventory) -> list[Columns]:
    """The values 0 and 1 in a legend are not the files 0.png and 1.png."""
    return [
        columns
        for columns in inventory.listing.tables
        if columns.table.name.rpartition("/")[2] not in USUAL_NAMES
        or not all(map(str.isdigit, columns.table.columns[columns.path]))
    ]


def _mask_columns(columns: Columns) -> list[int]:
    """The columns, other than that of the images, whose cells name mask files."""
    table = columns.table

    def names_masks(index: int) -> bool:
        cells = [cell for cell in table.columns[index][:ROWS_SAMPLED] if cell not in NO_VALUE]
        # A Parquet file's own images have no ending.
        if not cells or not (
            ENDING.search(cells[0]) or (table.form == "Parquet" and "/" in cells[0])
        ):
            return False
        is_marked = mask_marks(plain_path(cells[0])) > mask_marks(table.columns[columns.path][0])
        if is_marked or "mask" in squashed(table.header[index]):
            return True
        return index in columns.label and Fit.EXACT in names_files(table, index).values()

    found = list(filter(names_masks, (*columns.label, *columns.unused)))
    return [index for index in usual_columns(table.header, "mask") if index in found] or found


def _with_masks(columns: Columns, findings: Findings) -> Columns:
    """With its column of masks as the label, or with no label."""
    if findings.request.label_column:
        return replace(columns, label=columns.label[:1] if "label" in findings.flags_used else ())
    if len(found := _mask_columns(columns)) > 1:
        raise DataError(
            f"{columns.table.describe()} Which holds the masks? Name it with --label-column."
        )
    return replace(columns, label=tuple(found))


def _from_column(inventory: Inventory, tables: Sequence[Columns], findings: Findings) -> Found:
    given = _MaskMatcher(*_mask_files(inventory, findings)) if findings.request.masks else None
    read: list[tuple[Columns, Labels]] = []
    homes: dict[str, Files] = {}
    for columns in tables:
        table = columns.table
        if not columns.label:
            read.append((columns, [""] * len(table.lines)))
            continue
        cells, own = table.columns[columns.label[0]], inventory.matcher.files
        # With the images elsewhere, the masks may be beside the table or beside them.
        beside = any(c and own.locate(table.folder + plain_path(c)) for c in cells[:ROWS_SAMPLED])
        matcher = given or _MaskMatcher(own if beside else table.matcher.files, None)
        masks = [matcher.mask_for(cell, table.folder) for cell in cells]
        homes |= {mask: matcher.files for mask in masks if isinstance(mask, str)}
        read.append((columns, masks))
    entries = listed_entries(read, findings, "masks")
    return entries, homes, {entry.name: [entry.label] for entry in entries}


def _mask_files(inventory: Inventory, findings: Findings) -> tuple[Files, list[str]]:
    """What --masks means: a folder or an archive, a folder inside DATA, or a suffix."""
    given, own = findings.request.masks or "", inventory.matcher.files
    place, top = Path(given).resolve(), own.place.resolve()
    if place.is_dir() and place != top and place.is_relative_to(top):
        start = f"{place.relative_to(top).as_posix()}/"
        return own, [name for name in own.images if name.startswith(start)]
    inside = [
        name
        for name in own.images
        if f"/{given.strip('/')}/" in f"/{name}" or posixpath.splitext(name)[0].endswith(given)
    ]
    if inside:
        return own, inside
    if elsewhere := open_files(Path(given)):
        return elsewhere, elsewhere.images
    raise OptionError(f"--masks: there is no folder {given}, and no file's name ends in that.")


def _from_names(inventory: Inventory, tables: Sequence[Columns], findings: Findings) -> Found:
    request = findings.request
    files = own = matchers_for(inventory.matcher, request)[0].files
    if request.masks:
        files, masks = _mask_files(inventory, findings)
        images = sorted(set(own.images).difference(masks if files is own else ()))
        # Masks of another kind, such as one of objects beside one of classes, are no images.
        plainest = min(map(mask_marks, images), default=0)
        pairs = pair(
            [name for name in images if mask_marks(name) == plainest], masks, request.masks
        )
    else:
        pairs = pair_by_name(own.images)
    if not pairs.masks:
        raise DataError(
            f"No image in {inventory.name} has a mask. Put the masks in masks/ beside images/ "
            "under the images' names, or say where they are with --masks. For classes or numbers, "
            "pass --task classification or --task regression."
        )
    check_one_mask_each(pairs)
    image, first = next(iter(pairs.masks.items()))
    findings.notes.append(f"{len(pairs.masks):,} images have a mask; {image} has {first[0]}.")
    splits = splits_of_paths({name.rpartition("/")[0] for name in pairs.masks})
    entries = {name: Entry(own, name, "", splits[name.rpartition("/")[0]]) for name in pairs.masks}
    forget_sole_split(list(entries.values()))
    if tables:
        blank = [(columns, [""] * len(columns.table.lines)) for columns in tables]
        listed = {entry.name: entry for entry in listed_entries(blank, findings, "masks")}
        if inventory.listing.is_whole:
            lone = [name for name in listed if name not in entries]
            pairs, entries = (
                Pairs(pairs.masks, lone, [], 0),
                {n: entries[n] for n in listed if n in entries},
            )
        entries |= {name: entry for name, entry in listed.items() if name in entries}
    _report_lone_files(pairs, findings)
    if not entries:
        raise DataError(f"None of the images that {tables[0].table.name} lists has a mask.")
    used = {name: pairs.masks[name] for name in sorted(entries)}
    homes = {mask: files for own_masks in used.values() for mask in own_masks}
    return [entries[name] for name in used], homes, used


def _report_lone_files(pairs: Pairs, findings: Findings) -> None:
    """A folder that mostly lacks masks is unlabelled. Elsewhere, a missing one is a mistake."""
    paired = Counter(name.rpartition("/")[0] for name in pairs.masks)
    lone = Counter(name.rpartition("/")[0] for name in pairs.lone_images)
    unlabelled = []
    for name in pairs.lone_images:
        if lone[name.rpartition("/")[0]] > paired[name.rpartition("/")[0]]:
            unlabelled.append(name)
        else:
            findings.problems.append(f"{name}: It has no mask.")
    findings.note_unlabelled(unlabelled)
    if pairs.lone_masks:
        findings.notes.append(
            f"Masks of no image, which are not used: {by_folder(pairs.lone_masks)}."
        )
