"""Pictures for a person to look at."""

import base64
import io
from dataclasses import dataclass, replace
from typing import Literal

from PIL import Image

from demur.images.decoded import Decoded, DeepPixels, IntensityRange, Picture
from demur.images.limits import ImageLimits
from demur.images.preprocessing import Pixels, resample, scaled_size
from demur.images.reader import DEFAULT_LIMITS, ImageInput, decode


def read_preview(
    image: ImageInput,
    longest_side: int,
    intensity_range: IntensityRange | None = None,
    limits: ImageLimits = DEFAULT_LIMITS,
) -> Image.Image:
    """The whole picture for a person to look at, never enlarged."""
    picture = decode_for_preview(image, longest_side, limits).picture(intensity_range)
    return reduced(picture, longest_side)


@dataclass(frozen=True)
class Windowed:
    """A preview whose black and white the viewer chose, for images of more than 8 bits."""

    image: Image.Image
    # The image's lowest and highest value, and the two that are shown as its ends of grey.
    # Both are None for an image of 8 bits, which is always shown as it is.
    values: IntensityRange | None = None
    window: IntensityRange | None = None


def read_windowed(
    data: bytes,
    longest_side: int,
    recorded: IntensityRange | None,
    window: IntensityRange | None,
    limits: ImageLimits,
) -> Windowed:
    """Without `window`, the greys are those that a model with the `recorded` range sees."""
    decoded = decode_for_preview(data, longest_side, limits)
    deep = decoded.content if isinstance(decoded.content, DeepPixels) else decoded.before_window
    if deep is None:
        return Windowed(reduced(decoded.picture(recorded), longest_side))
    if window:
        decoded = replace(decoded, content=deep.between(window))
    elif deep is decoded.content:
        window = deep.range_for(recorded)
    image = reduced(decoded.picture(recorded), longest_side)
    return Windowed(image, deep.extremes(), window or decoded.own_window or deep.extremes())


def data_url(pixels: Pixels, kind: Literal["PNG", "JPEG"] = "PNG") -> str:
    buffer = io.BytesIO()
    plain = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
    Image.fromarray(plain).save(buffer, kind, quality=88)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def decode_for_preview(image: ImageInput, longest_side: int, limits: ImageLimits) -> Decoded:
    return decode(image, limits, -(-longest_side // 4))


def reduced(picture: Picture, longest_side: int) -> Image.Image:
    scale = min(1, longest_side / max(picture.image.size))
    preview = resample(picture.image, scaled_size(picture.box, scale), picture.box)
    preview.info = {}
    return preview
