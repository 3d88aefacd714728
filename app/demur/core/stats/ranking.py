"""How well a score puts the wrong predictions last. Ties count as broken at random."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from demur.core.schemas.arrays import Flags, Floats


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

    def __init__(self, scores: Floats, wrong: Flags) -> None:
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
