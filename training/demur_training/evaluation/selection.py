"""Each score's risk against coverage, with bootstrap intervals, beside the plain softmax."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from demur.stats import Ranking, RiskCurve

SOFTMAX = "softmax"
RESAMPLES = 200
COVERAGES = np.arange(1, 101) / 100
# Fewer independent images than these give intervals that mean nothing.
FEWEST_IMAGES = 20


@dataclass(frozen=True)
class Estimate:
    value: float | None
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class Selection:
    aurc: Estimate
    augrc: Estimate
    auroc: Estimate
    # This score's AURC less the baseline's, on the same resamples; below zero is better.
    aurc_over_baseline: Estimate
    # The error among accepted images at each of COVERAGES.
    risk: list[float]

    @property
    def beats_baseline(self) -> bool:
        return self.aurc_over_baseline.high is not None and self.aurc_over_baseline.high < 0


def compare_scores(
    rankings: Mapping[str, Ranking], clusters: NDArray[np.int64], baseline: str = SOFTMAX
) -> dict[str, Selection]:
    """`baseline` is one of `rankings`. Whole clusters are resampled, being independent."""
    members = np.unique(clusters, return_inverse=True)[1]
    count = int(members.max()) + 1
    generator = np.random.default_rng(0)
    resampled: dict[str, list[list[float]]] = {name: [] for name in rankings}
    for _ in range(RESAMPLES if count >= FEWEST_IMAGES else 0):
        copies = np.bincount(generator.integers(count, size=count), minlength=count)[members]
        for name, ranking in rankings.items():
            resampled[name].append(_areas(ranking.curve(copies)))

    def table(name: str) -> NDArray[np.float64]:
        return np.array([_areas(rankings[name].curve()), *resampled[name]])

    selections = {}
    for name, ranking in rankings.items():
        aurc, augrc, auroc = table(name).T
        curve = ranking.curve()
        accepted = np.maximum(COVERAGES * len(clusters), 1)
        selections[name] = Selection(
            aurc=_estimate(aurc),
            augrc=_estimate(augrc),
            auroc=_estimate(auroc),
            aurc_over_baseline=_estimate(aurc - table(baseline)[:, 0]),
            risk=(curve.errors_at(accepted) / accepted).tolist(),
        )
    return selections


def _areas(curve: RiskCurve) -> list[float]:
    auroc = curve.auroc()
    return [curve.aurc(), curve.augrc(), np.nan if auroc is None else auroc]


def _estimate(values: NDArray[np.float64]) -> Estimate:
    """The first value is that of the data, and the rest those of its resamples."""
    value, others = float(values[0]), values[1:][np.isfinite(values[1:])]
    if np.isnan(value):
        return Estimate(None)
    if len(others) < RESAMPLES / 2:
        return Estimate(value)
    return Estimate(value, *np.quantile(others, [0.025, 0.975]).tolist())
