"""The files of annotation tools, as the shapes that were drawn on each image.

Each reader gives nothing unless it finds what only its format has.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, NamedTuple
from xml.etree import ElementTree

import yaml
from pydantic import (
    BaseModel,
    BeforeValidator,
    FiniteFloat,
    NonNegativeInt,
    PositiveInt,
    TypeAdapter,
)

from demur.cells import some
from demur.core.errors import DataError
from demur_training.data.files import YAML_ENDINGS
from demur_training.data.listings import Inventory
from demur_training.data.pairing import pair

YOLO_LINES = re.compile(rb"\s*(\d+([ \t]+[-+.\de]+){4,}\s*)+")
YOLO_LISTS = ("classes.txt", "obj.names")
CORNERS = TypeAdapter(list[FiniteFloat])


class Runs(BaseModel):
    """The lengths of the runs outside and inside an object, in turn and down the columns."""

    size: tuple[int, int]
    counts: list[NonNegativeInt] | str


class Shape(NamedTuple):
    label: str
    # Polygons as x, y, x, y and so on, or runs. Any other shape has only the name of its kind.
    outline: list[list[float]] | Runs | str
    # Of its class, if the format numbers them.
    number: int = 0

    @property
    def kind(self) -> str:
        return self.outline if isinstance(self.outline, str) else "outline"


class Drawing(NamedTuple):
    # The file that it is in, and the image as that file calls it.
    origin: str
    image: str
    shapes: list[Shape]
    # The width and height that it was drawn on. None if corners are shares of the image's sides.
    size: tuple[int, int] | None = None


class _CocoImage(BaseModel):
    id: int | str
    file_name: str
    width: PositiveInt
    height: PositiveInt


class _CocoAnnotation(BaseModel):
    image_id: int | str
    category_id: int
    segmentation: list[list[FiniteFloat]] | Runs | None = None


class _CocoCategory(BaseModel):
    id: int
    name: str


class _Coco(BaseModel):
    images: list[_CocoImage]
    annotations: list[_CocoAnnotation]
    categories: list[_CocoCategory]


def _numbered(names: Any) -> Any:
    return dict(enumerate(names)) if isinstance(names, list) else names


class _YoloSettings(BaseModel):
    names: Annotated[dict[int, str], BeforeValidator(_numbered)]
    kpt_shape: Any = None


@contextmanager
def _reading(inventory: Inventory, name: str, form: str) -> Iterator[str]:
    """The file's text. Whatever does not fit the format is reported in one line."""
    try:
        yield inventory.findings.decode(name, inventory.files.read(name))[0]
    except (ValueError, LookupError, TypeError, SyntaxError, yaml.YAMLError) as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        raise DataError(f"{name} is not in {form}'s format ({cause}).") from error


def _described(inventory: Inventory, ending: str, *marks: bytes) -> list[tuple[str, str]]:
    """Each image with its own file of that ending, if the first such file holds all the marks."""
    names = [name for name in inventory.sidecars if name.lower().endswith(ending)]
    if not names or not inventory.files.has_marks(names[0], *marks):
        return []
    pairs = pair(inventory.matchers[0].images, names)
    return [(image, own[0]) for image, own in pairs.masks.items()]


def _corners(numbers: Sequence[Any]) -> list[list[float]]:
    return [CORNERS.validate_python(numbers)]


def read_coco(inventory: Inventory) -> Iterator[Drawing]:
    for name in filter(inventory.is_coco, inventory.documents):
        with _reading(inventory, name, "COCO") as text:
            coco = _Coco.model_validate_json(text)
        classes = {category.id: category.name for category in coco.categories}
        shapes: dict[str, list[Shape]] = {str(image.id): [] for image in coco.images}
        if len(shapes) < len(coco.images):
            raise DataError(f"{name} gives one id to several images.")
        for each in coco.annotations:
            if each.category_id not in classes:
                raise DataError(
                    f"{name} uses the category {each.category_id}, but does not list it."
                )
            shape = Shape(classes[each.category_id], each.segmentation or "box", each.category_id)
            shapes.get(str(each.image_id), []).append(shape)
        for image in coco.images:
            yield Drawing(name, image.file_name, shapes[str(image.id)], (image.width, image.height))


def read_yolo(inventory: Inventory) -> Iterator[Drawing]:
    files = inventory.files
    texts = [name for name in inventory.sidecars if name.lower().endswith(".txt")]
    first = next(filter(None, (files.read(name).strip() for name in texts)), b"")
    if not YOLO_LINES.fullmatch(first[:10_000].removeprefix(b"\xef\xbb\xbf").partition(b"\n")[0]):
        return
    settings, pairs = _yolo_settings(inventory), pair(inventory.matchers[0].images, texts)
    classes, has_key_points = settings.names, settings.kpt_shape is not None
    for image, (name, *_) in pairs.masks.items():
        shapes = []
        with _reading(inventory, name, "YOLO") as text:
            for number, *corners in filter(None, map(str.split, text.splitlines())):
                label = classes[int(number)] if classes else number
                # A box has four numbers, or five with a confidence.
                outline = _corners(corners) if len(corners) > 5 and not has_key_points else "box"
                shapes.append(Shape(label, outline, int(number)))
        yield Drawing(name, image, shapes)
    # YOLO needs no file for an image that shows nothing.
    labelled = {image.rpartition("/")[0] for image in pairs.masks}
    for image in pairs.lone_images:
        if image.rpartition("/")[0] in labelled:
            yield Drawing(image, image, [])


def _yolo_settings(inventory: Inventory) -> _YoloSettings:
    """Those of the YAML file that is DATA, else of the only one, else a list's names."""
    files, found = inventory.files, {}
    for name in (name for name in files.documents if name.endswith(YAML_ENDINGS)):
        if re.search(rb"(?m)^\W*names\W*:", files.read(name)):
            with _reading(inventory, name, "YOLO") as text:
                # Any other loader reads the class `no` as False, and `010` as 8.
                found[name] = _YoloSettings.model_validate(yaml.load(text, yaml.BaseLoader))
            if files.place / name in map(Path, inventory.findings.request.paths):
                return found[name]
    if len({str(each.names) for each in found.values()}) > 1:
        raise DataError(f"{some(list(found))} name other classes. Pass the right one as DATA.")
    for name in files.documents:
        if name.rpartition("/")[2] in YOLO_LISTS:
            with _reading(inventory, name, "YOLO") as text:
                found[name] = _YoloSettings(names=dict(enumerate(text.strip().splitlines())))
    return next(iter(found.values()), _YoloSettings(names={}))


def read_labelme(inventory: Inventory) -> Iterator[Drawing]:
    for image, name in _described(inventory, ".json", b'"shapes"', b'"imagePath"'):
        with _reading(inventory, name, "LabelMe") as text:
            drawn, shapes = json.loads(text), []
            for shape in drawn["shapes"]:
                kind = str(dict(shape).get("shape_type") or "polygon")
                corners = _corners([number for point in shape["points"] for number in point])
                shapes.append(Shape(str(shape["label"]), corners if kind == "polygon" else kind))
            size = int(drawn["imageWidth"]), int(drawn["imageHeight"])
        yield Drawing(name, image, shapes, size)


def read_cvat(inventory: Inventory) -> Iterator[Drawing]:
    for name in (name for name in inventory.documents if name.lower().endswith(".xml")):
        if not inventory.files.has_marks(name, b"<annotations>", b"<image "):
            continue
        with _reading(inventory, name, "CVAT") as text:
            for image in ElementTree.fromstring(text).iter("image"):
                shapes = [
                    Shape(each.attrib["label"], _corners(re.split("[,;]", each.attrib["points"])))
                    if each.tag == "polygon"
                    else Shape(each.attrib["label"], each.tag)
                    for each in image
                ]
                size = int(image.attrib["width"]), int(image.attrib["height"])
                yield Drawing(name, image.attrib["name"], shapes, size)


def read_voc_boxes(inventory: Inventory) -> Iterator[Drawing]:
    for image, name in _described(inventory, ".xml", b"<annotation", b"<size>"):
        with _reading(inventory, name, "Pascal VOC") as text:
            objects = ElementTree.fromstring(text).findall("object")
        yield Drawing(name, image, [Shape(each.findtext("name", ""), "box") for each in objects])


def label_studio_shapes(regions: str) -> list[Shape]:
    """From the JSON in a cell. Its corners are percentages."""
    shapes = []
    try:
        for region in json.loads(regions):
            kind = next(key for key in (*region, "labels") if key.endswith("labels"))
            outline: list[list[float]] | str = kind.removesuffix("labels") or "shape"
            if "points" in region:
                outline = _corners([number / 100 for point in region["points"] for number in point])
            shapes.append(Shape(str(region[kind][0]), outline))
    except (ValueError, LookupError, TypeError) as error:
        raise DataError(f"A region is not as Label Studio exports it: {regions[:80]}") from error
    return shapes


# By the value of --layout.
READERS: dict[str, Callable[[Inventory], Iterator[Drawing]]] = {
    "coco": read_coco,
    "yolo": read_yolo,
    "labelme": read_labelme,
    "cvat": read_cvat,
    "voc-boxes": read_voc_boxes,
}
