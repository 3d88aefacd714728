"""Every kind of JPEG in DICOM. This module is a pydicom plugin that decodes with imagecodecs."""

import struct
from typing import Any

import imagecodecs
from numpy.typing import NDArray
from pydicom import Dataset, encaps, pixels, uid
from pydicom.pixels.decoders.base import DecodeRunner

from demur.core.errors import ImageError
from demur.images import jpeg
from demur.images.limits import check_one_frame

PLUGIN = "demur"
JPEG_2000 = (
    uid.JPEG2000Lossless,
    uid.JPEG2000,
    uid.HTJ2KLossless,
    uid.HTJ2KLosslessRPCL,
    uid.HTJ2K,
)
SYNTAXES = (*uid.JPEGTransferSyntaxes, *uid.JPEGLSTransferSyntaxes, *JPEG_2000)
# Progressive JPEG, which the standard has retired and pydicom has no decoder for.
RETIRED = ("1.2.840.10008.1.2.4.53", "1.2.840.10008.1.2.4.55")
JPEG_2000_START = b"\xff\x4f\xff\x51"


def decompress(dataset: Dataset) -> NDArray[Any]:
    """The stored values of a dataset's one frame, with colour as RGB."""
    syntax = dataset.file_meta.TransferSyntaxUID
    if syntax in RETIRED:
        syntax = dataset.file_meta.TransferSyntaxUID = uid.JPEGExtended12Bit
    if syntax not in SYNTAXES:
        raise ImageError(f"The DICOM file's compression, {syntax.name}, is not supported.")
    frames = encaps.generate_frames(dataset.PixelData, number_of_frames=1)
    _check_size(next(frames), dataset)
    check_one_frame(2 if next(frames, None) else 1, "DICOM")
    options = pixels.as_pixel_options(dataset, extended_offsets=None)
    decoder = pixels.get_decoder(syntax)
    return decoder.as_array(dataset, index=0, decoding_plugin=PLUGIN, **options)[0]


def _check_size(frame: bytes, dataset: Dataset) -> None:
    """The limits saw the dataset's size, but a decoder goes by the one in the stream."""
    syntax = dataset.file_meta.TransferSyntaxUID
    if syntax in JPEG_2000:
        right, bottom, left, top, components = struct.unpack_from(
            ">8x4I16xH", frame, frame.index(JPEG_2000_START)
        )
        samples = (right - left) * (bottom - top) * components
    else:
        header = jpeg.read_header(frame)
        samples = header.width * header.height * header.components
    if samples > dataset.Rows * dataset.Columns * min(dataset.SamplesPerPixel, 4):
        raise ValueError("its compressed picture is larger than its header says")


def is_available(syntax: str) -> bool:
    """Asked by pydicom of every plugin."""
    return syntax in SYNTAXES


def decode_frame(frame: bytes, runner: DecodeRunner) -> bytes:
    """Called by pydicom, which then shapes the samples, corrects their sign and converts YBR."""
    syntax = runner.transfer_syntax
    if syntax in JPEG_2000:
        values = imagecodecs.jpeg2k_decode(frame, planar=False)
    elif syntax in uid.JPEGLSTransferSyntaxes:
        values = imagecodecs.jpegls_decode(frame)
    else:
        values = _from_jpeg(frame, runner)
    runner.set_option("planar_configuration", 0)
    return values.astype(runner.pixel_dtype, copy=False).tobytes()


def _from_jpeg(frame: bytes, runner: DecodeRunner) -> NDArray[Any]:
    header = jpeg.read_header(frame)
    if not jpeg.has_end_marker(frame):
        # DICOM pads to an even length with a zero, but one after FF belongs to the stream.
        unpadded = frame if frame.endswith(b"\xff\0") else frame.removesuffix(b"\0")
        frame = jpeg.with_end_marker(unpadded, header)
    if header.components != 3:
        return imagecodecs.jpeg8_decode(frame)
    # Naming RGB twice leaves the samples as they are, where libjpeg would guess at their colours.
    stored = "RGB"
    is_deep_ybr = runner.bits_stored > 8 and runner.photometric_interpretation.startswith("YBR")
    if header.declares_ycbcr or is_deep_ybr:  # pydicom converts only 8 bits.
        stored = "YCbCr"
        runner.set_option("photometric_interpretation", "RGB")
    return imagecodecs.jpeg8_decode(frame, colorspace=stored, outcolorspace="RGB")


for _syntax in SYNTAXES:
    pixels.get_decoder(_syntax).add_plugin(PLUGIN, (__name__, decode_frame.__name__))
