"""COCO files, against masks that are worked out by hand or packed by pycocotools."""

import json

import numpy as np
import pytest
from pycocotools import mask as coco_masks

from demur.core.errors import DataError
from demur.images import IGNORED
from demur_training.data import load_dataset
from demur_training.data.survey import choose_preprocessing

CATEGORIES = [{"id": 0, "name": "things"}, {"id": 7, "name": "road"}, {"id": 3, "name": "car"}]
SQUARE = [[2, 2, 4, 2, 4, 4, 2, 4]]
# Runs go down the columns. These leave out the first column, and fill the next five.
WIDE, PACKED = ({"size": [8, 8], "counts": counts} for counts in ([8, 40, 16], "8X1`0"))


def coco(*outlines, size=8):
    """Each image's outlines, by category."""
    images = [
        {"id": n, "file_name": f"{n}.png", "width": size, "height": 8} for n in range(len(outlines))
    ]
    annotations = [
        {"image_id": number, "category_id": category, "segmentation": outline}
        for number, own in enumerate(outlines)
        for category, outline in own.items()
    ]
    return json.dumps({"images": images, "annotations": annotations, "categories": CATEGORIES})


def loaded(source):
    return load_dataset(source, choose_preprocessing(source))


def test_polygons_and_runs_become_masks_with_the_smaller_object_on_top(write, read):
    write(
        [f"images/{n}.png" for n in range(3)],
        {"all.json": coco({3: SQUARE, 7: WIDE}, {7: PACKED}, {})},
    )
    wanted = np.zeros((3, 8, 8), np.uint8)
    wanted[:2, :, 1:6], wanted[0, 2:4, 2:4] = 2, 1
    for source in (read(), read("all.json"), read("all.json", images="images")):
        assert source.classes == ("background", "car", "road")
        assert np.array_equal(list(loaded(source).masks), wanted)
    assert np.array_equal(
        loaded(read(ignore_value="car")).mask(0), np.uint8([0, IGNORED, 1])[wanted[0]]
    )


def test_packed_runs_are_read_as_pycocotools_writes_them(write, read):
    generator = np.random.default_rng(0)
    wanted = [np.uint8(generator.random((8, 8)) < share) for share in (0.02, 0.1, 0.5, 0.9, 1)]
    packed = [coco_masks.encode(np.asfortranarray(mask))["counts"].decode() for mask in wanted]
    write([f"{number}.png" for number in range(5)])
    write({"all.json": coco(*({3: {"size": [8, 8], "counts": text}} for text in packed))})
    assert np.array_equal(list(loaded(read()).masks), wanted)


@pytest.mark.parametrize("name", ["{}/_annotations.coco.json", "annotations/instances_{}2017.json"])
def test_each_file_is_a_split(write, read, given, name):
    write(["train/0.png", "train/1.png", "val/0.png"])
    write({name.format("train"): coco({3: SQUARE}, {}), name.format("val"): coco({7: WIDE})})
    assert given(read()) == {"training": 2, "validation": 1}
    assert [mask.max() for mask in loaded(read()).masks] == [1, 0, 2]


@pytest.mark.parametrize(
    ("outline", "size", "cause"),
    [
        ({3: []}, 8, "is a box"),
        ({3: [[1, 1, 2, 2]]}, 8, "three or more pairs"),
        ({3: [[1, 1, 2, 2, 1e9, 3]]}, 8, "far outside"),
        ({3: {"size": [8, 8], "counts": [8, 400]}}, 8, "do not add up"),
        ({3: {"size": [8, 8], "counts": "8X1"}}, 8, "do not add up"),
        ({3: {"size": [8, 8], "counts": "8X9`0"}}, 8, "do not add up"),
        ({3: {"size": [8, 8], "counts": "8Xé"}}, 8, "do not add up"),
        ({3: {"size": [4, 8], "counts": [32]}}, 8, "not its own"),
        ({3: SQUARE}, 9, "has 9 by 8 pixels, and the image 8 by 8"),
    ],
)
def test_a_bad_annotation_names_its_image(write, read, outline, size, cause):
    write(["0.png", "1.png"], {"all.json": coco({3: SQUARE}, outline, size=size)})
    with pytest.raises(DataError, match=f"1.png.*{cause}"):
        loaded(read(allow_odd_data=True))


def test_a_category_that_is_not_listed_is_named(write, read):
    write(["0.png"], {"all.json": coco({9: SQUARE})})
    with pytest.raises(DataError, match="category 9"):
        read()


@pytest.mark.parametrize(
    ("name", "cause"), [(" ", "no name"), ("Road", "one class"), ("a\0", "NUL")]
)
def test_a_category_needs_a_name_of_its_own(write, read, name, cause):
    write(["0.png"], {"all.json": coco({3: SQUARE, 7: WIDE}).replace('"car"', json.dumps(name))})
    with pytest.raises(DataError, match=cause):
        read()
