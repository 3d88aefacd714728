"""The running mean and variance of draws, which every task's totals start from."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from demur.core.schemas.arrays import Floats, Indices
from demur.core.schemas.policy import ScoreName
from demur.tasks.task import Score


class Moments:
    """Of (N, t, K) draws. With many rows of few numbers, the order "F" is much faster."""

    def __init__(self, rows: int, width: int, order: Literal["C", "F"] = "C") -> None:
        self.counts = np.zeros(rows, dtype=np.int64)
        self.mean = np.zeros((rows, width), order=order)
        self.squared_deviations = np.zeros_like(self.mean)

    def add(self, images: Indices | slice, draws: Floats) -> None:
        mean = draws.mean(axis=1)
        deviations = draws - mean[:, None]
        within = np.einsum("ntk,ntk->nk", deviations, deviations)
        self._update(images, draws.shape[1], mean, within)

    def _update(self, images: Indices | slice, added: int, mean: Floats, within: Floats) -> None:
        # Chan's update, since a plain sum of squares would lose small variances to rounding.
        before = self.counts[images, None]
        shift, weight = mean - self.mean[images], added / (before + added)
        self.squared_deviations[images] += within + np.square(shift) * before * weight
        self.mean[images] += shift * weight
        self.counts[images] += added

    @property
    def variance(self) -> Floats:
        return self.squared_deviations / self.counts[:, None]

    def score(self, scores: Mapping[ScoreName, Score[Any]]) -> dict[ScoreName, Floats]:
        values = {name: score.compute(self) for name, score in scores.items()}
        for name, score in scores.items():
            if score.needs_draws:
                values[name][self.counts < 2] = np.nan
        return values
