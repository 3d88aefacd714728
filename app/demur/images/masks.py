"""Masks and maps as text: a grey PNG in base64. In a mask, each pixel is a class's number."""

import base64
import io

import numpy as np
from PIL import Image, PngImagePlugin

from demur.images.preprocessing import Pixels

# In a true mask, a pixel that does not count. So a model has at most 255 classes.
IGNORED = 255


def encode_mask(mask: Pixels) -> str:
    """From (H, W) bytes."""
    buffer = io.BytesIO()
    Image.fromarray(mask).save(buffer, "PNG", compress_level=1)
    return base64.b64encode(buffer.getvalue()).decode()


def decode_mask(text: str) -> Pixels:
    """The inverse of `encode_mask`. It applies no limits, so it is not for uploads."""
    return np.asarray(PngImagePlugin.PngImageFile(io.BytesIO(base64.b64decode(text))))
