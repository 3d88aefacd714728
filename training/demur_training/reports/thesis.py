"""Murray's analysis: scores of right and wrong predictions, and the mean and median rules."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from demur.core.schemas import Floats, Policy, ScoreName
from demur_training.calibration.observations import Observations
from demur_training.calibration.promises import share


@dataclass(frozen=True)
class Spread:
    mean: float
    median: float
    iqr: float


@dataclass(frozen=True)
class ScoreProfile:
    right: Spread | None
    wrong: Spread | None
    mean_by_class: dict[str, float | None]


@dataclass(frozen=True)
class RuleOutcome:
    threshold: float
    referred: float
    # The share of referrals whose prediction was wrong.
    successful: float | None
    errors_caught: float | None


def _spread(values: Floats) -> Spread | None:
    if len(values) == 0:
        return None
    low, median, high = np.quantile(values, [0.25, 0.5, 0.75]).tolist()
    return Spread(float(values.mean()), median, high - low)


def score_profiles(seen: Observations, names: Sequence[ScoreName]) -> dict[str, ScoreProfile]:
    profiles: dict[str, ScoreProfile] = {}
    for name in names:
        finite = np.isfinite(seen.summary.scores[name])
        values, wrong = seen.summary.scores[name][finite], seen.wrong[finite]
        sums, counts = (
            np.bincount(seen.labels[finite], weights, len(seen.classes))
            for weights in (values, None)
        )
        by_class = dict(zip(seen.classes, map(share, sums, counts), strict=True))
        profiles[name] = ScoreProfile(_spread(values[~wrong]), _spread(values[wrong]), by_class)
    return profiles


def referral_table(
    policies: Mapping[str, Policy], seen: Observations
) -> dict[str, dict[str, RuleOutcome]]:
    """Each score under the stored thresholds of the bundle's mean and median policies."""
    table: dict[str, dict[str, RuleOutcome]] = {}
    for name, policy in policies.items():
        if policy.rule not in ("mean", "median"):
            continue
        for score, threshold in policy.thresholds.items():
            if threshold is not None:
                referred = seen.decide(
                    Policy(rule=policy.rule, score=score, thresholds={score: threshold})
                ).referred
                caught = (referred & seen.wrong).sum()
                table.setdefault(name, {})[score] = RuleOutcome(
                    threshold,
                    float(referred.mean()),
                    share(caught, referred.sum()),
                    share(caught, seen.wrong.sum()),
                )
    return table
