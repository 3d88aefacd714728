"""Mask files and drawings as a mask for each image."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from demur.cells import folded, some
from demur.core.errors import DataError, DemurError, OptionError
from demur.images import IGNORED
from demur_training.data.class_lists import USUAL_NAMES, Listed, read_class_list
from demur_training.data.dataset import for_each
from demur_training.data.files import IMAGE_LIMITS
from demur_training.data.layouts import mask_place
from demur_training.data.listings import Inventory
from demur_training.data.matching import Matcher, folder_of, plain_path
from demur_training.data.opening import Reader
from demur_training.data.outlines import Drawing
from demur_training.data.pairing import MaskFiles, mask_marks
from demur_training.data.request import NO_COLUMN, Findings
from demur_training.data.source import Frame, Sample, Source, check_distinct, natural_order
from demur_training.tasks.segmentation import mask_pixels
from demur_training.tasks.segmentation.legend import (
    BACKGROUND,
    WHITE,
    Legend,
    class_name,
    read_value,
)
from demur_training.tasks.segmentation.mask_pixels import (
    COLOUR,
    Contents,
    Drawn,
    colour_value,
    value_text,
)
from demur_training.tasks.segmentation.source import Annotation, SegmentationSource

# From this many values that nothing names, they more likely number objects than classes.
DOZENS = 24
# Tools let a corner slip over the edge, but not by this share of the image's side.
FARTHEST_OUTSIDE = 0.1
# LabelMe's name for pixels that do not count. Its lists start with it, as that of the value -1.
VOID = "__ignore__"


def read_masks(samples: list[Sample], inventory: Inventory) -> Source:
    if isinstance(samples[0].truth, Drawing):
        annotations = _from_drawings([sample.truth for sample in samples], inventory.findings)
    else:
        if isinstance(samples[0].truth, str):
            samples = _with_listed_masks(samples, inventory)
        samples, annotations = _from_files(samples, inventory)
    images = replace(Source.of_samples(samples), classes=annotations[0].legend.classes)
    return SegmentationSource.of(images, annotations)


def _from_drawings(drawings: Sequence[Drawing], findings: Findings) -> list[Annotation]:
    """The classes are `background` and those in use, in the order of their numbers or names."""
    used = {(shape.number, shape.label) for drawing in drawings for shape in drawing.shapes}
    in_order = sorted(used, key=lambda each: (each[0], natural_order(each[1])))
    named = [(0, BACKGROUND), *((number, class_name(label)) for number, label in in_order)]
    classes = list(dict.fromkeys(name for _, name in named))
    if "" in classes:
        raise DataError(f"A class in {drawings[0].origin} has no name.")
    check_distinct(classes)
    numbers = {label: classes.index(class_name(label)) for _, label in used}
    # COCO numbers its classes beside the background. Otherwise a number is a class's place here.
    if len(dict(named)) < len(named):
        named = list(enumerate(classes))
    ignored = _ignored(findings, named) or set()
    void = {classes.index(name) for number, name in named if number in ignored or name == VOID}
    values = [tuple(sorted({0, *(numbers[s.label] for s in each.shapes)})) for each in drawings]
    legend = Legend.of(values, void).declaring(dict(enumerate(classes)))
    orientation = findings.flag("mask_orientation", always=True)
    outside = [each.image for each in drawings if _reaches_outside(each, orientation)]
    if outside:
        findings.stop_unless_meant(
            "outlines outside",
            f"Outlines lie outside the size that is stated for {some(outside)}. If EXIF turns "
            "those images and the size is the stored one, pass --mask-orientation upright.",
        )

    def draw(drawing: Drawing, frame: Frame) -> Drawn:
        width, height = drawing.size or frame[:2]
        IMAGE_LIMITS.check_size(width, height)
        if orientation == "upright" and frame.orientation != 1 and (height, width) == frame[:2]:
            width, height = height, width
        return mask_pixels.paint(drawing, numbers, width, height)

    return [
        Annotation(f"in {drawing.origin}", partial(draw, drawing), own, legend, orientation)
        for drawing, own in zip(drawings, values, strict=True)
    ]


def _reaches_outside(drawing: Drawing, orientation: str | None) -> bool:
    size = drawing.size or (1, 1)
    width, height = (max(size),) * 2 if orientation == "upright" else size
    for shape in drawing.shapes:
        for corners in shape.outline if isinstance(shape.outline, list) else ():
            shares = [*(x / width for x in corners[::2]), *(y / height for y in corners[1::2])]
            if any(abs(share - 0.5) > 0.5 + FARTHEST_OUTSIDE for share in shares):
                return True
    return False


def _with_listed_masks(samples: list[Sample], inventory: Inventory) -> list[Sample]:
    """Those whose cell names one mask, beside the table or beside the images."""
    given, kept = inventory.findings.request.masks, []
    matchers = {
        home: Matcher(home, partial(lambda files: list(filter(mask_marks, files.images)), home))
        for home in (inventory.files, *(sample.files for sample in samples))
    }
    place, masks = mask_place(inventory, given) if given else (inventory.files, [])
    among_given = Matcher(place, masks.copy)
    for sample in samples:
        cell, folder = sample.truth, folder_of(sample.origin)
        is_beside = inventory.files.locate(folder + plain_path(cell))
        matcher = among_given if given else matchers[inventory.files if is_beside else sample.files]
        names = [] if given else [n for n in matcher.find(cell, folder) if n != sample.name]
        names = names or matcher.search(plain_path(cell), folder)
        if len(names) == 1:
            kept.append(replace(sample, truth=MaskFiles(matcher.files, names)))
        else:
            cause = f"could be {some(names)}" if names else "is not there"
            problem = f"{sample.origin}, line {sample.line}: the mask {cell} {cause}."
            inventory.findings.problems.append(problem)
    return kept


def _from_files(
    samples: list[Sample], inventory: Inventory
) -> tuple[list[Sample], list[Annotation]]:
    findings = inventory.findings
    homes = {name: sample.truth.home for sample in samples for name in sample.truth.names}
    names, contents = sorted(homes), {}
    read = for_each(lambda n: mask_pixels.read_contents(homes[n].image(n)), names, "Reading masks")
    for name, found in zip(names, read, strict=True):
        if isinstance(found, DemurError):
            findings.problems.append(f"{name}: {found}")
        else:
            contents[name] = found
    samples = [sample for sample in samples if all(map(contents.get, sample.truth.names))]
    if not samples:
        raise DataError(f"No mask can be read. {some(findings.problems)}")
    if inventory.listings and all(each.table.usual("sampling") for each in inventory.listings):
        # An export's masks are Demur's own, which nothing said of the user's masks concerns.
        own = replace(findings.request, legend=None, mask_values=None, mask_orientation="upright")
        findings = Findings(replace(own, ignore_value=str(IGNORED)), notes=findings.notes)

    listed = _class_list(inventory, samples[0], findings)
    declared = _declared(listed, contents.values()) or _remembered(findings, listed, contents)
    by_colour = _colours_count(list(contents.values()), declared)
    held = {name: each.values for name, each in contents.items()}
    if by_colour:
        held |= {name: each.colours for name, each in contents.items() if each.colours}
    levels = _levels(held, contents, declared, findings)
    ignored = _ignored(findings, declared.items() or enumerate(each.name for each in listed))
    nearest = partial(_nearest, levels=levels, kept=ignored or set())
    held = {name: tuple(nearest(np.array(own)).tolist()) for name, own in held.items()}
    legend = _legend(Legend.of(held.values(), ignored), declared, listed, findings)
    findings.notes.append(legend.describe())
    if ignored:
        # The legend that names them may not be at hand later.
        findings.to_remember.flags["ignore_value"] = ",".join(map(value_text, sorted(ignored)))
    findings.to_remember.mask_values = {} if legend.numbered else dict(legend.names)
    orientation = findings.flag("mask_orientation", always=True)

    def draw(files: MaskFiles, _: Frame) -> Drawn:
        """Where an image has several masks, each pixel takes their highest."""
        layers = (mask_pixels.read_mask_file(files.home.image(n), by_colour) for n in files.names)
        values, says_orientation = next(layers)
        for layer in layers:
            if layer.values.shape != values.shape:
                raise DataError(f"Its masks {some(files.names)} differ in size.")
            values = np.maximum(values, layer.values)
        return Drawn(nearest(values), says_orientation)

    annotations = []
    for files in (sample.truth for sample in samples):
        values = tuple(sorted({value for name in files.names for value in held[name]}))
        annotations.append(
            Annotation(files.names[0], partial(draw, files), values, legend, orientation)
        )
    return samples, annotations


def _class_list(inventory: Inventory, sample: Sample, findings: Findings) -> list[Listed]:
    """That of --legend, or one with a usual name in a folder above the mask or the image."""
    given = findings.request.legend
    if given and not Path(given).is_file():
        raise OptionError(f"--legend: there is no file {given}.")
    found = [(given, Path(given).read_bytes())] if given else []
    for files, near in ((sample.truth.home, sample.truth.names[0]), (inventory.files, sample.name)):
        places = [
            (folder / usual).as_posix() for folder in Path(near).parents for usual in USUAL_NAMES
        ]
        found += [(name, files.read(name)) for name in filter(files.locate, places)]
    if not found:
        return []
    name, content = found[0]
    findings.notes.append(f"The classes are named in {name}.")
    listed = read_class_list(name, findings.decode(name, content)[0])
    return [x._replace(name=class_name(x.name)) for x in listed if x.name not in ("", VOID)]


def _declared(listed: list[Listed], contents: Iterable[Contents]) -> dict[int, str]:
    """The list's colours or its numbers, whichever the masks hold more of."""
    if not listed or not any(listed[0].form):
        return {}
    held = {value for each in contents for value in each.values}
    shown = held.union(*(each.colours for each in contents))
    colours = [colour_value(*each.colour) for each in listed if each.colour]
    numbers = [each.number for each in listed if each.number is not None]
    numbers = numbers or list(range(len(listed)))
    by_colour = len(shown.intersection(colours)) >= len(held.intersection(numbers))
    values = colours if colours and by_colour else numbers
    declared = {value: each.name for value, each in zip(values, listed, strict=True)}
    if any(declared[value] != each.name for value, each in zip(values, listed, strict=True)):
        raise DataError("The legend gives one value or colour to two classes.")
    return declared


def _remembered(
    findings: Findings, listed: list[Listed], contents: Mapping[str, Contents]
) -> dict[int, str]:
    """The names that the model's own masks had, unless these have their own or other values."""
    names = findings.remembered.mask_values
    if listed and (findings.request.legend or {x.name for x in listed} <= set(names.values())):
        return {}
    held = {value for each in contents.values() for value in (*each.values, *each.colours)}
    return names if len(held.intersection(names)) > 1 else {}


def _colours_count(contents: Sequence[Contents], declared: Mapping[int, str]) -> bool:
    """A palette's indices are the classes, unless each file has a palette of its own."""
    pairs = {p for c in contents if c.colours for p in zip(c.values, c.colours, strict=True)}
    indices, colours = {index for index, _ in pairs}, {colour for _, colour in pairs}
    highest = max([*declared, *(each.values[-1] for each in contents)])
    is_grey = len(colours) == len(pairs) and all(colour < COLOUR for colour in colours)
    return len(pairs) > len(indices) or highest >= COLOUR or is_grey


def _levels(
    held: Mapping[str, tuple[int, ...]],
    contents: Mapping[str, Contents],
    declared: Mapping[int, str],
    findings: Findings,
) -> list[int]:
    """The values to which every pixel is rounded, if the masks number objects or are blurred."""
    if findings.flag("mask_values", always=True) == "objects":
        return [0, 1]
    values = {value for own in held.values() for value in own}
    is_jpeg = len(values) > 2 and all(name.lower().endswith((".jpg", ".jpeg")) for name in held)
    is_smooth = len(values) > 16 and sum(value >= 224 for value in values) > 3
    if not (is_jpeg or is_smooth) or max(values) > WHITE or values <= declared.keys():
        return []
    midtones = np.mean([each.midtones for each in contents.values()])
    if len(declared) > 1 and max(declared) <= WHITE and np.diff(sorted(declared)).min() >= 32:
        levels = sorted(declared)
    elif max(values) >= 224 and midtones < (0.001 if is_jpeg else 0.02):
        levels = [0, WHITE]
    elif is_jpeg:
        raise DataError(
            f"The masks were saved as JPEG, which has blurred their levels into {len(values)} "
            "values. Export them again as PNG, or list their grey levels in a --legend file."
        )
    else:
        return []
    findings.notes.append(f"The masks are blurred, so each pixel takes the nearest of {levels}.")
    return levels


def _nearest(values: np.ndarray, levels: list[int], kept: set[int]) -> np.ndarray:
    if not levels:
        return values
    bounds = np.convolve(levels, [0.5, 0.5], "valid")
    rounded = np.array(levels, dtype=np.uint8)[np.searchsorted(bounds, values, side="right")]
    return np.where(np.isin(values, list(kept)), values, rounded)


def _legend(
    found: Legend, declared: Mapping[int, str], listed: list[Listed], findings: Findings
) -> Legend:
    names = [each.name for each in listed]
    if declared:
        return found.declaring(declared)
    if names and all(0 <= value < len(names) for value in found.usual):
        return found.declaring(dict(enumerate(names)))
    legend = found.after_its_values()
    if names:
        return replace(legend.named(names), numbered=False)
    if len(legend.classes) >= DOZENS:
        findings.stop_unless_meant(
            "dozens of mask classes",
            f"The masks hold {len(legend.classes):,} values that nothing names, and which look "
            "like the numbers of objects. To merge all but 0 into one class, pass --mask-values "
            "objects. To name them, pass --legend.",
        )
    return legend


def _ignored(findings: Findings, names: Iterable[tuple[int, str]]) -> set[int] | None:
    """The values that --ignore-value gives, directly or by their `names`. None without it."""
    given = findings.flag("ignore_value", always=True)
    if given is None:
        return None
    ignored, known = set(), list(names)
    for text in map(str.strip, given.split(",")):
        value = read_value(text)
        called = (
            [value] if value is not None else [v for v, n in known if folded(n) == folded(text)]
        )
        if not called and text != NO_COLUMN and findings.request.ignore_value:
            raise OptionError(
                f"--ignore-value: '{text}' is not a number, a colour such as '#ff8000', or a "
                "class that the data names."
            )
        ignored.update(called)
    return ignored


FLAGS = ("masks", "ignore_value", "legend", "mask_orientation", "mask_values")
READER = Reader("masks", read_masks, FLAGS)
