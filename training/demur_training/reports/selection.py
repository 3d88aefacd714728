"""How well each score puts errors last: risk against coverage, and Mobiny's curves."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from demur.core.arrays import Flags, Floats, Indices
from demur.core.decision import Decision
from demur.core.stats import Estimate, Ranking, RiskCurve, resample

SOFTMAX = "softmax"
COVERAGES = np.arange(1, 101) / 100
POINTS = 60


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
        return self.aurc_over_baseline.below_zero


def compare_scores(
    rankings: Mapping[str, Ranking], clusters: Indices, baseline: str = SOFTMAX
) -> dict[str, Selection]:
    """Each score's figures, with bootstrap intervals.

    `baseline` is one of `rankings`. Whole clusters are resampled, being independent.
    """
    areas = {name: _resampled_areas(ranking, clusters) for name, ranking in rankings.items()}
    accepted = np.maximum(COVERAGES * len(clusters), 1)
    selections = {}
    for name, ranking in rankings.items():
        aurc, augrc, auroc = areas[name].T
        selections[name] = Selection(
            aurc=Estimate.of(aurc),
            augrc=Estimate.of(augrc),
            auroc=Estimate.of(auroc),
            aurc_over_baseline=Estimate.of(aurc - areas[baseline][:, 0]),
            risk=(ranking.curve().errors_at(accepted) / accepted).tolist(),
        )
    return selections


def _resampled_areas(ranking: Ranking, clusters: Indices) -> Floats:
    def areas(copies: Indices) -> list[float]:
        curve = ranking.curve(copies)
        auroc = curve.auroc()
        return [curve.aurc(), curve.augrc(), np.nan if auroc is None else auroc]

    return resample(clusters, areas)


@dataclass(frozen=True)
class TradeOff:
    """The error among accepted images at about each of COVERAGES, as a policy would choose them."""

    accepted: list[float]
    error: list[float]
    # The step at which the policy itself stands.
    own_step: int


def trade_off(served: Decision, wrong: Flags) -> TradeOff:
    """Images that another check refers, such as unfamiliar ones, are the last to be accepted."""
    other_checks = [flags for reason, flags in served.reasons.items() if reason != "uncertain"]
    order = np.lexsort((served.values, np.any(other_checks, axis=0), served.referred))
    counts = np.maximum(np.round(COVERAGES * len(order)).astype(np.int64), 1)
    own_count = max(int((~served.referred).sum()), 1)
    counts = np.union1d(counts, [own_count])
    errors = np.cumsum(wrong[order])[counts - 1]
    own_step = int(np.searchsorted(counts, own_count))
    return TradeOff((counts / len(order)).tolist(), (errors / counts).tolist(), own_step)


@dataclass(frozen=True)
class MobinyCurves:
    """Mobiny's view of a threshold: predictions are correct or not, and certain or not."""

    thresholds: list[float]
    r_cc: list[float]
    # Empty when no prediction is wrong.
    r_iu: list[float]
    ua: list[float]


def mobiny_curves(curve: RiskCurve) -> MobinyCurves:
    images, errors = curve.accepted[-1], curve.errors[-1]
    finite = curve.thresholds[np.isfinite(curve.thresholds)]
    thresholds: Floats = np.linspace(finite[0], finite[-1], POINTS) if len(finite) else finite
    steps = np.searchsorted(curve.thresholds, thresholds, side="right") - 1
    certain, incorrect_certain = curve.accepted[steps], curve.errors[steps]
    correct_certain, incorrect_uncertain = certain - incorrect_certain, errors - incorrect_certain
    return MobinyCurves(
        thresholds.tolist(),
        (correct_certain / certain).tolist(),
        (incorrect_uncertain / errors).tolist() if errors else [],
        ((correct_certain + incorrect_uncertain) / images).tolist(),
    )
