"""Reading a mask that a person sends as the truth about an image."""

import base64
import io

import numpy as np
from numpy.typing import NDArray
from PIL import Image, PngImagePlugin

from demur.core.errors import OptionError
from demur.images import Pixels
from demur.images.masks import IGNORED, IGNORED_COLOUR


def read_true_mask(text: str, answer: str, classes: int) -> Pixels:
    """From a base64 PNG, which must be of the size of `answer`, the model's mask."""
    width, height = mask_size(answer)
    try:
        image = _opened(text)
        # From the header, so that nothing larger than the case's own image is ever decoded.
        if image.size != (width, height):
            raise _invalid(
                f"The mask is {image.width} by {image.height} pixels, "
                f"but the image is {width} by {height}."
            )
        values = np.asarray(image)
    except (OSError, SyntaxError, ValueError) as error:
        raise _invalid(f"The mask cannot be read as a PNG: {error}.") from error
    mask = values if values.ndim == 2 else _grey(values, image.has_transparency_data)
    _refuse_where((mask >= classes) & (mask != IGNORED), mask, _known_values(classes))
    mask = mask.astype(np.uint8)
    # Most tools write two classes as black and white.
    if classes == 2 and not (mask == 1).any() and not _colours_ignored_pixels(image):
        mask[mask == IGNORED] = 1
    if (mask == IGNORED).all():
        raise _invalid(f"Every pixel of the mask is {IGNORED}, so none would count.")
    return mask


def mask_size(text: str) -> tuple[int, int]:
    """Its width and height, without decoding it."""
    return _opened(text).size


def _opened(text: str) -> Image.Image:
    return PngImagePlugin.PngImageFile(io.BytesIO(base64.b64decode(text)))


def _grey(values: Pixels, may_be_transparent: bool) -> Pixels:
    """A browser's canvas, like many editors, writes grey as opaque colour."""
    if may_be_transparent and values.shape[2] in (2, 4):
        _refuse_where(values[..., -1] != 255, values, "it may not be transparent")
    if values.shape[2] > 2:
        red, green, blue = values[..., 0], values[..., 1], values[..., 2]
        ignored = _has_ignored_colour(values)
        coloured = ((red != green) | (red != blue)) & ~ignored
        _refuse_where(coloured, values, "it must be grey, or have a palette in class order")
        return np.where(ignored, IGNORED, red)
    return values[..., 0]


def _colours_ignored_pixels(image: Image.Image) -> bool:
    """Whether it gives them their own colour, and so cannot be meant as black and white."""
    if image.mode == "P":
        return (image.getpalette() or [])[3 * IGNORED :] == IGNORED_COLOUR
    return image.mode in ("RGB", "RGBA") and bool(_has_ignored_colour(np.asarray(image)).any())


def _has_ignored_colour(values: Pixels) -> NDArray[np.bool_]:
    return np.asarray((values[..., :3] == IGNORED_COLOUR).all(axis=2))


def _known_values(classes: int) -> str:
    return f"the classes are 0 to {classes - 1}, and {IGNORED} marks a pixel that does not count"


def _refuse_where(bad: NDArray[np.bool_], values: NDArray[np.generic], rule: str) -> None:
    if bad.any():
        y, x = np.unravel_index(bad.argmax(), bad.shape)
        raise _invalid(f"The mask has the value {values[y, x].tolist()} at x={x}, y={y}; {rule}.")


def _invalid(message: str) -> OptionError:
    return OptionError(message, code="invalid_mask")
