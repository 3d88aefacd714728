"""A mask file as one whole number a pixel: a grey level, a palette index or a colour."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from demur.core.errors import ImageError
from demur.images import ORIENTATIONS, DeepPixels, ImageInput, decode

# A colour is this plus 0xRRGGBB. A grey one is its level, so grey and RGB files can be mixed.
COLOUR = 1 << 32
MOST_VALUES = 1_024


class Drawn(NamedTuple):
    """A mask's (H, W) values, upright if the file says how to turn it."""

    values: NDArray[Any]
    says_orientation: bool = False


@dataclass(frozen=True)
class Contents:
    """The values that one file holds."""

    values: tuple[int, ...]
    # The colour of each, if they are indices into a palette.
    colours: tuple[int, ...] | None
    # The share of the pixels that are neither nearly black nor nearly white.
    midtones: float


def colour_value(red: int, green: int, blue: int) -> int:
    return red if red == green == blue else COLOUR | red << 16 | green << 8 | blue


def value_text(value: int) -> str:
    return f"#{value - COLOUR:06x}" if value >= COLOUR else str(value)


def read_value(text: str) -> int | None:
    """From `11` or `#ff8000`. None if it is neither."""
    if re.fullmatch("#[0-9a-fA-F]{6}", text):
        return colour_value(*bytes.fromhex(text[1:]))
    return int(float(text)) if re.fullmatch(r"-?[0-9]{1,9}(\.0+)?", text) else None


def read_mask_file(file: ImageInput, by_colour: bool) -> Drawn:
    """With `by_colour`, a palette's colours count, and not its indices."""
    decoded = decode(file)
    values, palette = _values(decoded.content)
    if by_colour and palette is not None:
        values = palette[values]
    return Drawn(upright(values, decoded.orientation), decoded.orientation != 1)


def upright(values: NDArray[Any], orientation: int) -> NDArray[Any]:
    swap, mirror, flip = ORIENTATIONS.get(orientation, (False, False, False))
    return (values.T if swap else values)[:: -1 if flip else 1, :: -1 if mirror else 1]


def read_contents(file: ImageInput) -> Contents:
    values, palette = _values(decode(file).content)
    found, counts = values_in(values)
    if len(found) > MOST_VALUES:
        raise ImageError(
            f"It holds {len(found):,} different values, so it is a photograph, or was smoothed or "
            "saved as JPEG."
        )
    colours = None if palette is None else tuple(palette[list(found)].tolist())
    midtones = sum(count for value, count in zip(found, counts, strict=True) if 31 < value < 224)
    return Contents(found, colours, midtones / values.size)


def values_in(values: NDArray[Any]) -> tuple[tuple[int, ...], list[int]]:
    """In order, with the number of pixels that have each."""
    if values.dtype != np.uint8:
        found, counts = np.unique(values, return_counts=True)
        return tuple(found.tolist()), counts.tolist()
    levels = Image.fromarray(values).histogram()
    return tuple(level for level, count in enumerate(levels) if count), list(filter(None, levels))


def _values(content: Image.Image | DeepPixels) -> tuple[NDArray[Any], NDArray[np.int64] | None]:
    if isinstance(content, DeepPixels):
        values = content.values
        if (values != np.rint(values)).any() or (values != values[..., :1]).any():
            raise ImageError("It holds fractions or deep colours, and not class numbers.")
        return values[..., 0].astype(np.int64), None
    if content.mode == "P":
        palette = np.zeros((256, 3), dtype=np.uint8)
        given = np.reshape(content.getpalette() or [], (-1, 3))
        palette[: len(given)] = given
        return np.asarray(content), _colours(palette).astype(np.int64)
    if content.mode in ("1", "L"):
        return np.asarray(content.convert("L")), None
    planes = np.asarray(content.convert("RGBA"))
    values, alpha = _colours(planes[..., :3]), planes[..., 3]
    if alpha.min() == 255:
        return values, None
    # A layer from a paint program: what is transparent is background, whatever the brush's colour.
    return (values * (alpha > 0) if values[alpha > 0].any() else alpha), None


def _colours(planes: NDArray[np.uint8]) -> NDArray[Any]:
    red, green, blue = np.moveaxis(planes, -1, 0)
    grey = (red == green) & (green == blue)
    if grey.all():
        return np.asarray(red)
    packed = COLOUR | red.astype(np.int64) << 16 | green.astype(np.int64) << 8 | blue
    return np.asarray(np.where(grey, red, packed))
