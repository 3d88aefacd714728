"""Masks and maps as text: a grey PNG in base64. In a mask, each pixel is a class's number."""

import base64
import io

import numpy as np
from PIL import PngImagePlugin

from demur.images.preprocessing import Pixels

# In a true mask, a pixel that does not count. So a model has at most 255 classes.
IGNORED = 255


def encode_mask(mask: Pixels) -> str:
    """From (H, W) bytes."""
    from imagecodecs import PNG, png_encode

    # Pillow tries every filter on every row, which takes twice as long and saves nothing here.
    png = png_encode(np.ascontiguousarray(mask, np.uint8), level=1, filter=PNG.FILTER.UP)
    return base64.b64encode(png).decode()


def decode_mask(text: str) -> Pixels:
    """The inverse of `encode_mask`. It applies no limits, so it is not for uploads."""
    return np.asarray(PngImagePlugin.PngImageFile(io.BytesIO(base64.b64decode(text))))
