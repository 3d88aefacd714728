"""Choosing a model's input from a look at the images."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from demur.core.errors import DemurError
from demur.images import DeepPixels, IntensityRange, Preprocessing, Resize, decode
from demur_training.data.dataset import Rows, for_each_image
from demur_training.data.source import Source

IMAGES_SURVEYED = 300
IMAGES_MEASURED = 50
SMALLEST_SIDE = 8
LARGEST_DEFAULT_SIDE = 64
TILE_SIDE = 512


@dataclass(frozen=True)
class _Look:
    width: int
    height: int
    grey: bool
    # The darkest and brightest value, if the file has more than 8 bits.
    extremes: IntensityRange | None
    whole_numbers: bool


def choose_preprocessing(
    source: Source,
    size: int | None = None,
    colour: Literal["rgb", "grey"] | None = None,
    resize: Resize | None = None,
    intensity_range: IntensityRange | None = None,
) -> Preprocessing:
    """Fill in whatever was not given."""
    looks = _look_at(source, IMAGES_SURVEYED)
    if intensity_range is None and any(look.extremes for look in looks):
        # One bright image outside the sample would be clipped for good.
        intensity_range = _range_of(_look_at(source, len(source)))
    side = int(np.median([max(look.width, look.height) for look in looks] or [SMALLEST_SIDE]))
    colour = colour or ("grey" if all(look.grey for look in looks) else "rgb")
    if source.keeps_sizes:
        return Preprocessing(
            width=size or TILE_SIDE,
            height=size or TILE_SIDE,
            colour=colour,
            intensity_range=intensity_range,
            tile_margin=usual_margin(size or TILE_SIDE),
        )
    side = size or min(max(side, SMALLEST_SIDE), LARGEST_DEFAULT_SIDE)
    # Cropping could cut away the very defect, so it is chosen only where it cuts nothing.
    shapes = [math.log(look.width / look.height) for look in looks] or [0]
    if max(map(abs, shapes)) < 0.05:
        usual_resize: Resize = "crop"
    else:
        usual_resize = "stretch" if max(shapes) - min(shapes) < 0.1 else "pad"
    return Preprocessing(
        width=side,
        height=side,
        colour=colour,
        resize=resize or usual_resize,
        intensity_range=intensity_range,
    )


def usual_margin(tile_side: int) -> int:
    """About an eighth of the tile, and a multiple of 16 so that two of them are a whole step."""
    return min((tile_side + 64) // 128 * 16, 64)


def file_sizes(source: Source) -> tuple[list[tuple[int, int]], int]:
    """The width and height of each readable image in a sample, and the sample's size."""

    def measure(row: int) -> tuple[int, int]:
        return decode(source.fetch(row)).picture(None).image.size

    rows = _spread(source, IMAGES_MEASURED)
    found = for_each_image(source, rows, measure, "Measuring images")
    return [size for size in found if not isinstance(size, DemurError)], len(rows)


def usual_side(source: Source) -> int:
    """The longer side of a typical file."""
    return int(np.median([max(size) for size in file_sizes(source)[0]] or [SMALLEST_SIDE]))


def _spread(source: Source, most: int) -> Rows:
    return np.unique(np.linspace(0, len(source) - 1, min(most, len(source))).astype(np.int64))


def _look_at(source: Source, most: int) -> list[_Look]:
    def look(row: int) -> _Look:
        decoded = decode(source.fetch(row), wanted_side=LARGEST_DEFAULT_SIDE)
        image = decoded.picture(None).image
        thumbnail = np.asarray(image.convert("RGB").resize((16, 16)), dtype=np.int16)
        grey = bool(np.ptp(thumbnail, axis=2).max() <= 1)
        if not isinstance(decoded.content, DeepPixels):
            return _Look(*image.size, grey, None, True)
        content = decoded.content
        return _Look(*image.size, grey, content.extremes(), content.values.dtype.kind != "f")

    looks = for_each_image(source, _spread(source, most), look, "Looking at the images")
    return [found for found in looks if not isinstance(found, DemurError)]


def _range_of(looks: list[_Look]) -> IntensityRange | None:
    low = min(look.extremes[0] for look in looks if look.extremes)
    high = max(look.extremes[1] for look in looks if look.extremes)
    if low >= 0 and all(look.whole_numbers for look in looks):
        return 0, 2 ** max(int(high).bit_length(), 8) - 1
    if low >= 0 and high <= 1:
        return 0, 1
    return (low, high) if high > low else None
