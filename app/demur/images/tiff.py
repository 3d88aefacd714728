"""TIFF: tifffile reads the deep, signed and extra samples that Pillow misreads or refuses."""

import ctypes
import io
from contextlib import suppress
from dataclasses import replace

import numpy as np
import tifffile
from PIL import _imaging
from PIL.TiffImagePlugin import TiffImageFile
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from demur.core.errors import ImageError
from demur.images.common_formats import from_pillow
from demur.images.decoded import Decoded, DeepPixels
from demur.images.limits import DEEP_SAMPLE_BYTES, PLAIN_PIXEL_BYTES, ImageLimits, check_one_frame

# Thumbnails and pyramid levels are not pages, but a file has only so many of them.
MOST_DIRECTORIES = 32
# What the readers keep about each strip or tile.
SEGMENT_BYTES = 500
GREY_OR_RGB = (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB)

# Pillow raises for a damaged file, but leaves libtiff to print its own lines to stderr too.
# Where libtiff is linked statically, as on Windows, the function is out of reach.
with suppress(AttributeError):
    ctypes.CDLL(_imaging.__file__).TIFFSetErrorHandler(None)


def decode_tiff(data: bytes, limits: ImageLimits) -> Decoded:
    with tifffile.TiffFile(io.BytesIO(data)) as tiff:
        directories = [page.aspage() for _, page in zip(range(MOST_DIRECTORIES), tiff.pages)]  # noqa: B905
        pages = [page for page in directories if not (page.is_reduced or page.is_mask)]
        if not pages:
            raise ImageError("The TIFF file holds no full picture; it may be cut short.")
        page = pages[0]
        # ImageJ can store a whole stack behind one directory.
        stacked = (tiff.imagej_metadata or {}).get("images", 1)
        check_one_frame(max(len(pages), page.imagedepth, stacked), "TIFF")
        limits.check_size(page.tilewidth, page.tilelength)
        pixel_bytes, other_bytes = _memory_to_decode(page)
        limits.check_pixels(
            page.imagewidth, page.imagelength, pixel_bytes, other_bytes + 2 * len(data)
        )
        if page.samplesperpixel > 4:
            raise ImageError(f"The TIFF file has {page.samplesperpixel} channels; 4 is the most.")

        if _suits_pillow(page):
            image = TiffImageFile(io.BytesIO(data))
            image.seek(directories.index(page))
            return from_pillow(image)
        if page.photometric not in GREY_OR_RGB:
            raise ImageError("A TIFF file of more than 8 bits must be grey or RGB.")
        samples = _read_samples(page)
        return Decoded(
            samples.to_image((0, 255)) if page.dtype == np.uint8 else samples,
            int(page.tags.valueof("Orientation", 1)),
            page.iccprofile,
        )


def _suits_pillow(page: tifffile.TiffPage) -> bool:
    """Pillow knows the most colour spaces, but misreads signed bytes and most extra channels."""
    if np.max(page.bitspersample) > 8:
        return False
    if page.bitspersample != 8 or page.photometric not in GREY_OR_RGB:
        return True
    is_interleaved_rgb = page.photometric == PHOTOMETRIC.RGB and page.axes.endswith("S")
    return page.dtype == np.uint8 and (is_interleaved_rgb or not page.extrasamples)


def _memory_to_decode(page: tifffile.TiffPage) -> tuple[int, int]:
    """The bytes a pixel, and those that strips and tiles add. A tile may exceed the image."""
    stored = page.dtype.itemsize if page.dtype else 8
    sample_bytes = max(DEEP_SAMPLE_BYTES, 3 * stored)
    tile = 4 * stored * page.tilewidth * page.tilelength * page.tiledepth
    return (
        PLAIN_PIXEL_BYTES if _suits_pillow(page) else sample_bytes * min(page.samplesperpixel, 4),
        2 * tile + SEGMENT_BYTES * len(page.dataoffsets),
    )


def _read_samples(page: tifffile.TiffPage) -> DeepPixels:
    """The grey or RGB channels and the first alpha. Any other channel is dropped."""
    values = page.asarray(maxworkers=1)
    if not values.size:
        raise ValueError("it holds no pixels")
    values = np.atleast_3d(np.moveaxis(values, 0, -1) if page.axes.startswith("S") else values)
    colours = 3 if page.photometric == PHOTOMETRIC.RGB else 1
    extras = page.extrasamples
    alphas = [place for place, kind in enumerate(extras) if kind != EXTRASAMPLE.UNSPECIFIED]
    # GDAL, for one, calls three deep bands grey with two extra channels.
    is_three_bands = values.shape[2] == 3 and not alphas and values.itemsize > 1
    if extras and not is_three_bands:
        values = values[..., [*range(colours), *(colours + place for place in alphas[:1])]]
    return replace(
        DeepPixels.from_array(values, int(np.max(page.bitspersample))),
        white_is_zero=page.photometric == PHOTOMETRIC.MINISWHITE,
        premultiplied=bool(alphas) and extras[alphas[0]] == EXTRASAMPLE.ASSOCALPHA,
    )
