"""Cutting an image of any size into the overlapping tiles that a segmentation network takes."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from demur.images.preprocessing import TILE_STEP, Pixels, Preprocessing


@dataclass(frozen=True)
class Tile:
    """The cores of an image's tiles cover it exactly once. The rest of a tile is context."""

    pixels: Pixels
    # The core's rows and columns in the image, and its first row and column in the tile.
    rows: slice
    columns: slice
    top: int
    left: int


def cut_tiles(image: Pixels, form: Preprocessing) -> Iterator[Tile]:
    """From (H, W, C) bytes. A tile that is too small is filled up with its mirror image."""
    margin = form.tile_margin or 0
    down = _spans(image.shape[0], form.height, margin)
    across = _spans(image.shape[1], form.width, margin)
    for (top, rows), (left, columns) in product(down, across):
        part = image[top : top + form.height, left : left + form.width]
        height, width, _ = part.shape
        if form.fixed_tiles:
            below, beside = form.height - height, form.width - width
        else:
            below, beside = -height % TILE_STEP, -width % TILE_STEP
        pixels = np.pad(part, ((0, below), (0, beside), (0, 0)), "symmetric")
        yield Tile(pixels, rows, columns, rows.start - top, columns.start - left)


def _spans(length: int, side: int, margin: int) -> list[tuple[int, slice]]:
    """Where each tile starts along one axis, and its core."""
    # A network answers alike only for shifts that are multiples of its stride.
    step = (side - 2 * margin) // TILE_STEP * TILE_STEP
    starts = range(0, max(0, length - side) + step, step)
    edges = [0, *(start + margin for start in starts[1:]), length]
    return [(start, slice(*edges[number : number + 2])) for number, start in enumerate(starts)]
