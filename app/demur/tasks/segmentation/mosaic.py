"""Summing up the draws of an image's tiles, and putting its mask and maps together from them.

A network answers on a grid that may be coarser than its tile. Draws are folded on that grid, and
only their mean and their scores are enlarged.
"""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from demur.core.arrays import Flags, Floats, Indices
from demur.core.decision import Summary
from demur.core.policy import SIX_SCORES, ScoreName
from demur.images import Pixels
from demur.images.decoded import Box
from demur.images.preprocessing import Tile
from demur.tasks.classification.scores import SCORES, ClassTotals
from demur.tasks.segmentation.dice import MaskSums
from demur.tasks.totals import ClassSums

# The most probabilities that are enlarged at once.
BAND_VALUES = 2**20
LEAST_PROBABILITY = 1e-30
PIXEL_SCORES = {name: SCORES[name] for name in SIX_SCORES}


class _PixelTotals(ClassTotals):
    def count_votes(self, draws: Floats) -> Indices:
        winners = likeliest(draws.transpose(2, 1, 0))
        return np.array([(winners == number).sum(axis=0) for number in range(draws.shape[2])]).T


class TileTotals:
    """Sums over the (1, t, K, h, w) draws of one tile, whose first draws set the grid."""

    def __init__(self) -> None:
        self.counts = np.zeros(1, dtype=np.int64)

    def add(self, images: Indices, draws: Floats) -> None:
        _, added, classes, *grid = draws.shape
        self._count(added, classes, grid)
        self._pixels.add(slice(None), draws.reshape(added, classes, -1).transpose(2, 0, 1))

    def merge(self, images: Indices, sums: ClassSums) -> None:
        _, classes, *grid = sums.mean.shape
        self._count(sums.count, classes, grid)
        mean, squared_deviations, votes = (
            each.reshape(classes, -1).T for each in (sums.mean, sums.squared_deviations, sums.votes)
        )
        by_pixel = ClassSums(sums.count, mean, squared_deviations, votes, sums.entropies.ravel())
        self._pixels.merge(slice(None), by_pixel)

    def _count(self, added: int, classes: int, grid: list[int]) -> None:
        if not self.counts.any():
            self._grid, self._pixels = grid, _PixelTotals(math.prod(grid), classes, order="F")
        self.counts += added

    def summary(self) -> Summary:
        mean = self._pixels.mean.T.reshape(-1, *self._grid)
        scores = self._pixels.score(PIXEL_SCORES)
        on_grid = {name: values.reshape(1, *self._grid) for name, values in scores.items()}
        return Summary(likeliest(mean)[None], mean[None], on_grid)


class Mosaic:
    def __init__(
        self, height: int, width: int, counted: Flags, whites: Mapping[ScoreName, float]
    ) -> None:
        """`whites` names the maps to keep, each with the score that white stands for."""
        self.mask: Pixels = np.zeros((height, width), np.uint8)
        self.maps: dict[ScoreName, Pixels] = {name: np.zeros_like(self.mask) for name in whites}
        self.means = dict.fromkeys(SIX_SCORES, 0.0)
        self.sums = MaskSums(counted)
        self._whites = whites

    def add(self, tile: Tile, mean: Floats, scores: Mapping[ScoreName, Floats]) -> None:
        """`mean` is (K, h, w) and each score (h, w), on the network's grid for the whole tile."""
        grid, core = mean.shape[1:], self.mask[tile.rows, tile.columns]
        height, width = core.shape
        box = _on_grid(tile, grid, 0, height, width)
        down, across = _shares(box[1], box[3], grid[0]), _shares(box[0], box[2], grid[1])
        for name in SIX_SCORES:
            in_core = np.einsum("y,yx,x->", down, scores[name], across)
            self.means[name] += float(in_core) * core.size / self.mask.size
        for name, white in self._whites.items():
            grey = np.rint(np.nan_to_num(scores[name] / white, nan=1).clip(0, 1) * 255)
            whole = _enlarge(grey.astype(np.uint8), height, width, box)
            self.maps[name][tile.rows, tile.columns] = whole

        # Logarithms are enlarged, as a network's logits are in training, which keeps edges sharp.
        logs = np.log(np.maximum(mean, LEAST_PROBABILITY)).astype(np.float32, order="C")
        rows = max(1, BAND_VALUES // (len(mean) * width))
        for start in range(0, height, rows):
            band = core[start : start + rows]
            box = _on_grid(tile, grid, start, len(band), width)
            probabilities = np.exp([_enlarge(plane, len(band), width, box) for plane in logs])
            probabilities /= probabilities.sum(axis=0)
            band[:] = likeliest(probabilities)
            self.sums.add(probabilities, band)


def likeliest(probabilities: Floats) -> Pixels:
    """`argmax` over the first axis, for which NumPy's own is many times slower."""
    best, numbers = probabilities[0], np.zeros(probabilities.shape[1:], np.uint8)
    for number, plane in enumerate(probabilities[1:], start=1):
        numbers = np.maximum(numbers, (plane > best) * np.uint8(number))
        best = np.maximum(best, plane)
    return numbers


def _on_grid(tile: Tile, grid: tuple[int, ...], start: int, height: int, width: int) -> Box:
    """Where some rows of the tile's core lie on the grid."""
    rows, columns, _ = tile.pixels.shape
    left, right = (x * grid[1] / columns for x in (tile.left, tile.left + width))
    top, bottom = (y * grid[0] / rows for y in (tile.top + start, tile.top + start + height))
    return left, top, right, bottom


def _shares(start: float, stop: float, cells: int) -> Floats:
    """The share of a span that lies in each cell."""
    return np.diff(np.arange(cells + 1.0).clip(start, stop)) / (stop - start)


def _enlarge(plane: NDArray[np.generic], height: int, width: int, box: Box) -> NDArray[np.generic]:
    return np.asarray(
        Image.fromarray(plane).resize((width, height), Image.Resampling.BILINEAR, box)
    )
