"""TIFF: tifffile reads the deep and float samples that Pillow cuts short or refuses."""

import io

import numpy as np
import tifffile
from PIL.TiffImagePlugin import TiffImageFile

from demur.errors import ImageError
from demur.images.common_formats import from_pillow
from demur.images.decoded import Decoded, DeepPixels
from demur.images.limits import DEEP_SAMPLE_BYTES, PLAIN_PIXEL_BYTES, ImageLimits, check_one_frame

# Thumbnails and pyramid levels are not pages, but a file has only so many of them.
MOST_DIRECTORIES = 32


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
        deep = np.max(page.bitspersample) > 8
        pixel_bytes = (
            DEEP_SAMPLE_BYTES * min(page.samplesperpixel, 4) if deep else PLAIN_PIXEL_BYTES
        )
        limits.check_pixels(page.imagewidth, page.imagelength, pixel_bytes)
        limits.check_pixels(page.tilewidth, page.tilelength)
        if page.samplesperpixel > 4:
            raise ImageError(f"The TIFF file has {page.samplesperpixel} channels; 4 is the most.")

        if not deep:
            image = TiffImageFile(io.BytesIO(data))
            image.seek(directories.index(page))
            return from_pillow(image)
        kinds = tifffile.PHOTOMETRIC
        if page.photometric not in (kinds.MINISWHITE, kinds.MINISBLACK, kinds.RGB):
            raise ImageError("A TIFF file of more than 8 bits must be grey or RGB.")
        values = page.asarray(maxworkers=1)
        if page.axes.startswith("S"):
            values = np.moveaxis(values, 0, -1)
        return Decoded(
            DeepPixels.from_array(values, white_is_zero=page.photometric == kinds.MINISWHITE),
            int(page.tags.valueof("Orientation", 1)),
            page.iccprofile,
        )
