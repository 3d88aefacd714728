"""A mark that is found in the model's pixels is placed where it is in the upright upload."""

import io

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps
from scipy import ndimage

from demur.images import Preprocessing, placement_of, read_pixels
from demur.images.scaling import FreeShape, Scaling, resize_as_opencv


def by_library(library, resize, **more):
    scaling = Scaling(library=library, width=96, height=96, interpolation="bilinear", **more)
    return Preprocessing(width=96, height=96, resize=resize, scaling=scaling)


FORMS = {
    **{way: Preprocessing(width=80, height=96, resize=way) for way in ("crop", "pad", "stretch")},
    "timm": by_library("timm", "crop"),
    "letterbox": by_library("ultralytics", "pad"),
    "least padding": by_library("ultralytics", "pad", free_shape=FreeShape(step=32, least=32)),
    "shorter side": by_library(
        "transformers", "pad", free_shape=FreeShape(step=1, least=16, shorter_side=50)
    ),
}


@pytest.mark.parametrize("orientation", [1, 2, 6, 7])
@pytest.mark.parametrize("form", FORMS)
def test_a_mark_is_placed_where_pillow_shows_it(form, orientation):
    """The JPEG is large enough to be reduced by its decoder, and ends in a part of a block."""
    stored, exif, file = Image.new("L", (1403, 801)), Image.Exif(), io.BytesIO()
    stored.paste(255, (450, 300, 800, 650))
    exif[ExifTags.Base.Orientation] = orientation
    stored.save(file, "JPEG", exif=exif)
    upright = ImageOps.exif_transpose(Image.open(file))
    expected = np.array(ndimage.center_of_mass(np.asarray(upright)))[::-1] + 0.5

    pixels = read_pixels(file.getvalue(), FORMS[form])
    placement = placement_of(pixels)
    centre = (np.array(ndimage.center_of_mass(pixels[..., 0])) + 0.5) / pixels.shape[:2]
    found = placement.in_upload(np.tile(centre[::-1], (1, 2)))[0, :2]
    assert (placement.width, placement.height) == upright.size
    # One of the model's pixels is about 15 of the upload's. Without a blur, edges snap to those.
    assert np.abs(found - expected).max() < (7 if form in ("letterbox", "least padding") else 1)


def test_a_free_shape_is_padded_no_more_than_it_must_be():
    sizes = [(300, 100), (100, 300), (900, 10), (70, 70)]
    shapes = [read_pixels(Image.new("RGB", size), FORMS["least padding"]).shape for size in sizes]
    assert shapes == [(32, 96, 3), (96, 32, 3), (32, 96, 3), (96, 96, 3)]


@pytest.mark.parametrize("size", [(17, 11), (90, 131)])
def test_the_resize_of_opencv_blends_only_the_nearest_pixels(size):
    noise = np.random.default_rng(0).integers(256, size=(47, 60, 3), dtype=np.uint8)
    zoom = (size[1] / 47, size[0] / 60, 1)
    exact = ndimage.zoom(noise.astype(float), zoom, order=1, mode="nearest", grid_mode=True)
    assert np.abs(np.asarray(resize_as_opencv(Image.fromarray(noise), size)) - exact).max() < 1
