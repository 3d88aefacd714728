"""Intervals for figures that have no exact one, by resampling whole groups of images."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from demur.core.arrays import Floats, Indices

RESAMPLES = 200
# Fewer independent images than these give intervals that mean nothing.
FEWEST_IMAGES = 20


@dataclass(frozen=True)
class Estimate:
    """A figure with its 95% interval. What is undefined is None."""

    value: float | None
    low: float | None = None
    high: float | None = None

    @classmethod
    def of(cls, resampled: Floats) -> "Estimate":
        """From one figure's column in the result of `resample`."""
        value, others = float(resampled[0]), resampled[1:][np.isfinite(resampled[1:])]
        if np.isnan(value):
            return cls(None)
        if len(others) < RESAMPLES / 2:
            return cls(value)
        return cls(value, *np.quantile(others, [0.025, 0.975]).tolist())

    @property
    def below_zero(self) -> bool:
        return self.high is not None and self.high < 0

    @property
    def above_zero(self) -> bool:
        return self.low is not None and self.low > 0


def resample(clusters: Indices, figures: Callable[[Indices], ArrayLike]) -> Floats:
    """The figures of the data in row 0, and those of each resample in the rows after it.

    `figures` is told how many copies of each image to count. Calls with the same `clusters` use
    the same resamples, so the difference of their results is a paired one.
    """
    members = np.unique(clusters, return_inverse=True)[1]
    count, generator = int(members.max()) + 1, np.random.default_rng(0)
    rows = [figures(np.ones(len(clusters), dtype=np.int64))]
    for _ in range(RESAMPLES if count >= FEWEST_IMAGES else 0):
        copies = np.bincount(generator.integers(count, size=count), minlength=count)
        rows.append(figures(copies[members]))
    return np.array(rows, dtype=np.float64)
