"""The right values come from the TIFF 6.0 specification, sections 18 and 19."""

import numpy as np
import pytest
from PIL import Image

from demur.core.errors import ImageError
from tests.service.images.files import saved, seen, tiff

RGBA = np.random.default_rng(0).integers(0, 256, (16, 16, 4), np.uint8)
DEPTHS = {
    "8": lambda values: values,
    "16": lambda values: values * np.uint16(257),
    "float": lambda values: values / np.float32(255),
}


@pytest.mark.parametrize("compression", [None, "lzw"])
@pytest.mark.parametrize("layout", ["contig", "separate"])
@pytest.mark.parametrize("photometric", ["minisblack", "miniswhite", "rgb"])
@pytest.mark.parametrize("extra", ["unspecified", "assocalpha", "unassalpha"])
def test_an_extra_channel_is_what_the_file_says(extra, photometric, layout, compression):
    colours, alpha = RGBA[..., : 3 if photometric == "rgb" else 1], RGBA[..., 3:]
    opacity = 1 if extra == "unspecified" else alpha / 255
    shown = 255 - colours if photometric == "miniswhite" else colours
    expected = (shown * opacity + 255 * (1 - opacity)).squeeze()
    if extra == "assocalpha":
        colours = np.rint(colours * opacity).astype(np.uint8)
    stored = np.dstack([colours, alpha])
    stored = stored.transpose(2, 0, 1) if layout == "separate" else stored
    options = {"photometric": photometric, "planarconfig": layout, "compression": compression}
    pictures = [
        seen(tiff(each(stored), extrasamples=[extra], **options)) for each in DEPTHS.values()
    ]
    assert np.abs(pictures[0] - expected).max() < (2 if extra == "assocalpha" else 0.51)
    assert all(np.array_equal(picture, pictures[0]) for picture in pictures)


@pytest.mark.parametrize("depth", DEPTHS)
def test_the_alpha_is_found_among_other_channels(depth):
    options = {"photometric": "minisblack", "planarconfig": "contig"}
    stored = DEPTHS[depth](RGBA[..., :3])
    data = tiff(stored, extrasamples=["unspecified", "unassalpha"], **options)
    assert np.array_equal(seen(data), seen(RGBA[..., [0, 2]]))


def test_three_deep_bands_are_colour_even_when_called_grey():
    stored = DEPTHS["16"](RGBA[..., :3])
    data = tiff(stored, photometric="minisblack", planarconfig="contig", extrasamples=[0, 0])
    assert np.array_equal(seen(data), RGBA[..., :3])


def test_an_alpha_of_12_bits_is_opaque_at_4095():
    stored = np.rint(RGBA / 255 * 4095).astype(np.uint16)
    assert np.array_equal(seen(tiff(stored, bitspersample=12, extrasamples=[2])), seen(RGBA))


@pytest.mark.parametrize("picture", [RGBA[..., 0], RGBA[..., :3]], ids=["grey", "colour"])
def test_signed_bytes_run_from_black_at_minus_128(picture):
    signed = (picture.astype(int) // 2 - 100).astype(np.int8)
    assert np.array_equal(seen(tiff(signed)), signed.astype(int) + 128)
    assert np.array_equal(seen(signed), seen(tiff(signed)))


def test_libtiff_prints_nothing(capfd):
    data = bytearray(saved(Image.fromarray(RGBA), "TIFF", compression="tiff_adobe_deflate"))
    data[8:40] = bytes(32)
    with pytest.raises(ImageError, match="damaged"):
        seen(bytes(data))
    assert capfd.readouterr().err == ""
