"""Telling a file's format from its bytes, and turning every failure into a clear error."""

import importlib.util
import os
import re
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import AvifImagePlugin, BmpImagePlugin, GifImagePlugin, Image, WebPImagePlugin

from demur.core.errors import DemurError, ImageError, LimitError
from demur.images import common_formats
from demur.images.decoded import Decoded, DeepPixels
from demur.images.jpeg import decode_jpeg
from demur.images.limits import ImageLimits, missing_extra
from demur.images.netpbm import decode_netpbm, netpbm_kind
from demur.images.placement import Placement, SecondPixels, placement_of, with_placement
from demur.images.preprocessing import Pixels, Preprocessing

ImageInput = bytes | str | os.PathLike[str] | Image.Image | NDArray[Any]

FORMATS = "JPEG, PNG, TIFF, WebP, AVIF, BMP, GIF, PPM, PGM, PBM, HEIC or DICOM"
# Without its preamble, DICOM opens with an early tag of group 2 or 8, and that element's type or
# short length. The last form is big-endian.
BARE_DICOM = re.compile(
    rb"(DICM)?[\x02\x08]\0[\0-\x70]\0([A-Z]{2}|.\0\0\0)|\0\x08\0[\0-\x70][A-Z]{2}", re.DOTALL
)
HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
# Named one by one, since `Image.open` would try dozens of formats and apply a limit of its own.
STILL_OPENERS: dict[str, common_formats.Opener] = {
    "WebP": WebPImagePlugin.WebPImageFile,
    "AVIF": AvifImagePlugin.AvifImageFile,
    "BMP": BmpImagePlugin.BmpImageFile,
    "GIF": GifImagePlugin.GifImageFile,
}
DEFAULT_LIMITS = ImageLimits()
# A picture that takes more bytes is resized for a cascade's second model at once, and let go.
MOST_HELD_BYTES = 2**24


def read_pixels(
    image: ImageInput, preprocessing: Preprocessing, limits: ImageLimits = DEFAULT_LIMITS
) -> Pixels:
    """What the model sees: an (H, W, C) array of bytes, whose place `placement_of` tells."""
    return _prepared(decode(image, limits, preprocessing.wanted_side), preprocessing)


def read_for_two(
    image: ImageInput,
    first: Preprocessing,
    second: Preprocessing,
    limits: ImageLimits = DEFAULT_LIMITS,
) -> Pixels:
    """What the first model sees. From the same decoding, `second_of` makes what the second does."""
    sides = first.wanted_side, second.wanted_side
    decoded = decode(image, limits, None if None in sides else max(filter(None, sides)))
    pixels = _prepared(decoded, first)
    later = SecondPixels(partial(_prepared, decoded, second), decoded.held_bytes)
    if later.held_bytes > MOST_HELD_BYTES:
        resized = later.make()
        later = SecondPixels(resized.view, resized.nbytes)
    return with_placement(pixels, placement_of(pixels), later)


def _prepared(decoded: Decoded, preprocessing: Preprocessing) -> Pixels:
    picture = preprocessing.picture(decoded)
    placement = Placement(*decoded.upright_size, preprocessing.reach(picture))
    return with_placement(preprocessing.apply(picture), placement)


def decode(
    image: ImageInput, limits: ImageLimits = DEFAULT_LIMITS, wanted_side: int | None = None
) -> Decoded:
    """Decode at full size, or with short cuts that still do justice to `wanted_side`."""
    if isinstance(image, np.ndarray):
        return _from_array(image)
    if isinstance(image, str | os.PathLike):
        image = read_file(Path(image), limits)
    if not isinstance(image, bytes | Image.Image):
        raise ImageError(
            f"Expected a path, bytes, a Pillow image or an array, not {type(image).__name__}."
        )
    kind = "image"
    try:
        if isinstance(image, Image.Image):
            return common_formats.from_pillow(image)
        limits.check_bytes(len(image))
        kind = identify(image)
        return _decode_as(kind, image, limits, wanted_side)
    except DemurError:
        raise
    except Image.DecompressionBombError as error:
        raise LimitError(f"The image is too large: {error}", code="too_many_pixels") from error
    except Exception as error:  # Decoders raise nearly anything on damaged input.
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        raise ImageError(
            f"The {kind} file is damaged or truncated ({cause}).", code="damaged_image"
        ) from error


def identify(data: bytes) -> str:
    if not data:
        raise ImageError("The file is empty.", code="empty_file")
    # First, because a DICOM preamble may hold a TIFF header.
    if data[128:132] == b"DICM":
        return "DICOM"
    if data.startswith(b"\xff\xd8\xff"):
        return "JPEG"
    if data.startswith(b"\x89PNG\r\n\x1a\n"):
        return "PNG"
    if data.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")):
        return "TIFF"
    if data.startswith(b"RIFF") and data[8:12] == b"WEBP":
        return "WebP"
    if data.startswith((b"GIF87a", b"GIF89a")):
        return "GIF"
    if data.startswith(b"BM") and data[15:18] == b"\0\0\0":
        return "BMP"
    if data[4:8] == b"ftyp":
        brands = data[8 : min(int.from_bytes(data[:4]), 256)]
        if b"avif" in brands or b"avis" in brands:
            return "AVIF"
        if brands.startswith(HEIC_BRANDS):
            return "HEIC"
    kind = netpbm_kind(data)
    if kind:
        return kind
    if BARE_DICOM.match(data):
        return "DICOM"
    raise ImageError(f"The file is not an image in {FORMATS} format.", code="not_an_image")


def _decode_as(kind: str, data: bytes, limits: ImageLimits, wanted_side: int | None) -> Decoded:
    if kind == "JPEG":
        return decode_jpeg(data, limits, wanted_side)
    if kind == "PNG":
        return common_formats.decode_png(data, limits)
    if kind == "HEIC":
        return common_formats.decode_heic(data, limits)
    if kind in ("PPM", "PGM", "PBM"):
        return decode_netpbm(data, limits)
    if kind == "DICOM":
        if not importlib.util.find_spec("pydicom"):
            raise missing_extra("DICOM", "dicom")
        from demur.images.dicom import decode_dicom

        return decode_dicom(data, limits)
    if kind == "TIFF":
        from demur.images.tiff import decode_tiff  # tifffile is slow to import

        return decode_tiff(data, limits)
    return common_formats.decode_still(STILL_OPENERS[kind], data, limits)


def read_file(path: Path, limits: ImageLimits) -> bytes:
    try:
        limits.check_bytes(path.stat().st_size)
        if not path.is_file():
            raise ImageError("It is not a regular file.", code="unreadable_file")
        return path.read_bytes()
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ImageError(f"The file cannot be read: {cause}.", code="unreadable_file") from error


def _from_array(array: NDArray[Any]) -> Decoded:
    if array.size == 0:
        raise ImageError("The array holds no pixels.", code="empty_file")
    deep = DeepPixels.from_array(array)
    if array.dtype != np.uint8:
        return Decoded(deep)
    return Decoded(Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array))


class FileType(NamedTuple):
    suffix: str
    media_type: str


_IRREGULAR = {
    "JPEG": FileType(".jpg", "image/jpeg"),
    "DICOM": FileType(".dcm", "application/dicom"),
    "PPM": FileType(".ppm", "image/x-portable-pixmap"),
    "PGM": FileType(".pgm", "image/x-portable-graymap"),
    "PBM": FileType(".pbm", "image/x-portable-bitmap"),
}


def file_type(image: bytes) -> FileType:
    """Return a suffix and media type by the file's bytes, whatever name it came with."""
    kind = identify(image)
    return _IRREGULAR.get(kind) or FileType(f".{kind.lower()}", f"image/{kind.lower()}")
