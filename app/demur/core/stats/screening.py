"""Curves for two classes. Each takes, for N images, the positive class's probability."""

from dataclasses import dataclass

import numpy as np

from demur.core.schemas.arrays import Flags, Floats
from demur.core.stats.ranking import Ranking

ROC_POINTS = 200
SHARES_REFERRED = np.arange(0, 51, 2) / 100


@dataclass(frozen=True)
class Roc:
    """Empty, with no area, unless both classes occur."""

    false_positive_rate: list[float]
    sensitivity: list[float]
    auc: float | None


@dataclass(frozen=True)
class ReferralCurve:
    """Leibig's plot: how the rest fare as the most doubtful images are referred."""

    referred: list[float]
    accuracy: list[float]
    auc: list[float | None]


def roc(probability: Floats, positive: Flags) -> Roc:
    if positive.all() or not positive.any():
        return Roc([], [], None)
    curve = Ranking(-probability, ~positive).curve()
    false, true = np.append(0, curve.errors), np.append(0, curve.accepted - curve.errors)
    # Points evenly spaced along the curve keep its corner, however many images there are.
    along = false / false[-1] + true / true[-1]
    kept = np.unique(np.searchsorted(along, np.linspace(0, 2, ROC_POINTS)))
    return Roc((false[kept] / false[-1]).tolist(), (true[kept] / true[-1]).tolist(), curve.auroc())


def referral_curve(
    probability: Floats, positive: Flags, wrong: Flags, doubt: Floats
) -> ReferralCurve:
    """Images are referred from the highest `doubt` down; equal ones, and NaN, go together."""
    doubt = np.where(np.isfinite(doubt), doubt, np.inf)
    found = ReferralCurve([], [], [])
    if len(doubt) == 0:
        return found
    limits = np.quantile(doubt, 1 - SHARES_REFERRED, method="higher")
    for limit in np.unique(limits)[::-1]:
        rest = doubt <= limit
        found.referred.append(float(1 - rest.mean()))
        found.accuracy.append(float(1 - wrong[rest].mean()))
        found.auc.append(roc(probability[rest], positive[rest]).auc)
    return found
