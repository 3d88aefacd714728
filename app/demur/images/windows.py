"""A preview whose black and white the viewer chooses, for images of more than 8 bits."""

from dataclasses import dataclass, replace

from PIL import Image

from demur.images.decoded import DeepPixels, IntensityRange
from demur.images.limits import ImageLimits
from demur.images.reader import decode_for_preview, reduced


@dataclass(frozen=True)
class Windowed:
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
