"""A stored file's suffix and media type, from its bytes and not from the name that it came with."""

from typing import NamedTuple

from demur.images.reader import identify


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
    kind = identify(image)
    return _IRREGULAR.get(kind) or FileType(f".{kind.lower()}", f"image/{kind.lower()}")
