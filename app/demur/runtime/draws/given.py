"""Draws that the caller gives, from a model that runs elsewhere, and checks of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from demur.bundles.bundle import Bundle
from demur.core.arrays import Flags, Floats, Indices
from demur.core.errors import OptionError
from demur.runtime.draws.source import Batch

# 1 - 0.7 and 0.3 must give the same score, since many rounded rows can lie right on a threshold.
DECIMALS_KEPT = 12
# How far from 1 a softmax in half precision may sum, and the most that rounding ever excuses.
LEAST_TOLERANCE, MOST_TOLERANCE = 1e-3, 0.2
FULL_DECIMALS = 6


class GivenSource:
    # Nothing is known of how the caller made its draws.
    independent = False
    count: int | None = None
    provider = "caller"
    batch_size = 256

    def __init__(self, bundle: Bundle, _: object, rate: float | None = None) -> None:
        self._averaged, self._sum_to_one = rate == 0, bundle.task.draws_are_softmax
        self.warmed_sizes: list[int] = []

    def begin(self, probabilities: Floats) -> Batch:
        if self._averaged:
            probabilities = probabilities.mean(axis=1, keepdims=True)
        with np.errstate(divide="ignore"):
            logits = np.log(probabilities)
            if not self._sum_to_one:
                logits -= np.log1p(-probabilities)

        def draw(images: Indices, start: int, stop: int) -> NDArray[Any]:
            return logits[images, start:stop]

        def plain() -> NDArray[np.float32]:
            raise OptionError("A model whose draws are given has no plain pass.")

        return Batch(np.empty((len(probabilities), 0), np.float32), draw, plain)

    def take_less(self) -> bool:
        return False


def normalise(probabilities: Floats, sum_to_one: bool = True) -> Floats:
    """Return (..., T, K) probabilities as the model's input: scaled to sum to 1, if they should."""
    if not sum_to_one:
        return np.ascontiguousarray(probabilities.clip(0, 1))
    scaled: Floats = probabilities / probabilities.sum(axis=-1, keepdims=True)
    return np.ascontiguousarray(scaled.round(DECIMALS_KEPT))


def decimals_of(rows: Floats) -> Indices:
    """How many decimals the largest value of each row has, up to `FULL_DECIMALS`."""
    largest = rows.max(axis=1).clip(0, 1)
    too_few = [abs(largest.round(count) - largest) > 1e-12 for count in range(FULL_DECIMALS)]
    return np.asarray(np.sum(too_few, axis=0))


def are_probabilities(rows: Floats, fewest_decimals: int) -> Flags:
    """Which of (N, K) rows lie in [0, 1] and sum to 1, as far as their rounding allows."""
    rounding = 0.5 * 10.0 ** -np.maximum(decimals_of(rows), fewest_decimals)
    excess = rows.clip(0, 2).sum(axis=1) - 1
    # A zero may have been rounded down, but not up.
    rounded = np.where(excess > 0, (rows > 0).sum(axis=1), rows.shape[1])
    tolerance = (rounded * rounding).clip(LEAST_TOLERANCE, MOST_TOLERANCE)
    in_range = (rows >= 0) & (rows <= 1 + LEAST_TOLERANCE)
    return np.asarray(in_range.all(axis=1) & (abs(excess) <= tolerance + 1e-9))


def describe_fault(row: Floats, classes: Sequence[str]) -> str:
    """Why `are_probabilities` refused this row."""
    for name, value in zip(classes, row.tolist(), strict=True):
        if not 0 <= value <= 1 + LEAST_TOLERANCE:
            return f"'{name[:80]}' has {value:.6g}, which is not between 0 and 1"
    return f"they sum to {row.sum():.6g}, not 1"
