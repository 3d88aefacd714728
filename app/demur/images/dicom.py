"""Single-frame DICOM, shown as a viewer would: rescaled, windowed, and with white as bright."""

import io
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from demur.errors import ImageError
from demur.images.decoded import Decoded, DeepPixels, IntensityRange, to_bytes
from demur.images.limits import DEEP_SAMPLE_BYTES, ImageLimits, check_one_frame, missing_extra

if TYPE_CHECKING:
    from pydicom import Dataset


def decode_dicom(data: bytes, limits: ImageLimits) -> Decoded:
    try:
        from pydicom import dcmread, pixels
    except ImportError:
        raise missing_extra("DICOM", "dicom") from None

    dataset = dcmread(io.BytesIO(data))
    if "Rows" not in dataset or "Columns" not in dataset:
        raise ImageError("The DICOM file holds no image.")
    check_one_frame(int(dataset.get("NumberOfFrames") or 1), "DICOM")
    limits.check_pixels(dataset.Columns, dataset.Rows, 2 * DEEP_SAMPLE_BYTES)
    syntax = dataset.file_meta.TransferSyntaxUID
    if not pixels.get_decoder(syntax).is_available:
        raise ImageError(
            f"There is no installed decoder for this DICOM file's compression, {syntax.name}; "
            "install pylibjpeg[all] beside Demur.",
            code="missing_extra",
        )
    stored = dataset.pixel_array
    stored_range = (0.0, 2.0 ** dataset.get("BitsStored", 8) - 1)

    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        colours = pixels.apply_color_lut(stored, dataset)
        return Decoded(Image.fromarray(to_bytes(colours, (0, np.iinfo(colours.dtype).max))))
    if stored.ndim == 3:
        return Decoded(Image.fromarray(to_bytes(stored, stored_range)))

    values = pixels.apply_modality_lut(stored, dataset)
    inverted = dataset.PhotometricInterpretation == "MONOCHROME1"
    if windowed := _apply_window(values, dataset):
        shown = to_bytes(*windowed)
    elif stored.dtype == np.uint8:
        shown = to_bytes(stored, stored_range)
    else:
        own_range = (float(values.min()), float(values.max()))
        return Decoded(DeepPixels(values[..., None], None, inverted, own_range))
    return Decoded(Image.fromarray(255 - shown if inverted else shown))


def _apply_window(
    values: NDArray[Any], dataset: "Dataset"
) -> tuple[NDArray[Any], IntensityRange] | None:
    """The file's first lookup table or window, and the range of what it puts out."""
    from pydicom import pixels

    if dataset.get("VOILUTSequence"):
        bits = dataset.VOILUTSequence[0].LUTDescriptor[2]
        return pixels.apply_voi(np.rint(values).astype(np.int64), dataset), (0, 2**bits - 1)
    if dataset.get("WindowCenter") is None or not dataset.get("WindowWidth"):
        return None
    with np.errstate(over="ignore"):
        ends = pixels.apply_windowing(np.array([-1e12, 1e12]), dataset)
        return pixels.apply_windowing(values, dataset), (float(ends[0]), float(ends[1]))
