"""A mask file or a drawing as one whole number a pixel: a level, a palette index or a colour."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pycocotools import mask as coco_masks
from scipy.ndimage import binary_erosion

from demur.core.errors import DataError, ImageError
from demur.images import ORIENTATIONS, DeepPixels, ImageInput, decode
from demur_training.data.outlines import Drawing, Runs, Shape

# A colour is this plus 0xRRGGBB. A grey one is its level, so grey and RGB files can be mixed.
COLOUR = 1 << 32
MOST_COLOURS = 1_024


class Drawn(NamedTuple):
    """A mask's (H, W) values, upright if the file says how to turn it."""

    values: NDArray[Any]
    says_orientation: bool = False


class Contents(NamedTuple):
    """The values that one file holds."""

    values: tuple[int, ...]
    # The colour of each, if they are indices into a palette.
    colours: tuple[int, ...] = ()
    # The share of the pixels in areas of middling grey that are too wide to be blurred edges.
    midtones: float = 0


def colour_value(red: int, green: int, blue: int) -> int:
    return red if red == green == blue else COLOUR | red << 16 | green << 8 | blue


def value_text(value: int) -> str:
    return f"#{value - COLOUR:06x}" if value >= COLOUR else str(value)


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
    found = values_in(values)
    if len(found) > MOST_COLOURS and found[-1] >= COLOUR:
        raise ImageError(
            f"It holds {len(found):,} different colours, so it is a photograph, or was smoothed or "
            "saved as JPEG."
        )
    colours = () if palette is None else tuple(palette[list(found)].tolist())
    midtones = (values > 47) & (values < 208)
    wide = binary_erosion(midtones, iterations=2).mean() if len(found) > 2 and midtones.any() else 0
    return Contents(found, colours, wide)


def values_in(values: NDArray[Any]) -> tuple[int, ...]:
    if values.dtype != np.uint8:
        return tuple(np.unique(values).tolist())
    return tuple(np.flatnonzero(Image.fromarray(values).histogram()).tolist())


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


def paint(drawing: Drawing, numbers: Mapping[str, int], width: int, height: int) -> Drawn:
    """Where objects overlap, the smaller is on top, so that none is hidden."""
    scale = (1, 1) if drawing.size else (width, height)
    objects = [(_runs_of(s, scale, width, height), numbers[s.label]) for s in drawing.shapes]
    values = np.zeros(width * height, dtype=np.int16)
    for runs, number in sorted(objects, key=lambda each: -sum(each[0][1::2])):
        values[np.repeat(np.arange(len(runs)) % 2 == 1, runs)] = number
    return Drawn(values.reshape(width, height).T)


def _runs_of(shape: Shape, scale: tuple[int, int], width: int, height: int) -> list[int]:
    outline = shape.outline
    if isinstance(outline, str):
        raise DataError(f"Its '{shape.label}' is a {outline}, and only polygons are read.")
    if isinstance(outline, Runs):
        if outline.size != (height, width):
            raise DataError(
                f"It has a mask of {outline.size[1]} by {outline.size[0]}, not its own."
            )
        runs = outline.counts
        runs = _unpacked(runs.encode()) if isinstance(runs, str) else runs
    else:
        if any(len(corners) < 6 or len(corners) % 2 for corners in outline):
            raise DataError("It has a polygon that is not three or more pairs of numbers.")
        polygons = [(np.reshape(corners, (-1, 2)) * scale).ravel() for corners in outline]
        # The library walks along every edge, so a far corner would exhaust the memory.
        if max(np.abs(corners).max() for corners in polygons) > 10 * max(width, height):
            raise DataError("It has a polygon far outside the image.")
        parts = coco_masks.frPyObjects([corners.tolist() for corners in polygons], height, width)
        runs = _unpacked(coco_masks.merge(parts)["counts"])
    if sum(runs) != width * height or min(runs) < 0:
        raise DataError("The run lengths of one of its annotations do not add up to its pixels.")
    return runs


def _unpacked(text: bytes) -> list[int]:
    """Five bits a character. The library's own decoder accepts runs that leave pixels unset."""
    runs: list[int] = []
    number = shift = 0
    for code in text:
        number |= (code - 48 & 31) << shift
        shift = min(shift + 5, 64)
        if not code - 48 & 32:
            number -= (1 << shift) * bool(code - 48 & 16)
            runs.append(number + runs[-2] if len(runs) > 2 else number)
            number = shift = 0
    return runs
