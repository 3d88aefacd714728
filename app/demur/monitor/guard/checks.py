"""What the images that the lottery sent to people say about a promise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from demur.core.arrays import Flags, Floats

# Suspicion is quickest to notice errors that come at this many times the promised odds.
SUSPECTED_ODDS = 3.5
# A certificate bets that the true rate is one of these parts of the limit.
HOPED_FOR = np.array([0.15, 0.45, 0.7])
# Sums are looked at after every so many checks.
STRIDE = 20


@dataclass(frozen=True)
class Checks:
    """A row for each image, in the order in which they came, and a column for each limit."""

    at: Floats
    # Its chance of being checked, which was fixed before its lottery.
    chance: Floats
    # The deciding score. Infinite if the policy refers the image.
    score: Floats
    is_answered: Flags
    # One that was deleted or unusable is neither answered nor open.
    is_open: Flags
    # Whether it has a verdict that may count for the model, and not only against it.
    can_confirm: Flags
    fails_if_accepted: Flags
    counts_if_accepted: Flags
    counts_if_referred: Flags

    def __len__(self) -> int:
        return len(self.at)

    def take(self, rows: NDArray[Any] | slice) -> "Checks":
        return Checks(*(getattr(self, field.name)[rows] for field in fields(self)))

    def after(self, moment: float) -> "Checks":
        return self.take(slice(int(np.searchsorted(self.at, moment, side="right")), None))

    def outcomes(self, threshold: float) -> tuple[Flags, Flags]:
        """The failures and the trials among the answered ones, under that threshold."""
        accepted, answered = (self.score <= threshold)[:, None], self.is_answered[:, None]
        trials = np.where(accepted, self.counts_if_accepted, self.counts_if_referred)
        return answered & accepted & self.fails_if_accepted, answered & trials


def suspicion(checks: Checks, limits: Floats, threshold: float) -> float:
    """The log of how much likelier the latest verdicts are if a limit is exceeded than if not.

    This is Page's CUSUM: an error raises it, a right answer lowers it, and it stays above 0.
    """
    if len(checks) == 0:
        return 0
    failures, trials = checks.outcomes(threshold)
    steps = failures * math.log(SUSPECTED_ODDS) - trials * np.log1p(limits * (SUSPECTED_ODDS - 1))
    sums_to_the_end = np.cumsum(steps[::-1], axis=0)
    return max(0, float(sums_to_the_end.max()))


def improvement(checks: Checks, threshold: float) -> float:
    """The log of how much likelier the verdicts are if errors fell at some moment than if not."""
    failures, trials = (np.cumsum(flags, axis=0) for flags in checks.outcomes(threshold))
    if len(checks) <= STRIDE:
        return 0
    early = failures[::STRIDE], trials[::STRIDE]
    late = failures[-1] - early[0], trials[-1] - early[1]
    gain = _fit(*early) + _fit(*late) - _fit(failures[-1], trials[-1])
    has_fallen = late[0] * early[1] < early[0] * late[1]
    return float(np.where(has_fallen, gain, 0).max())


def _fit(failures: NDArray[Any], trials: NDArray[Any]) -> Floats:
    """The binomial log-likelihood at the observed rate."""
    rate = np.clip(failures / np.maximum(trials, 1), 1e-12, 1 - 1e-12)
    return np.asarray(failures * np.log(rate) + (trials - failures) * np.log1p(-rate))


def loosest_certified(
    checks: Checks, limits: Floats, thresholds: Sequence[float], risk: float
) -> float | None:
    """The highest of the rising `thresholds` under which the checks show every limit to be kept.

    While the images stay alike, the chance that it ever returns a threshold that breaks a limit is
    at most `risk`, however often it is asked. A check that cannot confirm counts as an error, so
    it does not matter which ones wait or were deleted.
    """
    if len(checks) == 0:
        return None
    accepted = (checks.score[:, None] <= np.asarray(thresholds))[:, :, None]
    unknown = accepted & ~checks.can_confirm[:, None, None]
    known = checks.can_confirm[:, None]
    failures = unknown | (accepted & checks.fails_if_accepted[:, None])
    trials = unknown | np.where(
        accepted, checks.counts_if_accepted[:, None], (checks.counts_if_referred & known)[:, None]
    )
    starts = np.arange(0, len(checks), STRIDE)
    failed, tried = (
        np.add.reduceat(flags, starts, dtype=np.int32).cumsum(0) for flags in (failures, trials)
    )
    return _loosest_passing(_evidence(failed, tried, limits).max(axis=0), thresholds, risk)


def loosest_in_prospect(
    checks: Checks, limits: Floats, thresholds: Sequence[float], risk: float, verdicts: int
) -> float | None:
    """What so many verdicts would certify, if they were like those so far."""
    answered = checks.take(checks.is_answered)
    counts = np.array([np.sum(answered.outcomes(each), axis=1) for each in thresholds])
    failures, trials = counts.swapaxes(0, 1) * verdicts / max(len(answered), 1)
    return _loosest_passing(_evidence(failures, trials, limits), thresholds, risk)


def _evidence(failures: NDArray[Any], trials: NDArray[Any], limits: Floats) -> Floats:
    """The log of a mean of likelihood ratios, which is a supermartingale if a limit is exceeded.

    By Ville's inequality, it then ever reaches log(1 / risk) with a chance of at most `risk`.
    """
    if_right = np.log1p(-limits[:, None] * HOPED_FOR) - np.log1p(-limits[:, None])
    ratios = failures[..., None] * np.log(HOPED_FOR) + (trials - failures)[..., None] * if_right
    return np.asarray(np.logaddexp.reduce(ratios, axis=-1) - math.log(len(HOPED_FOR)))


def _loosest_passing(evidence: Floats, thresholds: Sequence[float], risk: float) -> float | None:
    """Each threshold has an equal part of the risk, and one that passes hands its part on.

    This is the fallback procedure of Wiens (2003). `evidence` is by threshold and limit.
    """
    loosest, parts = None, 1
    for threshold, weakest in zip(thresholds, evidence.min(axis=1), strict=True):
        if weakest >= math.log(len(thresholds) / (parts * risk)):
            loosest, parts = threshold, parts + 1
        else:
            parts = 1
    return loosest
