import base64
import io

import numpy as np
import pytest
from PIL import Image

from demur.core.errors import OptionError
from demur.images import encode_mask
from demur.images.masks import PALETTE, colour_mask
from demur.tasks.segmentation.true_masks import read_true_mask

MASK = np.array([[0, 1, 2], [255, 1, 0]], np.uint8)
ANSWER = encode_mask(np.zeros_like(MASK))
GREY = Image.fromarray(MASK)


def text_of(image, kind="PNG"):
    buffer = io.BytesIO()
    image.save(buffer, kind)
    return base64.b64encode(buffer.getvalue()).decode()


def with_palette():
    image = GREY.copy()
    image.putpalette(np.random.default_rng(0).integers(0, 256, 768, np.uint8).tobytes())
    return image


@pytest.mark.parametrize(
    "image",
    [
        *(GREY.convert(mode) for mode in ("L", "LA", "RGB", "RGBA")),
        Image.fromarray(MASK.astype(np.uint16)),
        with_palette(),
    ],
    ids=lambda image: image.mode,
)
def test_each_kind_of_png_gives_the_class_numbers(image):
    assert read_true_mask(text_of(image), ANSWER, 3).tolist() == MASK.tolist()


def test_white_is_the_second_of_two_classes_unless_that_is_there_too():
    inside = MASK == 1
    for image in (
        Image.fromarray(inside),
        *map(Image.fromarray(inside).convert, ("L", "P", "RGBA")),
    ):
        assert read_true_mask(text_of(image), ANSWER, 2).tolist() == inside.tolist()
    ignoring = np.where(MASK == 2, 0, MASK)
    assert read_true_mask(encode_mask(ignoring), ANSWER, 2).tolist() == ignoring.tolist()


@pytest.mark.parametrize("mode", ["P", "RGB", "RGBA"])
def test_ignored_pixels_in_their_own_colour_are_never_the_second_class(mode):
    nothing_found = np.where(MASK == 255, MASK, 0)
    image = Image.open(io.BytesIO(base64.b64decode(colour_mask(encode_mask(nothing_found)))))
    assert (
        read_true_mask(text_of(image.convert(mode)), ANSWER, 2).tolist() == nothing_found.tolist()
    )


def test_the_palette_is_that_of_pascal_voc():
    colours = np.reshape(PALETTE, (256, 3))[[0, 1, 2, 15, 255]].tolist()
    assert colours == [[0, 0, 0], [128, 0, 0], [0, 128, 0], [192, 128, 128], [224, 224, 192]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (encode_mask(MASK.T.copy()), "is 2 by 3 pixels, but the image is 3 by 2"),
        (encode_mask(np.where(MASK == 2, 7, MASK)), "value 7 at x=2, y=0; the classes are 0 to 2"),
        (text_of(Image.fromarray(MASK.astype(np.uint16) * 256)), "value 256 at x=1, y=0"),
        (text_of(Image.new("RGB", (3, 2), "red")), r"\[255, 0, 0\] at x=0, y=0; it must be grey"),
        (text_of(Image.new("RGBA", (3, 2))), "may not be transparent"),
        (encode_mask(np.full_like(MASK, 255)), "none would count"),
        (text_of(GREY, "JPEG"), "cannot be read as a PNG"),
        (encode_mask(MASK)[:60], "cannot be read as a PNG"),
        ("é", "cannot be read as a PNG"),
        ("", "cannot be read as a PNG"),
    ],
    ids=lambda value: value[-12:],
)
def test_a_bad_mask_is_named(text, cause):
    with pytest.raises(OptionError, match=cause):
        read_true_mask(text, ANSWER, 3)
