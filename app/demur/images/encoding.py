"""Pixels inside a page."""

import base64
import io
from typing import Literal

from PIL import Image

from demur.images.preprocessing import Pixels


def data_url(pixels: Pixels, kind: Literal["PNG", "JPEG"] = "PNG") -> str:
    buffer = io.BytesIO()
    plain = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
    Image.fromarray(plain).save(buffer, kind, quality=88)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(buffer.getvalue()).decode()}"
