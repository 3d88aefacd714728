"""A JPEG without its end marker is read if, and only if, every pixel is there."""

import re

import imagecodecs
import numpy as np
import pytest
from PIL import Image
from pydicom import uid

from demur.core.errors import ImageError
from demur.images import Preprocessing, read_pixels
from tests.service.images.files import compressed, dicom, dicom_bytes, saved, seen

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (33, 40, 3), np.uint8))
# Small enough for the decoder to reduce the picture by 8, which hides what the last bytes hold.
TINY = Preprocessing(width=1, height=1)
KINDS = {
    "baseline": {},
    "progressive": {"progressive": True},
    "restarts": {"restart_marker_blocks": 2},
    "progressive restarts": {"progressive": True, "restart_marker_rows": 1},
    "thumbnail": {"comment": saved(NOISE.resize((8, 8)), "JPEG")},
}


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
@pytest.mark.parametrize("kind", KINDS)
def test_only_the_end_marker_may_be_missing(kind, mode):
    whole = saved(NOISE.convert(mode), "JPEG", quality=60, **KINDS[kind])
    for cut in (1, 2):
        assert np.array_equal(seen(whole[:-cut]), seen(whole))
        assert np.array_equal(read_pixels(whole[:-cut], TINY), read_pixels(whole, TINY))

    # A cut just before a scan or a restart leaves a stream that looks finished.
    markers = [found.start() for found in re.finditer(rb"\xff[\xc4\xd0-\xd7\xda]", whole)]
    last_bytes = range(len(whole) - 12, len(whole) - 2 - whole.endswith(b"\xff\0\xff\xd9"))
    for end in {*markers, *last_bytes, *range(3, len(whole) - 3, 41)}:
        with pytest.raises(ImageError, match="damaged or truncated"):
            read_pixels(whole[:end], TINY)


def test_the_same_holds_inside_dicom():
    def wrapped(frame):
        dataset = dicom(np.asarray(NOISE.convert("L")))
        return dicom_bytes(compressed(dataset, uid.JPEGBaseline8Bit, frame))

    whole = saved(NOISE.convert("L"), "JPEG")
    assert np.array_equal(seen(wrapped(whole[:-2])), seen(whole))
    with pytest.raises(ImageError, match="damaged or truncated"):
        seen(wrapped(whole[:-20]))


def test_a_large_lossless_jpeg_is_not_reduced():
    data = imagecodecs.jpeg8_encode(np.asarray(NOISE), lossless=True)
    assert np.array_equal(read_pixels(data, TINY), read_pixels(NOISE, TINY))
