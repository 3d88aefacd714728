"""Decoding through Pillow, which serves every 8-bit format."""

import io
import logging
import struct
import zlib
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from PIL import ExifTags, Image, ImageFile

from demur.images.decoded import Decoded, DeepPixels
from demur.images.limits import (
    DEEP_SAMPLE_BYTES,
    PLAIN_PIXEL_BYTES,
    ImageLimits,
    check_one_frame,
    missing_extra,
)

Opener = Callable[[io.BytesIO], ImageFile.ImageFile]

# These decoders keep whole pictures of their own beside Pillow's.
PIXEL_BYTES: dict[str | None, int] = {"WEBP": 28, "AVIF": 28, "HEIF": 28}
PNG_CHUNKS_OF_THE_PICTURE = {b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND", b"acTL", b"fcTL", b"fdAT"}

# Or libpng's warning about every deep interlaced file would be printed to stderr.
logging.getLogger("imagecodecs").addHandler(logging.NullHandler())


def orientation_of(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Broken EXIF raises nearly anything, and the picture is still good.
        return 1


def from_pillow(image: Image.Image) -> Decoded:
    # Loading comes first: the TIFF decoder turns the image itself, and then drops the tag.
    image.load()
    profile = image.info.get("icc_profile")
    deep = image.mode in ("I", "F") or image.mode.startswith("I;16")
    content = DeepPixels.from_array(np.asarray(image)) if deep else image
    return Decoded(content, orientation_of(image), profile if isinstance(profile, bytes) else None)


def decode_still(opener: Opener, data: bytes, limits: ImageLimits) -> Decoded:
    image = opener(io.BytesIO(data))
    pixel_bytes = PIXEL_BYTES.get(image.format, PLAIN_PIXEL_BYTES)
    limits.check_pixels(*image.size, pixel_bytes, 2 * len(data))
    # A HEIC file names its primary picture, and opens at that one.
    is_several = getattr(image, "is_animated", False) and image.format != "HEIF"
    check_one_frame(2 if is_several else 1, image.format or "image")
    return from_pillow(image)


def decode_png(data: bytes, limits: ImageLimits) -> Decoded:
    from PIL.PngImagePlugin import PngImageFile

    width, height, depth = struct.unpack_from(">IIB", data, 16)
    is_grey = data[25:26] == b"\0"
    # Pillow drops the low byte of 16-bit colour, and misses these depths' transparent grey.
    needs_libpng = depth == 16 or (depth in (2, 4) and is_grey)
    if data[12:16] == b"IHDR":
        pixel_bytes = (
            DEEP_SAMPLE_BYTES * (1 if is_grey else 4) if needs_libpng else PLAIN_PIXEL_BYTES
        )
        limits.check_pixels(width, height, pixel_bytes, 2 * len(data))
    try:
        decoded = decode_still(PngImageFile, data, limits)
    except (SyntaxError, ValueError, OSError):
        data = _without_png_metadata(data)
        decoded = decode_still(PngImageFile, data, limits)
    if needs_libpng:
        from imagecodecs import png_decode

        array = png_decode(_without_png_metadata(data))
        content = DeepPixels.from_array(array) if depth == 16 else Image.fromarray(array)
        return replace(decoded, content=content)
    return decoded


def _without_png_metadata(data: bytes) -> bytes:
    """Drop text and damaged optional chunks, which Pillow refuses and viewers ignore."""
    kept, start = [data[:8]], 8
    while start + 12 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, start)
        chunk = data[start : start + length + 12]
        intact = zlib.crc32(chunk[4:-4]).to_bytes(4) == chunk[-4:]
        if kind in PNG_CHUNKS_OF_THE_PICTURE or (intact and kind == b"eXIf"):
            kept.append(chunk)
        start += length + 12
    return b"".join(kept)


def decode_heic(data: bytes, limits: ImageLimits) -> Decoded:
    try:
        from pillow_heif.as_plugin import HeifImageFile
    except ImportError:
        raise missing_extra("HEIC", "heic") from None
    return decode_still(HeifImageFile, data, limits)
