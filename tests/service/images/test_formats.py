"""The same picture reaches the model as the same pixels, however it was saved."""

import io
import struct
import sys
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms, ImageOps

from demur.core.errors import ImageError, LimitError
from demur.http.pages.upload import SAMPLES
from demur.images import ImageLimits, Preprocessing, read_pixels
from tests.service.images.files import netpbm, saved, tiff
from tests.support.data import shared

FORM = Preprocessing(width=32, height=32)
CAT = Image.open(io.BytesIO(SAMPLES["cat"].read())).resize((150, 100))
GREY = CAT.convert("L")
# The mean difference, in levels of 255, that docs/data.md allows a lossy format.
LOSSY = 2


def distance(data, original=CAT, form=FORM):
    return np.abs(read_pixels(data, form).astype(int) - read_pixels(original, form)).mean()


def with_chunk(png, kind, content, checksum=None):
    checksum = zlib.crc32(kind + content) if checksum is None else checksum
    chunk = struct.pack(">I4s", len(content), kind) + content + struct.pack(">I", checksum)
    return png[:33] + chunk + png[33:]


def widened(image, top=65_535):
    return np.rint(np.asarray(image) / 255 * top).astype(np.uint16)


EXACT = {
    "png": lambda image: saved(image, "PNG"),
    "png opaque alpha": lambda image: saved(image.convert(image.mode + "A"), "PNG"),
    "png 16": lambda image: imagecodecs.png_encode(widened(image)),
    "png 12 in 16": lambda image: imagecodecs.png_encode(widened(image, 4095)),
    "png bad checksum": lambda image: with_chunk(saved(image, "PNG"), b"tEXt", b"a\0b", 1),
    "png bad profile": lambda image: with_chunk(saved(image, "PNG"), b"iCCP", b"a\0\7junk"),
    "png bad exif": lambda image: with_chunk(saved(image, "PNG"), b"eXIf", b"junk"),
    "bmp": lambda image: saved(image, "BMP"),
    "ppm": lambda image: saved(image, "PPM"),
    "ppm text": lambda image: netpbm(np.asarray(image), 255, text=True),
    "ppm 10": lambda image: netpbm(widened(image, 1023), 1023),
    "ppm 16": lambda image: netpbm(widened(image), 65_535),
    "ppm 12 in 16 text": lambda image: netpbm(widened(image, 4095), 65_535, text=True),
    "jpeg lossless": lambda image: imagecodecs.jpeg8_encode(np.asarray(image), lossless=True),
    "webp": lambda image: saved(image, "WEBP", lossless=True),
    "tiff": lambda image: saved(image, "TIFF", compression="tiff_lzw"),
    "tiff 16": lambda image: tiff(widened(image), compression="lzw"),
    "tiff 12 in 16": lambda image: tiff(widened(image, 4095), byteorder=">", bigtiff=True),
    "tiff float": lambda image: tiff(np.asarray(image, np.float32) / 255),
    "tiff float 255": lambda image: tiff(np.asarray(image, np.float64)),
}
CLOSE = {
    "jpeg": lambda image: saved(image, "JPEG", quality=90),
    "progressive": lambda image: saved(image, "JPEG", quality=90, progressive=True),
    "cmyk": lambda image: saved(image.convert("CMYK"), "JPEG", quality=90),
    "broken exif": lambda image: saved(image, "JPEG", exif=b"Exif\0\0II*\0\xff\xff\xff\x7f"),
    "broken profile": lambda image: saved(image, "JPEG", icc_profile=b"junk"),
    "phone": lambda image: saved(image, "MPO", save_all=True, append_images=[image.rotate(90)]),
    "large": lambda image: saved(image.resize((1503, 1002)), "JPEG", quality=90),
    "webp": lambda image: saved(image, "WEBP", quality=90),
    "avif": lambda image: saved(image, "AVIF", quality=90),
    "gif": lambda image: saved(image, "GIF"),
    "palette": lambda image: saved(image.quantize(), "PNG"),
}


@pytest.mark.parametrize("original", [CAT, GREY], ids=["colour", "grey"])
@pytest.mark.parametrize("name", EXACT)
def test_lossless_formats_give_the_same_pixels(name, original):
    assert distance(EXACT[name](original), original) == 0


@pytest.mark.parametrize("original", [CAT, GREY], ids=["colour", "grey"])
@pytest.mark.parametrize("name", CLOSE)
def test_lossy_formats_come_close(name, original):
    assert distance(CLOSE[name](original), original) < LOSSY


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP", "JPEG", "AVIF", "deep"])
def test_every_orientation_is_turned_upright(kind, orientation):
    stored = CAT.resize((601, 403)) if kind == "JPEG" else CAT.copy()
    exif = stored.getexif()
    exif[0x0112] = orientation
    upright = ImageOps.exif_transpose(stored)
    if kind == "deep":
        data = tiff(widened(stored), extratags=[(0x0112, "H", 1, orientation)])
    else:
        data = saved(stored, kind, exif=exif.tobytes(), lossless=True, quality=95)
    assert distance(data, np.asarray(upright)) <= (1 if kind in ("JPEG", "AVIF") else 0)


def test_an_icc_profile_is_applied():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    # The same profile with red and blue exchanged, for a picture with the two exchanged.
    exchanged = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    stored = Image.merge("RGB", CAT.split()[::-1])
    assert distance(saved(stored, "PNG", icc_profile=exchanged)) < 0.5


def test_what_hides_under_transparency_is_not_seen():
    hidden = CAT.convert("RGBA")
    hidden.putalpha(0)
    assert (read_pixels(saved(hidden, "PNG"), FORM) == 255).all()


def test_the_recorded_range_keeps_a_dark_image_dark():
    dark = np.full((8, 8), 200, np.uint16)
    form = Preprocessing(width=8, height=8, colour="grey", intensity_range=(0, 1023))
    assert (read_pixels(tiff(dark), form) == 50).all()
    assert (read_pixels(tiff(dark, photometric="miniswhite"), form) == 205).all()


def test_planar_tiff_with_a_thumbnail_is_one_picture():
    buffer = io.BytesIO()
    with tifffile.TiffWriter(buffer) as writer:
        writer.write(np.zeros((4, 4), np.uint8), subfiletype=1)
        writer.write(widened(CAT).transpose(2, 0, 1), photometric="rgb", planarconfig="separate")
    assert distance(buffer.getvalue()) == 0


@pytest.mark.parametrize("kind", ["TIFF", "GIF", "WEBP", "PNG", "AVIF"])
def test_several_pages_are_refused(kind):
    data = saved(CAT, kind, save_all=True, append_images=[CAT.rotate(180)])
    with pytest.raises(ImageError, match="several pages or frames"):
        read_pixels(data, FORM)


@pytest.mark.parametrize("name", [*EXACT, *sorted(CLOSE.keys() - EXACT.keys() - {"phone"})])
def test_a_truncated_file_is_refused(name):
    data = (CLOSE | EXACT)[name](CAT)
    with pytest.raises(ImageError):
        read_pixels(data[: len(data) // 2], FORM)


def test_formats_that_were_not_asked_for_stay_closed():
    with pytest.raises(ImageError, match="not an image in JPEG"):
        read_pixels(saved(CAT, "EPS"), FORM)


def test_too_many_pixels_are_refused_from_the_header_alone():
    header = saved(CAT, "PNG")[:16] + struct.pack(">IIB", 60_000, 60_000, 8)
    with pytest.raises(LimitError, match="60,000 by 60,000"):
        read_pixels(header, FORM)


def test_the_pixel_limit_counts_what_the_decoder_keeps():
    large, limits = CAT.resize((1800, 1200)), ImageLimits(megapixels=0.1)
    assert read_pixels(saved(large, "JPEG"), FORM, limits).shape == (32, 32, 3)
    for data in (saved(large, "JPEG", progressive=True), saved(large, "TIFF"), saved(large, "BMP")):
        with pytest.raises(LimitError):
            read_pixels(data, FORM, limits)


@pytest.mark.parametrize(
    ("resize", "row"), [("crop", [255] * 4), ("stretch", [0, 1, 1, 0]), ("pad", [0, 1, 1, 0])]
)
def test_resize_modes(resize, row):
    stripe = np.zeros((40, 160), np.uint8)
    stripe[:, 40:120] = 255
    pixels = read_pixels(stripe, Preprocessing(width=4, height=4, colour="grey", resize=resize))
    assert (pixels[1, :, 0] > 127).tolist() == [bool(value) for value in row]
    assert (pixels[3].max() == 0) == (resize == "pad")


def test_heic_and_its_missing_extra(monkeypatch):
    import pillow_heif

    buffer = io.BytesIO()
    pillow_heif.from_pillow(CAT).save(buffer, quality=90)
    assert distance(buffer.getvalue()) < LOSSY
    several, file = pillow_heif.from_pillow(CAT.rotate(180)), io.BytesIO()
    several.add_from_pillow(CAT)
    several.save(file, quality=90, primary_index=1)
    assert distance(file.getvalue()) < LOSSY
    monkeypatch.setitem(sys.modules, "pillow_heif.as_plugin", None)
    with pytest.raises(ImageError, match="'heic' extra"):
        read_pixels(buffer.getvalue(), FORM)


def test_the_public_orientation_photographs_agree():
    files = sorted(shared("images/exif-orientation").glob("*.jpg"))
    assert len(files) == 9
    assert max(distance(file, files[1]) for file in files) < LOSSY


def test_pngsuite_agrees_with_libpng():
    files = sorted(shared("images/pngsuite").glob("*.png"))
    assert files
    for file in files:
        array = np.atleast_3d(imagecodecs.png_decode(file.read_bytes()))
        unit = array / np.iinfo(array.dtype).max
        if unit.shape[2] in (2, 4):
            unit = unit[..., :-1] * unit[..., -1:] + 1 - unit[..., -1:]
        assert np.abs(read_pixels(file, FORM) - 255 * unit).max() < 1.5, file.name
