"""Turning a path, bytes, a Pillow image or an array into a file to upload."""

import io
import os
import stat
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags

from demur.core.errors import ImageError
from demur.images import ImageInput, decode
from demur.images.decoded import DeepPixels


@dataclass(frozen=True)
class File:
    name: str
    content: bytes


def as_file(image: ImageInput) -> File:
    if isinstance(image, bytes):
        return File("image", image)
    if isinstance(image, str | os.PathLike):
        return _read(Path(image))
    # TIFF and PNG are lossless, so the service sees the pixels that a local model would.
    decoded, buffer = decode(image), io.BytesIO()
    if isinstance(decoded.content, DeepPixels):
        import tifffile  # slow to import

        array = np.asarray(image)
        array = array[..., 0] if array.shape[2:] == (1,) else array
        channels = 1 if array.ndim == 2 else array.shape[2]
        tifffile.imwrite(
            buffer,
            array,
            photometric="rgb" if channels > 2 else "minisblack",
            planarconfig="contig" if channels > 1 else None,
            extrasamples=("unassalpha",) if channels in (2, 4) else None,
            extratags=[(ExifTags.Base.Orientation, "H", 1, decoded.orientation, True)],
        )
        return File("image.tiff", buffer.getvalue())
    picture = decoded.picture(None).image
    picture.save(buffer, "PNG", compress_level=1, icc_profile=None)
    return File("image.png", buffer.getvalue())


def _read(path: Path) -> File:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise ImageError("It is not a regular file.", code="unreadable_file")
        return File(path.name.encode(errors="backslashreplace").decode(), path.read_bytes())
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ImageError(f"The file cannot be read: {cause}.", code="unreadable_file") from error
