"""Where to look in an image: the patches that a trunk finds strange, or what an answer rests on.

The second is found by covering one part of the image after another, which works for any network
(Zeiler and Fergus, "Visualizing and Understanding Convolutional Networks", 2014).
"""

from collections.abc import Generator
from dataclasses import replace
from itertools import product

import numpy as np

from demur.images import Pixels, placement_of
from demur.images.heatmaps import draw_heatmap
from demur.runtime.draws.source import DrawSource
from demur.tasks.task import Reply, Task

# A trunk's optional output: (N, h, w) over its input, and higher where that is stranger.
MAP = "map"
# The image is cut into this many cells a side. A cover reaches past its cell by this share of one,
# so that a small thing on the edge of a cell is also covered whole.
CELLS = 7
OVERLAP = 0.5


def find_heatmap(
    source: DrawSource, task: Task, pixels: Pixels, reply: Reply
) -> Generator[None, None, str]:
    """Return the reply's `heatmap`. Yields before each run, where other work may have a turn."""
    placement = placement_of(pixels)
    yield
    batch = source.begin(pixels[None])
    if MAP in batch.trunk_outputs:
        return draw_heatmap(batch.trunk_outputs[MAP]()[0].astype(np.float64), placement)
    uncovered = task.to_draws(batch.plain())[0, 0]
    del batch  # It holds the device's memory, which the others need during their turns.

    left, top, right, bottom = map(round, placement.without_padding(pixels.shape))
    covers = list(product(_spans(top, bottom), _spans(left, right)))
    mean_colour = pixels[top:bottom, left:right].mean(axis=(0, 1)).round()
    moves: list[float] = []
    while len(moves) < len(covers):
        yield
        some = covers[len(moves) : len(moves) + source.batch_size]
        copies = np.stack([pixels] * len(some))
        for copy, cover in zip(copies, some, strict=True):
            copy[cover] = mean_colour
        covered = task.to_draws(source.begin(copies).plain())[:, 0]
        moves += task.moved(reply, uncovered, covered).tolist()

    seen = replace(placement, reach=tuple(np.clip(placement.reach, 0, 1)))
    return draw_heatmap(np.reshape(moves, (CELLS, CELLS)).clip(0), seen)


def _spans(start: int, stop: int) -> list[slice]:
    """What each cover takes of one axis."""
    cells = np.arange(CELLS)[:, None] + [-OVERLAP, 1 + OVERLAP]
    edges = start + cells.clip(0, CELLS) * (stop - start) / CELLS
    return [slice(round(first), round(last)) for first, last in edges]
