"""Masks and maps as text: a grey PNG in base64. In a mask, each pixel is a class's number."""

import base64
import io

import numpy as np
from PIL import Image, PngImagePlugin

from demur.images.preprocessing import Pixels

# In a true mask, a pixel that does not count. So a model has at most 255 classes.
IGNORED = 255
# Pascal VOC's colours, which many tools know. A number's bits go to red, green and blue in turn.
PALETTE = [
    sum((number >> (3 * place + channel) & 1) << (7 - place) for place in range(3))
    for number in range(256)
    for channel in range(3)
]
IGNORED_COLOUR = PALETTE[3 * IGNORED :]


def encode_mask(mask: Pixels) -> str:
    """From (H, W) bytes."""
    from imagecodecs import PNG, png_encode

    # Pillow tries every filter on every row, which takes twice as long and saves nothing here.
    png = png_encode(np.ascontiguousarray(mask, np.uint8), level=1, filter=PNG.FILTER.UP)
    return base64.b64encode(png).decode()


def colour_mask(text: str) -> str:
    """The same class numbers with a palette, since as greys they all look black."""
    image, file = Image.fromarray(decode_mask(text)), io.BytesIO()
    image.putpalette(PALETTE)
    image.save(file, "PNG", compress_level=1)
    return base64.b64encode(file.getvalue()).decode()


def decode_mask(text: str) -> Pixels:
    """The inverse of `encode_mask`. It applies no limits, so it is not for uploads."""
    return np.asarray(PngImagePlugin.PngImageFile(io.BytesIO(base64.b64decode(text))))
