"""Finding pictures that are one another flipped, turned by right angles, resized or saved again.

Each picture is reduced to a sketch. A search on features that no flip or turn changes proposes
pairs, and the sketches themselves, in all eight positions, decide.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.fft import dct
from scipy.spatial import KDTree

SIDE = 16
CELLS = SIDE * SIDE
# Brightness on a grid, the mean of each of the two colour differences, and the picture's side.
SKETCH_BYTES = CELLS + 3
COLOUR, SIZE = slice(CELLS, CELLS + 2), CELLS + 2
# A copy differs by less than a share of the picture's contrast, which is larger for a small
# picture since its sketch averages away less of JPEG's noise,
SHARE_OF_CONTRAST = {32: 0.15, 64: 0.08, 128: 0.06}
# and by less than this share of its distance to similar pictures, so that shots of one fixed
# scene stay apart.
SHARE_OF_USUAL_DISTANCE = 0.15
COLOUR_TOLERANCE = 4
FREQUENCIES = 4
SEARCH_RADIUS = 0.06
NEIGHBOURS = 6
# The search may skip what is not within a fraction of its radius, where few copies lie.
SEARCH_SLACK = 4
PICTURES_COMPARED = 256
ROWS_AT_ONCE = 4096

Sketches = NDArray[np.uint8]
Rows = NDArray[np.int64]
Floats = NDArray[np.float32]

_GRID = np.arange(CELLS).reshape(SIDE, SIDE)
_POSITIONS = [np.rot90(grid, turns).ravel() for grid in (_GRID, _GRID.T) for turns in range(4)]
_WAVES = dct(np.eye(SIDE), norm="ortho", axis=0)[:FREQUENCIES].astype(np.float32)


def thumbnail(image: Image.Image, box: tuple[float, float, float, float] | None = None) -> bytes:
    """`SIDE` by `SIDE` RGB pixels, whatever the picture's shape, then its shorter side."""
    small = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, box)
    pixels = (small if small.mode == "RGB" else small.convert("RGB")).tobytes()
    return pixels + bytes([min(*image.size, 255)])


def sketches_of(thumbnails: bytes) -> Sketches:
    """One row of `SKETCH_BYTES` for each of these thumbnails."""
    rows = np.frombuffer(thumbnails, np.uint8).reshape(-1, 3 * CELLS + 1)
    planes = np.asarray(Image.fromarray(rows[:, :-1].reshape(-1, CELLS, 3)).convert("YCbCr"))
    colour = [planes[..., plane].mean(axis=1).round().astype(np.uint8) for plane in (1, 2)]
    return np.column_stack([planes[..., 0], *colour, rows[:, -1]])


def find_copies(sketches: Sketches, rows: Rows) -> Rows:
    """The (N, 2) pairs among `rows` that show the same picture."""
    features = np.empty((len(rows), _features(sketches[:1]).shape[1]))
    for part in _chunks(np.arange(len(rows))):
        features[part] = _features(sketches[rows[part]])
    compared = _brightness(sketches[rows[:: -(-len(rows) // PICTURES_COMPARED)]])
    tree = KDTree(features, leafsize=32, balanced_tree=False)
    pairs = [np.empty((0, 2), dtype=np.int64)]
    # In the tree's own order, each search finds in the cache what the last one left there.
    for part in _chunks(tree.indices):
        _, near = tree.query(
            features[part], NEIGHBOURS + 1, SEARCH_SLACK, distance_upper_bound=SEARCH_RADIUS
        )
        which, rank = np.nonzero((near < len(rows)) & (near != part[:, None]))
        proposed = np.column_stack([rows[part[which]], rows[near[which, rank]]])
        pairs.append(proposed[_are_copies(sketches, proposed, compared)])
    return np.concatenate(pairs)


def _chunks(rows: Rows) -> Iterator[Rows]:
    return (rows[start : start + ROWS_AT_ONCE] for start in range(0, len(rows), ROWS_AT_ONCE))


def _brightness(sketches: Sketches) -> Floats:
    return sketches[:, :CELLS].astype(np.float32)


def _features(sketches: Sketches) -> NDArray[np.float64]:
    """The strengths of the slowest waves. A flip changes their signs, and a turn swaps pairs."""
    grey = _brightness(sketches)
    contrast = grey.std(axis=1) + 1
    waves = np.abs(_WAVES @ grey.reshape(-1, SIDE, SIDE) @ _WAVES.T) / (
        SIDE * contrast[:, None, None]
    )
    down, across = np.triu_indices(FREQUENCIES, 1)
    one, other = waves[:, down, across], waves[:, across, down]
    diagonal = np.diagonal(waves, axis1=1, axis2=2)[:, 1:]
    levels = np.column_stack([grey.mean(axis=1), contrast, sketches[:, COLOUR]]) / 128
    parts = [np.maximum(one, other), np.minimum(one, other), diagonal, levels]
    return np.column_stack(parts).astype(np.float64)


def _are_copies(sketches: Sketches, pairs: Rows, compared: Floats) -> NDArray[np.bool_]:
    first, second = sketches[pairs[:, 0]], sketches[pairs[:, 1]]
    grey = _brightness(first)
    distance = np.full(len(pairs), np.inf, dtype=np.float32)
    for position in _POSITIONS:
        difference = grey - second.take(position, axis=1)
        distance = np.minimum(distance, np.sqrt(np.einsum("ij,ij->i", difference, difference)))
    same_colour = np.abs(first[:, COLOUR].astype(np.int16) - second[:, COLOUR]) <= COLOUR_TOLERANCE
    side = np.minimum(first[:, SIZE], second[:, SIZE])
    share = np.interp(side, list(SHARE_OF_CONTRAST), list(SHARE_OF_CONTRAST.values()))
    close = same_colour.all(axis=1) & (distance < share * SIDE * grey.std(axis=1))
    close[close] = distance[close] < SHARE_OF_USUAL_DISTANCE * _usual_distance(
        grey[close], compared
    )
    return np.asarray(close)


def _usual_distance(grey: Floats, compared: Floats) -> Floats:
    """The distance within which a twentieth of the pictures lie, and more than a few copies."""
    grey, compared = grey - compared.mean(axis=0), compared - compared.mean(axis=0)
    squares = (grey**2).sum(axis=1)[:, None] + (compared**2).sum(axis=1) - 2 * grey @ compared.T
    rank = min(max(len(compared) // 20, 8), len(compared) - 1)
    return np.asarray(np.sqrt(np.partition(squares, rank, axis=1)[:, rank].clip(0)))
