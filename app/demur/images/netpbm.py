"""PBM, PGM and PPM, binary or as text. Pillow would cut deep colour to 8 bits, and slowly."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from demur.images.decoded import Decoded, DeepPixels, to_bytes
from demur.images.limits import DEEP_SAMPLE_BYTES, PLAIN_PIXEL_BYTES, ImageLimits, check_one_frame

KINDS = {b"P1": "PBM", b"P2": "PGM", b"P3": "PPM", b"P4": "PBM", b"P5": "PGM", b"P6": "PPM"}
_COMMENT = rb"#[^\r\n]*+"
_NUMBER = rb"(?:\s|" + _COMMENT + rb")++(\d{1,10})"
# Width, height and the value of white, which a bitmap leaves out; then one white space.
HEADER = re.compile(
    rb"P(?:[14]|([2356]))" + _NUMBER * 2 + rb"(?(1)" + _NUMBER + rb")(?:" + _COMMENT + rb")?\s"
)
LONGEST_HEADER = 2**16


def netpbm_kind(data: bytes) -> str | None:
    return KINDS[data[:2]] if HEADER.match(data, 0, LONGEST_HEADER) else None


def decode_netpbm(data: bytes, limits: ImageLimits) -> Decoded:
    header = HEADER.match(data)
    assert header, "`netpbm_kind` comes first"
    width, height, white = (int(number or 1) for number in header.groups()[1:])
    if not (width and height and 0 < white < 2**16):
        raise ValueError("its header holds an impossible size or depth")
    kind, is_text = KINDS[data[:2]], data[:2] <= b"P3"
    channels = 3 if kind == "PPM" else 1
    pixel_bytes = DEEP_SAMPLE_BYTES * channels if white != 255 or is_text else PLAIN_PIXEL_BYTES
    limits.check_pixels(width, height, pixel_bytes, (4 if is_text else 1) * len(data))

    raster, dtype = data[header.end() :], np.dtype(np.uint16 if white > 255 else np.uint8)
    if is_text:
        values = _from_text(raster, kind, white)
    else:
        row_bytes = -(-width // 8) if kind == "PBM" else width * channels * dtype.itemsize
        check_one_frame(2 if HEADER.match(raster, row_bytes * height) else 1, kind)
        if len(raster) < row_bytes * height:
            raise ValueError("it ends before its last pixels")
        values = np.frombuffer(
            raster, dtype.newbyteorder(">"), row_bytes * height // dtype.itemsize
        )
        if kind == "PBM":
            values = np.unpackbits(values.reshape(height, -1), axis=1, count=width)
    if values.size != height * width * channels:
        raise ValueError(f"it has {values.size:,} values for {width:,} by {height:,} pixels")
    values = values.astype(dtype, copy=False).reshape(height, width, channels)

    if white > 255:
        # Cameras write 65,535 whatever their depth, so only a lower value tells the range.
        return Decoded(DeepPixels(values, fallback_range=(0, white) if white < 65_535 else None))
    if white < 255:
        values = to_bytes(1 - values if kind == "PBM" else values, (0, white))
    return Decoded(Image.fromarray(values if channels == 3 else values[..., 0]))


def _from_text(raster: bytes, kind: str, white: int) -> NDArray[Any]:
    check_one_frame(2 if b"P" in raster and b"#" not in raster else 1, kind)
    if kind == "PBM":  # Its digits need no space between them.
        values = np.frombuffer(raster.translate(None, b" \t\r\n"), np.uint8) - ord("0")
    else:
        values = np.fromstring(raster.strip(), np.uint32, sep=" ")
    if values.max(initial=0) > white:
        raise ValueError(f"it holds something other than numbers from 0 to {white}")
    return values
