"""COCO's JSON files, with polygons and run-length masks."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
from pycocotools import mask as coco_masks
from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt, PositiveInt, ValidationError

from demur.core.errors import DataError, DemurError
from demur_training.data.discovery import Inventory, matchers_for, tables_near_top
from demur_training.data.files import IMAGE_LIMITS
from demur_training.data.label_files import merge_repeats
from demur_training.data.names import split_mentioned
from demur_training.data.request import Findings, some
from demur_training.data.segmentation.ignoring import ignored_values
from demur_training.data.segmentation.legend import BACKGROUND, Census, Legend
from demur_training.data.segmentation.legend_files import class_name
from demur_training.data.segmentation.mask_files import Contents, Drawn
from demur_training.data.segmentation.source import Annotation
from demur_training.data.source import Entry
from demur_training.data.splits import Split
from demur_training.data.text import decode_text

# The library walks along every edge, so a corner far outside the image would exhaust the memory.
FARTHEST_CORNER = 10


class Picture(BaseModel):
    id: int | str
    file_name: str
    width: PositiveInt
    height: PositiveInt


class Runs(BaseModel):
    size: tuple[int, int]
    counts: list[NonNegativeInt] | str


class Shape(BaseModel):
    image_id: int | str
    category_id: int
    segmentation: list[list[FiniteFloat]] | Runs | None = None


class Category(BaseModel):
    id: int
    name: str = Field(min_length=1)


class Coco(BaseModel):
    images: list[Picture]
    annotations: list[Shape]
    categories: list[Category]


def coco_files(inventory: Inventory) -> list[str]:
    files = inventory.matcher.files
    names = [inventory.named] if inventory.named else tables_near_top(files)
    marks = (b'"annotations"', b'"categories"', b'"segmentation"')
    return [
        name
        for name in names
        if name.lower().endswith(".json") and all(map(files.read(name).__contains__, marks))
    ]


def read_coco(
    inventory: Inventory, names: Sequence[str], findings: Findings
) -> tuple[list[Entry], list[Annotation]]:
    """The classes are `background` and the categories that are used, in the order of their ids."""
    request = findings.request
    read = {name: _parse(inventory, name, request.encoding) for name in names}
    used = {
        (category.id, class_name(category.name))
        for coco in read.values()
        for drawn in [{shape.category_id for shape in coco.annotations}]
        for category in coco.categories
        if category.id in drawn
    }
    classes = list(dict.fromkeys([BACKGROUND, *(name for _, name in sorted(used))]))
    ignored = ignored_values(request, [(0, BACKGROUND), *used]) or ()
    void = {classes.index(name) for value, name in [(0, BACKGROUND), *used] if value in ignored}
    tables = []
    drawings: dict[str, tuple[str, Callable[[], Drawn], tuple[int, ...]]] = {}
    for name, coco in read.items():
        numbers = {
            c.id: classes.index(n) for c in coco.categories if (n := class_name(c.name)) in classes
        }
        shapes: dict[str, list[Shape]] = {}
        for shape in coco.annotations:
            shapes.setdefault(str(shape.image_id), []).append(shape)
        entries = []
        for picture, entry in _found_images(inventory, name, coco, findings):
            own = shapes.get(str(picture.id), [])
            if problem := _problem(picture, own, numbers):
                findings.problems.append(f"{name}: {picture.file_name} {problem}")
            elif entry.name in drawings:
                raise DataError(
                    f"{entry.name} is annotated in {drawings[entry.name][0]} and again in {name}. "
                    "Pass the files that you want as DATA."
                )
            else:
                values = tuple(sorted({0, *(numbers[shape.category_id] for shape in own)}))
                drawings[entry.name] = name, partial(_draw, picture, own, numbers), values
                entries.append(entry)
        tables.append((name, entries))
        empty = sum(str(picture.id) not in shapes for picture in coco.images)
        findings.notes.append(
            f"{name} (COCO): {len(coco.images):,} images and {len(coco.annotations):,} annotations."
            + (f" {empty:,} images have none, and count as all background." if empty else "")
        )
    entries = merge_repeats(tables)
    if not entries:
        raise DataError(
            f"No image of {some(list(names))} can be used. {' '.join(findings.problems[:3])} "
            f"{request.where_to_look}"
        )
    chosen = [drawings[entry.name] for entry in entries]
    census = Census.of([Contents(values, None, 0) for *_, values in chosen], void)
    legend = Legend.declared(census, dict(enumerate(classes)))
    return entries, [
        Annotation(f"in {name}", draw, values, legend, request.mask_orientation)
        for name, draw, values in chosen
    ]


def _parse(inventory: Inventory, name: str, encoding: str | None) -> Coco:
    text = decode_text(name, inventory.matcher.files.read(name), encoding)[0]
    try:
        coco = Coco.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"][:3]))
        raise DataError(f"{name} is not in COCO's format: {place} {first['msg']}.") from error
    ids = Counter(str(picture.id) for picture in coco.images)
    if repeated := [key for key, count in ids.items() if count > 1]:
        raise DataError(f"{name} gives the id {repeated[0]} to several images.")
    return coco


def _found_images(
    inventory: Inventory, name: str, coco: Coco, findings: Findings
) -> list[tuple[Picture, Entry]]:
    matcher = matchers_for(inventory.matcher, findings.request)[0]
    findings.flags_used.add("images")
    folder, _, file_name = name.rpartition("/")
    said = (split_mentioned(part) for part in (file_name, folder.rpartition("/")[2]))
    split = next((each for each in said if each is not None), Split.UNASSIGNED)
    found = []
    for picture in coco.images:
        names = matcher.find(picture.file_name, folder and f"{folder}/", split=split).names
        if len(names) > 1:
            raise DataError(
                f"{name}: '{picture.file_name}' could be {some(list(names))}. "
                "Name the folder of the images with --images."
            )
        if names:
            found.append((picture, Entry(matcher.files, names[0], "", split)))
        else:
            findings.problems.append(f"{name}: there is no file {picture.file_name}.")
    return found


def _problem(picture: Picture, shapes: Sequence[Shape], numbers: Mapping[int, int]) -> str | None:
    try:
        IMAGE_LIMITS.check_size(picture.width, picture.height)
    except DemurError as error:
        return f"is too large. {error}"
    for shape in shapes:
        outline = shape.segmentation
        if shape.category_id not in numbers:
            return f"has the category {shape.category_id}, which is not listed."
        if not outline:
            return "has an annotation with no outline; a box is no mask."
        if isinstance(outline, Runs):
            if outline.size != (picture.height, picture.width):
                return f"has a mask of {outline.size[1]} by {outline.size[0]} pixels, not its own."
        elif any(len(corners) < 6 or len(corners) % 2 for corners in outline):
            return "has a polygon that is not three or more pairs of numbers."
        elif max(np.abs(corners).max() for corners in outline) > FARTHEST_CORNER * max(
            picture.width, picture.height
        ):
            return "has a polygon far outside the image."
    return None


def _draw(picture: Picture, shapes: Sequence[Shape], numbers: Mapping[int, int]) -> Drawn:
    """Where objects overlap, the smaller is on top, so that none is hidden."""
    objects = [(_runs_of(shape, picture), numbers[shape.category_id]) for shape in shapes]
    values = np.zeros(picture.width * picture.height, dtype=np.int16)
    for runs, number in sorted(objects, key=lambda each: -sum(each[0][1::2])):
        values[np.repeat(np.arange(len(runs)) % 2 == 1, runs)] = number
    return Drawn(values.reshape(picture.width, picture.height).T)


def _runs_of(shape: Shape, picture: Picture) -> list[int]:
    """The lengths of the runs outside and inside the object, in turn and down the columns."""
    if isinstance(outline := shape.segmentation, Runs):
        runs = outline.counts
        runs = _unpacked(runs.encode()) if isinstance(runs, str) else runs
    else:
        parts = coco_masks.frPyObjects(outline, picture.height, picture.width)
        runs = _unpacked(coco_masks.merge(parts)["counts"])
    if sum(runs) != picture.width * picture.height or min(runs) < 0:
        raise DataError("The run lengths of one of its annotations do not add up to its pixels.")
    return runs


def _unpacked(text: bytes) -> list[int]:
    """Five bits a character. The library's own decoder accepts runs that leave pixels unset."""
    runs: list[int] = []
    number = shift = 0
    for code in text:
        number |= (code - 48 & 31) << shift
        shift = min(shift + 5, 64)
        if not code - 48 & 32:
            number -= (1 << shift) * bool(code - 48 & 16)
            runs.append(number + runs[-2] if len(runs) > 2 else number)
            number = shift = 0
    return runs
