"""Decoding through Pillow, which serves every 8-bit format."""

import io
import struct
import zlib
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from PIL import ExifTags, Image, ImageFile

from demur.images.decoded import Decoded, DeepPixels
from demur.images.limits import DEEP_SAMPLE_BYTES, ImageLimits, check_one_frame, missing_extra

Opener = Callable[[io.BytesIO], ImageFile.ImageFile]

# A decoder may reduce a JPEG only while this many pixels remain for each one wanted.
OVERSAMPLING = 4
PNG_CHUNKS_OF_THE_PICTURE = {b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND", b"acTL", b"fcTL", b"fdAT"}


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
    limits.check_pixels(*image.size)
    check_one_frame(2 if getattr(image, "is_animated", False) else 1, image.format or "image")
    return from_pillow(image)


def decode_jpeg(data: bytes, limits: ImageLimits, wanted_side: int | None) -> Decoded:
    """Read the first picture: those that phones append are previews and depth or gain maps."""
    from PIL.JpegImagePlugin import JpegImageFile

    image = JpegImageFile(io.BytesIO(data))
    if image.info.get("progressive"):
        # Its decoder holds every coefficient of the full image, reduced or not.
        limits.check_pixels(*image.size)
    draft = image.draft(None, (wanted_side * OVERSAMPLING,) * 2) if wanted_side else None
    limits.check_pixels(*image.size)
    return replace(from_pillow(image), exact_size=draft[1][2:] if draft else None)


def decode_png(data: bytes, limits: ImageLimits) -> Decoded:
    from PIL.PngImagePlugin import PngImageFile

    width, height, depth = struct.unpack_from(">IIB", data, 16)
    if data[12:16] == b"IHDR":
        limits.check_pixels(width, height)
    try:
        decoded = decode_still(PngImageFile, data, limits)
    except (SyntaxError, ValueError, OSError):
        data = _without_png_metadata(data)
        decoded = decode_still(PngImageFile, data, limits)
    if depth == 16 or (depth in (2, 4) and data[25] == 0):
        # Pillow drops the low byte of 16-bit colour, and misses these depths' transparent grey.
        from imagecodecs import png_decode

        limits.check_pixels(width, height, DEEP_SAMPLE_BYTES * (1 if data[25] == 0 else 4))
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
