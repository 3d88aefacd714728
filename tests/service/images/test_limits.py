import math
import struct
import sys

import numpy as np
import pytest
from PIL import Image

from demur.core.errors import LimitError
from demur.images import ImageLimits, Preprocessing, read_pixels, read_preview
from tests.service.images import worst_cases
from tests.service.images.files import saved, tiff

FORM = Preprocessing(width=8, height=8)


@pytest.mark.parametrize("size", [(1, 1_000_001), (1_000_001, 1)], ids=["thin", "wide"])
@pytest.mark.parametrize("kind", ["PNG", "BMP", "PPM", "TIFF"])
def test_a_long_side_is_refused_from_the_header(kind, size):
    """The other formats cannot hold such a side."""
    data, reserved = saved(Image.new("L", size), kind)[:1100], []
    with pytest.raises(LimitError, match="limit of 1,000,000 on a side"):
        read_pixels(data, FORM, ImageLimits(reserve=reserved.append))
    assert not reserved


def test_the_longest_side_is_read():
    assert (read_pixels(saved(Image.new("L", (1_000_000, 1), 9), "PNG"), FORM) == 9).all()


def test_a_stored_case_with_a_longer_side_still_has_a_preview():
    data = saved(Image.new("L", (1, 1_000_001)), "PNG")
    assert read_preview(data, 64, None, ImageLimits(math.inf, math.inf)).size == (1, 64)


def test_a_tile_is_held_to_the_limits_too():
    data = tiff(np.zeros((8, 8), np.uint8), tile=(512, 512), compression="zlib")
    with pytest.raises(LimitError, match="512 by 512"):
        read_pixels(data, FORM, ImageLimits(megapixels=0.1))


def test_a_jpeg_with_a_scan_for_each_colour_counts_at_full_size():
    data = saved(Image.new("RGB", (1800, 1200)), "JPEG")
    start = data.index(b"\xff\xda")
    first_colour_alone = struct.pack(">HH6B", 0xFFDA, 8, 1, 1, 0, 0, 63, 0)
    data = data[:start] + first_colour_alone + data[start + 14 :]
    with pytest.raises(LimitError, match="1,800 by 1,200"):
        read_pixels(data, FORM, ImageLimits(megapixels=0.1))


@pytest.mark.skipif(sys.platform != "linux", reason="Reads the peak from /proc.")
@pytest.mark.parametrize(
    "name",
    [
        "PNG interlaced alpha, square",
        "PNG interlaced alpha, thin",
        "TIFF alpha one strip, square",
        "JPEG CMYK progressive",
        "WebP lossless",
        "DICOM window",
    ],
)
def test_the_reservation_covers_the_peak(name):
    [(_, data)] = worst_cases.cases(4, [name])
    used, reserved = worst_cases.measure(data)
    assert reserved / 3 < used <= reserved
