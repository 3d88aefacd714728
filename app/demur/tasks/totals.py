"""Running sums over draws, and the scores that are computed from them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, Literal, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from demur.core.arrays import Floats, Indices
from demur.core.decision import Summary
from demur.core.policy import ScoreName

TaskTotals = TypeVar("TaskTotals")


@dataclass(frozen=True)
class Score(Generic[TaskTotals]):
    """One number an image, computed from a task's totals. Higher is more doubtful."""

    meaning: str
    compute: Callable[[TaskTotals], Floats]
    # How far each of (N, t, ...) draws pulls the score, as (N, t). Stopping early needs it.
    influence: Callable[[Floats], Floats] | None = None
    # Whether it measures how draws differ, and so does not exist for a single one.
    needs_draws: bool = True


@dataclass(frozen=True)
class ClassSums:
    """Of `count` draws of N images. The arrays are (N, K, ...), and `entropies` is (N, ...)."""

    count: int
    mean: Floats
    squared_deviations: Floats
    votes: Floats
    entropies: Floats

    @classmethod
    def unpack(cls, count: int, sums: NDArray[Any], grid: list[int]) -> "ClassSums":
        sums = sums.reshape(len(sums), -1, *grid)
        mean, squared_deviations, votes = np.split(sums[:, :-1], 3, axis=1)
        return cls(count, mean, squared_deviations, votes, sums[:, -1])


class Totals(Protocol):
    """Running sums over the draws of some images. Their size does not depend on T."""

    # How many draws each image has had.
    counts: Indices

    def add(self, images: Indices, draws: Floats) -> None:
        """Take in the next (len(images), t, ...) draws of those images."""

    def summary(self) -> Summary: ...


class TotalsOfClasses(Totals, Protocol):
    def merge(self, images: Indices, sums: ClassSums) -> None:
        """Take in draws that were summed up on the device."""


class Moments:
    """The mean and variance of (N, t, K) draws, which every task's totals start from.

    With many rows of few numbers, the order "F" is much faster.
    """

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
