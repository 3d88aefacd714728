"""JPEG, reduced while it is decoded, and what the markers of a JPEG or JPEG-LS stream say."""

import io
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace

import simplejpeg
from PIL.JpegImagePlugin import JpegImageFile

from demur.images.common_formats import from_pillow
from demur.images.decoded import Decoded
from demur.images.limits import ImageLimits

# The decoder may reduce a picture only while this many pixels remain for each one wanted.
OVERSAMPLING = 4

# Inside a scan, FF is followed only by a stuffed zero or a restart number.
MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")
END, SCAN, ADOBE = 0xD9, 0xDA, 0xEE
FRAMES = {*range(0xC0, 0xD0), 0xF7} - {0xC4, 0xC8, 0xCC}
PROGRESSIVE_FRAMES = {0xC2, 0xCA}
LOSSLESS_FRAMES = {0xC3, 0xCB}
HUFFMAN_DCT_FRAMES = {0xC0, 0xC1, 0xC2}
COEFFICIENTS = 64
# An ordinary file has a few dozen. Walking millions would take minutes.
MOST_SEGMENTS = 100_000


@dataclass(frozen=True)
class Header:
    frame: int
    width: int
    height: int
    components: int
    # Such a stream's decoder holds every coefficient of the full image, reduced or not.
    several_scans: bool
    # Adobe's marker says so, which counts for more than what a container says.
    declares_ycbcr: bool


def decode_jpeg(data: bytes, limits: ImageLimits, wanted_side: int | None) -> Decoded:
    """Read the first picture: those that phones append are previews and depth or gain maps."""
    header = read_header(data)
    if header.several_scans:
        limits.check_pixels(header.width, header.height, other_bytes=len(data))
    if header.frame in LOSSLESS_FRAMES:
        wanted_side = None  # libjpeg cannot reduce these.
    try:
        return _decode(data, limits, wanted_side)
    except OSError:
        if has_end_marker(data):
            raise
    return _decode(with_end_marker(data, header), limits, wanted_side)


def _decode(data: bytes, limits: ImageLimits, wanted_side: int | None) -> Decoded:
    image = JpegImageFile(io.BytesIO(data))
    full_size = image.size
    draft = image.draft(None, (wanted_side * OVERSAMPLING,) * 2) if wanted_side else None
    limits.check_pixels(*image.size, other_bytes=len(data))
    exact_size = draft[1][2:] if draft else None
    return replace(from_pillow(image), exact_size=exact_size, full_size=full_size)


def read_header(data: bytes) -> Header:
    """Read up to the first scan. Raises ValueError if the stream has none."""
    frame, declares_ycbcr = None, False
    for marker, content in _segments(data):
        if marker in FRAMES:
            frame = (marker, *struct.unpack_from(">xHHB", content))
        elif marker == ADOBE and content.startswith(b"Adobe"):
            declares_ycbcr = content[11:12] == b"\1"
        elif marker == SCAN and frame:
            kind, height, width, components = frame
            several_scans = kind in PROGRESSIVE_FRAMES or content[0] < components
            return Header(kind, width, height, components, several_scans, declares_ycbcr)
    raise ValueError("it ends before its pixels")


def has_end_marker(data: bytes) -> bool:
    return any(marker == END for marker, _ in _segments(data))


def with_end_marker(data: bytes, header: Header) -> bytes:
    """Complete a stream that lacks only its end marker. Raises ValueError if it lacks more."""
    whole = data + bytes([0xFF, END])
    if header.frame not in HUFFMAN_DCT_FRAMES or not _has_every_scan(data, header):
        raise ValueError("it ends before its last pixels")
    # libjpeg fills in what is missing, with a warning that Pillow and imagecodecs do not pass on.
    # The smallest scale still reads every bit.
    colours = "CMYK" if header.components == 4 else "GRAY"
    simplejpeg.decode_jpeg(whole, colours, min_height=1, min_width=1, strict=True)
    return whole


def _has_every_scan(data: bytes, header: Header) -> bool:
    """Whether the scans bring each coefficient of each component to its full precision."""
    finished: dict[int, set[int]] = {}
    for marker, content in _segments(data):
        if marker == SCAN:
            first, last, precision = (
                content[-3:] if header.frame in PROGRESSIVE_FRAMES else (0, COEFFICIENTS - 1, 0)
            )
            if precision & 0x0F == 0:
                for component in content[1:-3:2]:
                    finished.setdefault(component, set()).update(range(first, last + 1))
    return sum(map(len, finished.values())) == header.components * COEFFICIENTS


def _segments(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Each marker of the first picture with its content, passing over embedded thumbnails."""
    position = 0
    for _ in range(MOST_SEGMENTS):
        found = MARKER.search(data, position)
        if not found:
            return
        marker, start = found[0][1], found.end()
        if marker == END:
            yield marker, b""
            return
        position = start + int.from_bytes(data[start : start + 2])
        yield marker, data[start + 2 : position]
    raise ValueError(f"it has more than {MOST_SEGMENTS:,} segments")
