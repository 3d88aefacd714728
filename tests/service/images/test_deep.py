"""Files of more than 8 bits, for a bundle that records no intensity range."""

from itertools import pairwise

import numpy as np
import pytest
from PIL import Image

import demur
from demur.http.rendering import STATIC
from demur.images import decode_mask
from tests.service.images.files import dicom, dicom_bytes, seen, tiff

SCENE = np.random.default_rng(0).random((48, 48)) ** 2


def largest_step(arrays):
    pictures = (seen(array).astype(int) for array in arrays)
    return max(np.abs(one - other).max() for one, other in pairwise(pictures))


@pytest.mark.parametrize(
    ("kind", "least", "most"), [(np.uint16, 100, 65_535), (np.int32, 100, 1e6), (float, 0.1, 1e6)]
)
def test_one_percent_more_light_changes_no_pixel_by_much(kind, least, most):
    peaks = np.geomspace(least, most, round(np.log(most / least) / 0.01))
    assert largest_step((SCENE * peak).astype(kind) for peak in peaks) <= 10


@pytest.mark.parametrize(("kind", "peak"), [(np.int16, 900), (np.int8, 100), (np.float32, 0.5)])
def test_values_that_sink_below_zero_change_no_pixel_by_much(kind, peak):
    offsets = np.linspace(0.05, -0.05, 11)
    assert largest_step(((SCENE + offset) * peak).astype(kind) for offset in offsets) <= 3


@pytest.mark.parametrize("white", [255, 4_095, 65_535])
def test_a_file_that_fills_over_half_of_its_depth_is_not_brightened(white):
    values = (SCENE * 0.55 * white).astype(np.uint16)
    assert np.abs(seen(values) - values / white * 255).max() < 0.51


@pytest.mark.parametrize("peak", [200, 400, 3_000, 8_000, 20_000])
@pytest.mark.parametrize(
    ("as_file", "most"), [(tiff, 3), (lambda values: dicom_bytes(dicom(values, 16)), 24)]
)
def test_a_hot_pixel_leaves_the_others_much_as_they_were(peak, as_file, most):
    values = (SCENE * peak).astype(np.uint16)
    usual = seen(as_file(values)).astype(int)
    values[0, 0] = 65_535
    assert np.abs(seen(as_file(values)) - usual)[1:].max() <= most


def test_the_nuclei_are_found_at_any_depth_and_beside_a_hot_pixel():
    model = demur.load("nuclei")
    with Image.open(STATIC / "samples/nuclei.jpg") as sample:
        light = np.asarray(sample)[:128, :128] / np.max(sample)

    def mask(image):
        return decode_mask(model.predict(image, include=["mask"]).mask) > 0

    usual = mask(np.rint(light * 255).astype(np.uint8))
    for peak, first_pixel in ((4_000, 65_535), (4_200, 0), (8_191, 0), (65_535, 0)):
        values = np.rint(light * peak).astype(np.uint16)
        values[0, 0] = first_pixel
        found = mask(tiff(values))
        assert 2 * (found & usual).sum() / (found.sum() + usual.sum()) > 0.95
