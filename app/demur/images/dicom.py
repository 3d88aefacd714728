"""Single-frame DICOM: opening the file, within the limits, and taking out its stored values."""

import io
import math
import zlib
from contextlib import suppress
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray
from pydicom import Dataset, dcmread, filereader, pixels, uid

from demur.core.errors import ImageError, LimitError
from demur.images import dicom_codecs
from demur.images.decoded import Decoded
from demur.images.dicom_display import displayed
from demur.images.limits import ImageLimits, check_one_frame

# The peak, reached while a window is applied in 64-bit floats.
PIXEL_BYTES = 40
# No pixel takes more in a file, so a deflated one may not grow past this for each pixel allowed.
LARGEST_STORED_PIXEL = 12
# pydicom unpacks a whole RLE segment, up to 64 times as long, into a buffer with room to spare.
RLE_GROWTH = 72
# A pixel that claims to be more oblong than this is taken as square.
MOST_OBLONG = 20
# By (implicit value representations, little endian), for a file that does not name its own.
PLAIN_SYNTAXES: dict[tuple[bool | None, bool | None], uid.UID] = {
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}


def parse_dicom(
    data: bytes, limits: ImageLimits, *, only_headers: bool = False
) -> tuple[Dataset, int]:
    """Return the dataset, whatever it is of, and the memory that it holds."""
    if data[128:132] != b"DICM":
        data = bytes(128) + b"DICM" + data.removeprefix(b"DICM")
    inflated = _inflated_size(data, limits)
    held = 3 * max(len(data), inflated)
    if inflated:
        limits.check_pixels(0, 0, other_bytes=held)
    return dcmread(io.BytesIO(data), stop_before_pixels=only_headers), held


def open_dicom(data: bytes, limits: ImageLimits) -> tuple[Dataset, int]:
    """The same for a file that must hold one image."""
    dataset, held = parse_dicom(data, limits)
    if "Rows" not in dataset or "Columns" not in dataset:
        raise ImageError("The DICOM file holds no image.")
    check_one_frame(int(dataset.get("NumberOfFrames") or 1), "DICOM")
    dataset.NumberOfFrames = 1  # pydicom warns of an empty one.
    if not dataset.file_meta.get("TransferSyntaxUID"):
        dataset.file_meta.TransferSyntaxUID = PLAIN_SYNTAXES[dataset.original_encoding]
    return dataset, held


def decode_dicom(data: bytes, limits: ImageLimits) -> Decoded:
    dataset, held = open_dicom(data, limits)
    if dataset.file_meta.TransferSyntaxUID == uid.RLELossless:
        held += RLE_GROWTH * len(data)
    limits.check_pixels(dataset.Columns, dataset.Rows, PIXEL_BYTES, held)
    decoded = displayed(_stored_values(dataset), dataset)
    return replace(decoded, icc_profile=_icc_profile(dataset), pixel_aspect=_pixel_aspect(dataset))


def _icc_profile(dataset: Dataset) -> bytes | None:
    """Microscopy keeps it with the optical path."""
    for place in (dataset, *(dataset.get("OpticalPathSequence") or ())[:1]):
        if profile := place.get("ICCProfile"):
            return bytes(profile)
    return None


def _pixel_aspect(dataset: Dataset) -> float:
    """Each of these elements gives the vertical size first (PS3.3 10.7.1.3 and C.7.6.3.1.7)."""
    for name in ("PixelAspectRatio", "PixelSpacing", "ImagerPixelSpacing"):
        with suppress(TypeError, ValueError, ZeroDivisionError):
            height, width = map(float, dataset.get(name) or ())
            if 1 / MOST_OBLONG <= height / width <= MOST_OBLONG:
                return 1 if math.isclose(height, width, rel_tol=0.01) else height / width
    return 1


def _stored_values(dataset: Dataset) -> NDArray[Any]:
    """(H, W) for grey and palette images, and (H, W, 3) in RGB for the others."""
    syntax = dataset.file_meta.TransferSyntaxUID
    if syntax not in (*uid.UncompressedTransferSyntaxes, uid.RLELossless):
        return dicom_codecs.decompress(dataset)
    stored, found = pixels.get_decoder(syntax).as_array(dataset, **pixels.as_pixel_options(dataset))
    check_one_frame(int(found["number_of_frames"]), "DICOM")
    return stored


def _inflated_size(data: bytes, limits: ImageLimits) -> int:
    """What a deflated file grows to, or 0 for any other. pydicom would inflate it unchecked."""
    file = io.BytesIO(data)
    file.seek(132)
    meta = filereader.read_dataset(file, False, True, stop_when=lambda tag, *_: tag >> 16 != 2)
    if meta.get("TransferSyntaxUID") != uid.DeflatedExplicitVRLittleEndian:
        return 0
    most = (limits.megapixels * LARGEST_STORED_PIXEL + limits.megabytes) * 1e6
    inflater, size = zlib.decompressobj(-zlib.MAX_WBITS), 0
    while not inflater.eof and (piece := file.read(2**10)):
        size += len(inflater.decompress(piece))
        if size > most:
            raise LimitError(
                f"The DICOM file unpacks to more than {most / 1e6:g} MB.", code="image_too_large"
            )
    return size
