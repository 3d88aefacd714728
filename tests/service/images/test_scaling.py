"""Scaling as a library does. tests/training compares it with the libraries themselves."""

import numpy as np
import pytest
from PIL import Image
from pydantic import ValidationError

from demur.images import Preprocessing, read_pixels
from demur.images.scaling import Scaling


def scaled(resize, library="timm", side=36, **more):
    scaling = Scaling(library=library, width=side, height=side, interpolation="bicubic", **more)
    return Preprocessing(width=32, height=32, resize=resize, scaling=scaling)


def noise(width, height):
    return np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)


@pytest.mark.parametrize(("library", "left"), [("transformers", 3), ("timm", 4)])
def test_each_library_halves_an_odd_margin_its_own_way(library, left):
    pixels = noise(39, 32)
    seen = read_pixels(pixels, scaled("crop", library, side=32))
    assert np.array_equal(seen, pixels[:, left : left + 32])


def test_a_padded_picture_lies_on_the_fill_colour():
    pixels = noise(32, 11)
    seen = read_pixels(pixels, scaled("pad", side=32, fill=(1, 2, 3)))
    assert np.array_equal(seen[10:21], pixels)
    assert (seen[:10] == (1, 2, 3)).all()
    assert (seen[21:] == (1, 2, 3)).all()
    with pytest.raises(ValidationError, match="one for each channel"):
        scaled("pad", fill=(1, 2))


@pytest.mark.parametrize("resize", ["crop", "pad", "stretch"])
@pytest.mark.parametrize("size", [(1_000_000, 1), (1, 1_000_000), (7, 99_999), (1, 20), (1, 1)])
def test_a_thin_picture_is_never_scaled_to_a_huge_one(resize, size, monkeypatch):
    asked, resize_whole = [], Image.Image.resize

    def record(image, size, *more, **named):
        asked.append(size)
        return resize_whole(image, size, *more, **named)

    monkeypatch.setattr(Image.Image, "resize", record)
    seen = read_pixels(Image.new("L", size, 200), scaled(resize))
    assert (seen[15:17, 15:17] == 200).any()
    assert max(width * height for width, height in asked) <= 20 * 36 * 36


@pytest.mark.parametrize("resize", ["crop", "pad", "stretch"])
@pytest.mark.parametrize("size", [(901, 30), (30, 901)])
def test_scaling_only_the_kept_part_gives_nearly_the_same_pixels(resize, size, monkeypatch):
    image = Image.fromarray(noise(size[0] // 30, size[1] // 10)).resize(size)
    part = read_pixels(image, scaled(resize)).astype(int)
    monkeypatch.setattr("demur.images.preprocessing.MOST_ELONGATED", 1_000)
    assert np.abs(part - read_pixels(image, scaled(resize))).mean() < 1
