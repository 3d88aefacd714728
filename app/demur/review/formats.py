"""What to call a stored file, going by its bytes and never by the name that it came with."""

from typing import NamedTuple

from demur.images.reader import identify


class Format(NamedTuple):
    suffix: str
    media_type: str


_IRREGULAR = {"JPEG": Format(".jpg", "image/jpeg"), "DICOM": Format(".dcm", "application/dicom")}


def of(image: bytes) -> Format:
    kind = identify(image)
    return _IRREGULAR.get(kind) or Format(f".{kind.lower()}", f"image/{kind.lower()}")
