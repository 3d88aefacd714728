"""Telling which layout a folder, an archive or a table is in, and reading its samples.

Each layout is known by its own marks. Data that matches none, or two, is never guessed at.

A table with a column of labels wins over folders and masks, unless it lists under half of the
images in class folders and has other classes, or its column has no usual name and disagrees with
the folders.
"""

import posixpath
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from demur.cells import folded, loose_spelling, some
from demur.core.errors import DataError, OptionError
from demur_training.data import outlines
from demur_training.data.files import Files, open_files
from demur_training.data.folders import (
    WRAPPER,
    Tree,
    are_serial,
    read_tree,
    split_of_file,
    splits_among,
)
from demur_training.data.label_tables import REGIONS
from demur_training.data.listings import VOC_MASKS, Inventory, Listing
from demur_training.data.matching import folder_of
from demur_training.data.outlines import Drawing
from demur_training.data.pairing import MaskFiles, Pairs, mask_marks, pair, pair_by_name
from demur_training.data.request import NO_COLUMN, by_folder
from demur_training.data.source import COPIES, Kind, OtherTruthsError, Sample

# Roboflow names each augmented copy after its original, and then adds this.
COPY_SUFFIX = re.compile(r"\.rf\.[0-9a-f]{32}\.\w+$")


class Reading(NamedTuple):
    """One way to read the data."""

    # The value of --layout that chooses it.
    layout: str
    holds: Kind
    # What speaks for it.
    found: str
    read: Callable[[], list[Sample]]
    # The folders that only wrap the data, and so are no part of an image's name.
    wrapper: str = ""


def read_samples(inventory: Inventory) -> tuple[Reading, list[Sample]]:
    findings, request = inventory.findings, inventory.findings.request
    reading = _choose(inventory, _readings(inventory) or _plain_folder(inventory))
    samples = reading.read()
    if not samples:
        causes = " ".join(findings.problems[:3])
        raise DataError(
            f"No image of {inventory.name} can be used. {causes} If the images are elsewhere, "
            "name their folder with --images."
        )
    lists_images = inventory.listings or reading.layout != "folders"
    if request.images and not lists_images and len(request.paths) == 1:
        raise OptionError("--images says where a table's images are, but no table lists any.")
    level, study_level = (_folder_level(inventory, f"{name}_column") for name in ("group", "study"))
    places = read_tree(sample.name for sample in samples).places if level or study_level else {}
    for sample in samples:
        place = places.get(sample.name.rpartition("/")[0])
        levels = place.levels if place else ()
        if study_level and len(levels) >= study_level:
            # Each class may number its parts afresh. Those of one name stay in one split.
            sample.study = "/".join(levels[:study_level])
            sample.group = sample.group or loose_spelling(levels[study_level - 1])
            findings.flags_used.add("study_column")
        if level and len(levels) >= level:
            sample.group = loose_spelling(levels[level - 1])
            findings.flags_used.add("group_column")
        elif ".rf." in sample.name and findings.flag("group_column") != NO_COLUMN:
            label = sample.truth if reading.holds == "classes" else ""
            original = COPY_SUFFIX.sub("", sample.name.rpartition("/")[2])
            sample.group = sample.group or f"{COPIES}{label}/{original}"
    if not inventory.named and reading.layout != "masks":
        _note_unused(inventory, reading, samples)
    return reading, samples


def _note_unused(inventory: Inventory, reading: Reading, samples: list[Sample]) -> None:
    findings, images = inventory.findings, inventory.matcher.images
    if len(samples) < len(images):
        findings.note_unlabelled(sorted(set(images).difference(each.name for each in samples)))
    if reading.holds != "masks" and 0 < len(images) < len(inventory.matcher.files.images):
        findings.notes.append("The images have masks too; --task segmentation uses those.")
    used = {listing.table.name.partition(":")[0] for listing in inventory.listings}
    used.update(sample.origin for sample in samples)
    ignored = [name for name in inventory.documents if name not in used]
    if ignored and reading.holds != "masks":
        findings.notes.append(f"Ignored files: {some(ignored, 5)}.")


def _readings(inventory: Inventory) -> list[Reading]:
    """Every layout whose marks are there, but for those that only accompany another."""
    findings, wanted = inventory.findings, inventory.wanted
    table = _table(inventory)
    is_chosen = bool(findings.flag("layout") or _folder_level(inventory, "label_column"))
    if table and "label_column" in findings.flags_used and not is_chosen:
        return [table]
    readings = [table] if table else []
    for layout, read in outlines.READERS.items():
        if not findings.request.masks and _only_layout(inventory) in (None, layout):
            readings += _drawn(inventory, layout, list(read(inventory)))
    if table and wanted in (None, table.holds) and not is_chosen and _table_is_plain(inventory):
        return readings
    masks = _mask_files(inventory)
    folders = _class_folders(inventory, beside_masks=masks is not None)
    if masks and folders and not wanted and not is_chosen:
        masks = None
    return [*readings, *filter(None, (masks, folders))]


def _plain_folder(inventory: Inventory) -> list[Reading]:
    """With --normal, one folder of images that nothing describes holds good parts.

    Among several DATA arguments it is named for its class, since another may hold the defects.
    """
    request, matcher = inventory.findings.request, inventory.matcher
    if not request.normal or inventory.named or inventory.sidecars:
        return []
    may_be_labelled = any(listing.others for listing in inventory.listings)
    if may_be_labelled or len(set(map(posixpath.dirname, matcher.images))) != 1:
        return []
    label = request.normal if len(request.paths) == 1 else inventory.files.place.resolve().stem

    def read() -> list[Sample]:
        inventory.findings.notes.append(f"Every image of {inventory.name} is taken as '{label}'.")
        found = [Sample(matcher.files, name, label) for name in matcher.images]
        return inventory.complete(_only_splits_and_groups(inventory), found)

    return [Reading("folders", "classes", "It is one folder of images:", read)]


def _only_layout(inventory: Inventory) -> str | None:
    """Of several DATA arguments, those that lack the layout of --layout keep their own."""
    request = inventory.findings.request
    return request.layout if len(request.paths) == 1 else None


def _table_is_plain(inventory: Inventory) -> bool:
    """A table beside class folders may hold something else, such as a model's predictions."""
    if inventory.whole:
        return True
    found = _in_class_folders(inventory)
    rows = sum(len(each.table.lines) for each in inventory.listings if each.is_named)
    if _folders_of_same_classes(inventory):
        return rows > 0 or not any(each.contradicts(found) for each in inventory.listings)
    return rows > 0 and (2 * rows >= len(found) or len({each.truth for each in found}) < 2)


def _choose(inventory: Inventory, readings: list[Reading]) -> Reading:
    findings, wanted = inventory.findings, inventory.wanted
    layout = findings.flag("layout")
    if _folder_level(inventory, "label_column"):
        layout = layout or "folders"
    chosen = [reading for reading in readings if reading.layout == layout]
    if chosen or _only_layout(inventory):
        readings = chosen
    fitting = [reading for reading in readings if wanted in (None, reading.holds)]
    # Unless they are asked for, boxes only accompany other labels, or cast doubt on folders.
    if any(reading.holds != "findings" and reading.layout != "folders" for reading in fitting):
        fitting = [reading for reading in fitting if reading.holds != "findings"]
    if len(fitting) == 1:
        return fitting[0]
    if fitting:
        ways = [f"{r.found}\n  {findings.request.command(layout=r.layout)}" for r in fitting]
        raise DataError("\n".join([f"{inventory.name} can be read in {len(ways)} ways.", *ways]))
    _ask_for_label(inventory)
    if readings:
        raise OtherTruthsError(inventory.name, readings[0].holds)
    raise DataError(_what_was_found(inventory))


def _what_was_found(inventory: Inventory) -> str:
    """For data that has no layout."""
    seen = inventory.findings.tables_seen[:3]
    if inventory.listings:
        seen.append("No column holds labels.")
    elif seen:
        seen.append("No column names a file that is there (see --images).")
    if inventory.whole:
        return f"{inventory.name} gives no image a label. {' '.join(seen)}"
    seen += inventory.findings.notes[:3]
    if inventory.files.images:
        seen.append(f"It has images in {by_folder(inventory.files.images)}.")
    # Folders that make no sense as classes raise their own error here.
    places = read_tree(inventory.matcher.images).places.values()
    if len({place.levels[0] for place in places if place.levels}) > 1:
        command = inventory.findings.request.command(layout="folders")
        seen.append(f"If folders are the classes, run `{command}`.")
    return (
        f"{inventory.name} has no class folders, no table of labels, no annotations of a known "
        f"tool, and no mask that could be paired with an image (see --masks). {' '.join(seen)}"
    )


def _ask_for_label(inventory: Inventory) -> None:
    for listing in inventory.listings:
        if listing.others:
            example = listing.table.header[listing.others[0]]
            raise DataError(
                f"{listing.table.describe()} Which is the label? Name it, or folder1 for the "
                f"folders, as in `{inventory.findings.request.command(label_column=example)}`. "
                "If an image may have several findings, pass --task multilabel."
            )


def _folder_level(inventory: Inventory, flag: str) -> int | None:
    """2 if that column is given as `folder2`."""
    match = re.fullmatch(r"folder([1-9])", inventory.findings.flag(flag) or "")
    return int(match[1]) if match else None


def _only_splits_and_groups(inventory: Inventory) -> list[Listing]:
    return [listing.without_truth() for listing in inventory.listings]


def _table(inventory: Inventory) -> Reading | None:
    labelled = [each for each in inventory.listings if each.truth]
    labelled = [each for each in labelled if each.is_named] or labelled
    if not labelled:
        return None
    first = next((each for each in labelled if each.holds == inventory.wanted), labelled[0])
    assert first.holds
    used = [each.table for each in labelled if each.holds == first.holds]
    listings = [each if each.table in used else each.without_truth() for each in inventory.listings]
    is_drawn = first.table.header[first.truth[0]] == REGIONS

    def read() -> list[Sample]:
        found = _folders_of_same_classes(inventory) if first.holds == "classes" else []
        samples = inventory.complete(listings, found)
        for sample in samples if is_drawn else ():
            shapes = outlines.label_studio_shapes(sample.truth)
            sample.truth = Drawing(sample.origin, sample.name, shapes)
        return samples

    found = f"{first.table.name} has {first.holds} under '{first.table.header[first.truth[0]]}':"
    return Reading("table", first.holds, found, read)


def _tree(inventory: Inventory) -> Tree:
    """Folders that make no sense as classes are an error only if nothing else labels the images."""
    try:
        return read_tree(inventory.matcher.images)
    except DataError:
        return Tree("", {})


def _in_class_folders(inventory: Inventory, level: int = 1) -> list[Sample]:
    matcher, places = inventory.matcher, _tree(inventory).places
    placed = ((name, places.get(name.rpartition("/")[0])) for name in matcher.images)
    return [
        Sample(matcher.files, name, place.levels[level - 1], place.split)
        for name, place in placed
        if place and len(place.levels) >= level
    ]


def _folders_of_same_classes(inventory: Inventory) -> list[Sample]:
    """The images of class folders, if a table uses those names too."""
    found = [] if inventory.whole else _in_class_folders(inventory)
    labels = (truth for listing in inventory.listings for truth in listing.truths())
    return found if found and {sample.truth for sample in found}.intersection(labels) else []


def _class_folders(inventory: Inventory, *, beside_masks: bool) -> Reading | None:
    """Their marks are that none is called `images`, and that nothing else describes the images."""
    findings, level = inventory.findings, _folder_level(inventory, "label_column")
    if inventory.named and not inventory.listings:
        return None
    found = _in_class_folders(inventory, level or 1)
    if not found and not findings.request.label_column:
        found, level = _in_class_folders(inventory), None
    classes = sorted({sample.truth for sample in found})
    is_meant = level or findings.flag("layout") == "folders"
    has_wrapper = any(WRAPPER.fullmatch(folded(name)) for name in classes)
    # Beside annotations, a folder may as well hold a split, or one image with its mask.
    is_annotated = beside_masks or inventory.sidecars or any(x.truth for x in inventory.listings)
    are_plain = 1 < len(set(classes).difference(splits_among(classes))) < len(found)
    is_unlikely = has_wrapper or inventory.is_voc or (is_annotated and not are_plain)
    if not found or (is_unlikely and not is_meant):
        return None
    tree = _tree(inventory)

    def read() -> list[Sample]:
        if level:
            findings.flags_used.add("label_column")
        if not is_meant:
            _check_class_folders(inventory, tree, classes)
        for name in [] if inventory.whole else inventory.matcher.images:
            if name.rpartition("/")[0] not in tree.places:
                findings.problems.append(f"{name}: It is not in a class folder.")
        return inventory.complete(_only_splits_and_groups(inventory), found)

    return Reading("folders", "classes", f"Its folders are {some(classes)}:", read, tree.wrapper)


def _check_class_folders(inventory: Inventory, tree: Tree, classes: list[str]) -> None:
    """Stop if something else looks more like the classes."""
    findings = inventory.findings
    if not inventory.wanted and 2 * len(inventory.sidecars) > len(inventory.files.images):
        raise DataError(
            f"Files such as {inventory.sidecars[0]} describe the images, in no format that Demur "
            f"knows. If {some(classes)} are the classes, run "
            f"`{findings.request.command(layout='folders')}`."
        )
    if inventory.whole or are_serial(classes):
        _ask_for_label(inventory)
    inside: dict[str, set[str]] = {name: set() for name in classes}
    for place in tree.places.values():
        inside.get("".join(place.levels[:1]), set()).update(place.levels[1:2])
    is_told = _folder_level(inventory, "group_column") or _folder_level(inventory, "study_column")
    if is_told or all(len(each) < 2 for each in inside.values()):
        return
    shared, inner = set.intersection(*inside.values()), sorted(set.union(*inside.values()))
    recur = len(shared) > 1 and 2 * len(shared) >= len(inner)
    if recur and not are_serial(inner) and (are_serial(classes) or len(inner) > len(classes)):
        raise DataError(
            f"In {inventory.name}, the classes could be {some(classes)} or, inside each of those, "
            f"{some(inner)}. Choose with --label-column folder1 or --label-column folder2."
        )
    findings.notes.append(
        f"The folders inside the classes ({some(inner)}) are ignored. If each is one patient or "
        "object, pass --group-column folder2; if they are the classes, --label-column folder2."
    )


def _drawn(inventory: Inventory, layout: str, drawings: list[Drawing]) -> list[Reading]:
    kinds = {shape.kind for drawing in drawings for shape in drawing.shapes}
    if not kinds:
        return []
    holds: Kind = "masks" if kinds & {"outline", "mask"} else "findings"
    if "tag" in kinds and (len(kinds) == 1 or inventory.wanted == "classes"):
        holds = "classes"
    if "findings" in (inventory.wanted, holds):
        holds = "findings"
    else:
        # A tag is a class of the whole image, and no part of its mask.
        drawings = [
            x._replace(shapes=[s for s in x.shapes if (s.kind == "tag") == (holds == "classes")])
            for x in drawings
        ]
    findings, matcher = inventory.findings, inventory.matchers[0]

    def read() -> list[Sample]:
        found: dict[str, Sample] = {}
        for drawing in drawings:
            # A file for one image was paired with it already, and names no split.
            origin = drawing.origin if drawing.origin in inventory.documents else ""
            folder, split = folder_of(origin), split_of_file(origin)
            names = matcher.find(drawing.image, folder, split)
            if len(names) > 1 or found.keys() & names:
                raise DataError(
                    f"{drawing.origin}: '{drawing.image}' is annotated twice, or could be several "
                    f"files ({some(names)}). Pass one file as DATA, and the images with --images."
                )
            if names:
                tags = "|".join(shape.label for shape in drawing.shapes)
                truth = tags if holds == "classes" else drawing
                found[names[0]] = Sample(matcher.files, names[0], truth, origin=origin)
            else:
                findings.problems.append(f"{drawing.origin}: there is no file {drawing.image}.")
        counts = [len(drawing.shapes) for drawing in drawings]
        findings.notes.append(
            f"{layout}: {sum(counts):,} shapes on {len(counts):,} images, of which "
            f"{counts.count(0):,} have none. The images are in {by_folder(found)}."
        )
        return inventory.complete(_only_splits_and_groups(inventory), list(found.values()))

    drawn = "boxes" if kinds == {"box"} else holds
    return [Reading(layout, holds, f"{drawings[0].origin} has {drawn} ({layout}):", read)]


def mask_place(inventory: Inventory, given: str) -> tuple[Files, list[str]]:
    """The masks that --masks means: a folder or an archive, a folder inside DATA, or a suffix."""
    own = inventory.files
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
    elsewhere = open_files(Path(given))
    if elsewhere is None:
        raise OptionError(f"--masks: there is no folder {given}, and no file's name ends in that.")
    return elsewhere, elsewhere.images


def _mask_files(inventory: Inventory) -> Reading | None:
    """Masks in a parallel folder or with a word in their names, and Pascal VOC."""
    findings, own = inventory.findings, inventory.matchers[0].files
    if inventory.named and not inventory.listings:
        return None
    given = findings.request.masks or (VOC_MASKS if inventory.is_voc else None)
    if given:
        home, masks = mask_place(inventory, given)
        images = sorted(set(own.images).difference(masks if home is own else ()))
        # Masks of another kind, such as one of objects beside one of classes, are no images.
        plainest = min(map(mask_marks, images), default=0)
        if not findings.request.masks and plainest >= min(map(mask_marks, masks)):
            raise DataError(f"{inventory.name} has only masks. Name the images with --images.")
        pairs = pair([name for name in images if mask_marks(name) == plainest], masks, given)
    else:
        home, pairs = own, pair_by_name(own.images)
    if not pairs.masks or not (given or inventory.wanted == "masks" or pairs.are_plain):
        return None
    image, (first, *_) = next(iter(pairs.masks.items()))
    found = f"{len(pairs.masks):,} images have a mask; {image} has {first}"

    def read() -> list[Sample]:
        pairs.check_one_mask_each()
        findings.notes.append(f"{found}.")
        _report_lone_files(inventory, pairs)
        samples = [Sample(own, name, MaskFiles(home, masks)) for name, masks in pairs.masks.items()]
        return inventory.complete(_only_splits_and_groups(inventory), samples)

    return Reading("masks", "masks", f"{found}:", read)


def _report_lone_files(inventory: Inventory, pairs: Pairs) -> None:
    """A folder that mostly lacks masks is unlabelled. Elsewhere, a missing one is a mistake."""
    findings, unlabelled = inventory.findings, []
    paired = Counter(map(posixpath.dirname, pairs.masks))
    lone = Counter(map(posixpath.dirname, pairs.lone_images))
    for name in pairs.lone_images:
        folder = posixpath.dirname(name)
        if inventory.is_voc or inventory.whole or lone[folder] > paired[folder]:
            unlabelled.append(name)
        else:
            findings.problems.append(f"{name}: It has no mask.")
    findings.note_unlabelled(unlabelled)
    if pairs.lone_masks:
        findings.notes.append(f"Masks of no image, not used: {by_folder(pairs.lone_masks)}.")
