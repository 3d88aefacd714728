"""Curves that say how well a score ranks images. Ties count as broken at random."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from demur.core.arrays import Flags, Floats

ROC_POINTS = 200
SHARES_REFERRED = np.arange(0, 51, 2) / 100


@dataclass(frozen=True)
class RiskCurve:
    """At each distinct score, rising: the images up to it, and the errors among them."""

    thresholds: Floats
    accepted: Floats
    errors: Floats

    def errors_at(self, accepted: Floats) -> Floats:
        return np.asarray(
            np.interp(accepted, np.append(0, self.accepted), np.append(0, self.errors))
        )

    def aurc(self) -> float:
        """The error among accepted images, averaged over every number accepted."""
        accepted = np.arange(1.0, self.accepted[-1] + 1)
        return float((self.errors_at(accepted) / accepted).mean())

    def augrc(self) -> float:
        """The same for accepted errors as a share of all images."""
        area = np.trapezoid(np.append(0, self.errors), np.append(0, self.accepted))
        return float(area / self.accepted[-1] ** 2)

    def auroc(self) -> float | None:
        """The chance that a wrong prediction scores above a right one."""
        right = self.accepted - self.errors
        if not (right[-1] and self.errors[-1]):
            return None
        area = np.trapezoid(np.append(0, right), np.append(0, self.errors))
        return float(area / (right[-1] * self.errors[-1]))


class Ranking:
    """Sorted once, so that each bootstrap sample costs linear time."""

    def __init__(self, scores: Floats, wrong: Flags | Floats) -> None:
        # A score that is not finite is referred under any threshold.
        finite = np.where(np.isfinite(scores), scores, np.inf)
        self._thresholds, self._rank = np.unique(finite, return_inverse=True)
        self._wrong = wrong

    def curve(self, copies: NDArray[np.int64] | None = None) -> RiskCurve:
        weights = np.ones(len(self._wrong)) if copies is None else copies.astype(np.float64)
        accepted = np.bincount(self._rank, weights)
        errors = np.bincount(self._rank, weights * self._wrong)
        present = accepted > 0
        return RiskCurve(
            self._thresholds[present],
            np.cumsum(accepted[present], dtype=np.float64),
            np.cumsum(errors[present], dtype=np.float64),
        )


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
    """From the positive class's probability for N images, and which of them are positive."""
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
