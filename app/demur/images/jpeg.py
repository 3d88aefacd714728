"""JPEG, reduced while it is decoded."""

import io
from dataclasses import replace

from PIL.JpegImagePlugin import JpegImageFile

from demur.images import jpeg_stream
from demur.images.common_formats import from_pillow
from demur.images.decoded import Decoded
from demur.images.limits import ImageLimits

# The decoder may reduce a picture only while this many pixels remain for each one wanted.
OVERSAMPLING = 4


def decode_jpeg(data: bytes, limits: ImageLimits, wanted_side: int | None) -> Decoded:
    """Read the first picture: those that phones append are previews and depth or gain maps."""
    header = jpeg_stream.read_header(data)
    if header.several_scans:
        limits.check_pixels(header.width, header.height, other_bytes=len(data))
    if header.frame in jpeg_stream.LOSSLESS_FRAMES:
        wanted_side = None  # libjpeg cannot reduce these.
    try:
        return _decode(data, limits, wanted_side)
    except OSError:
        if jpeg_stream.has_end_marker(data):
            raise
    return _decode(jpeg_stream.with_end_marker(data, header), limits, wanted_side)


def _decode(data: bytes, limits: ImageLimits, wanted_side: int | None) -> Decoded:
    image = JpegImageFile(io.BytesIO(data))
    draft = image.draft(None, (wanted_side * OVERSAMPLING,) * 2) if wanted_side else None
    limits.check_pixels(*image.size, other_bytes=len(data))
    return replace(from_pillow(image), exact_size=draft[1][2:] if draft else None)
