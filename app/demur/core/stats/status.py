"""Whether a promised rate is kept or broken, by one rule for the monitor and the report.

The rule is a confidence sequence: its bounds hold at every count of trials at once, so looking
often and stopping at a good moment cannot make it wrong more often than `RISK`.

The evidence against a rate is a likelihood ratio, averaged over other rates to one side of it. If
the true rate is on the other side, that average is a supermartingale, and by Ville's inequality it
ever reaches 1 / risk with a chance of at most that risk. If the true rate changes over time, the
bounds are for its mean over the trials so far.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from demur.core.arrays import Floats, Indices

Status = Literal["kept", "broken", "undecided"]
STATUS_WORDS: dict[Status, str] = {
    "kept": "Confirmed",
    "broken": "Broken",
    "undecided": "Not settled",
}

# Only one of `kept` and `broken` can be wrong for a given true rate, so each may take all of it.
RISK = 0.05
# The part of the risk of a wrong `broken` that is spent on the latest trials alone.
RECENT_PART = 0.2
# The other rates have these multiples of the odds: quantiles of a Beta(1, 2) distribution, which
# settles soon when the true rate is under half of the promised one, or over twice it.
LOWER_ODDS = 1 - np.sqrt((np.arange(200) + 0.5) / 200)
HIGHER_ODDS = 1 / LOWER_ODDS
# Bounds are rounded outwards to one part in this many.
STEPS = 1_000_000
Finding = Literal["better", "worse", "not settled"]
# A comparison looks after each of the first hundred differences, and then at every 1% more.
LOOKS = np.unique((1.01 ** np.arange(2_000)).astype(np.int64))


@dataclass(frozen=True)
class Tally:
    """Trials whose outcome is known, and how many others could be failures or successes."""

    failures: int
    trials: int
    may_fail: int = 0
    may_pass: int = 0


@dataclass(frozen=True)
class Judgement:
    """A status, with the tally that decided it and that tally's bounds on the true rate."""

    status: Status
    tally: Tally
    low: float
    high: float


def judge(tally: Tally, limit: float, promises: int = 1, recent: Tally | None = None) -> Judgement:
    """Judge the promise that the failure rate is at most `limit`.

    `tally` must hold every trial since the first. Unknown outcomes are counted against whichever
    status is being tested, so the order in which they become known does not matter.
    `promises` is how many are judged together; they share the risk equally.
    `recent` is the latest part of `tally`. With it, a long good past cannot hide a bad present.
    """
    risk = RISK / promises
    low, high = _low(tally, risk * (1 - RECENT_PART)), _high(tally, risk)
    if low >= limit:
        return Judgement("broken", tally, low, high)
    if recent is not None and _low(recent, risk) >= limit:
        # Each possible start of the recent trials gets a share, and 1 / (n (n + 1)) sums to 1.
        earlier = max(1, _most_trials(tally) - _most_trials(recent))
        recent_low = _low(recent, risk * RECENT_PART / (earlier * (earlier + 1)))
        if recent_low >= limit:
            return Judgement("broken", recent, recent_low, _high(recent, risk))
        if high <= limit:
            return Judgement("undecided", recent, recent_low, _high(recent, risk))
    return Judgement("kept" if high <= limit else "undecided", tally, low, high)


def _most_trials(tally: Tally) -> int:
    return tally.trials + tally.may_fail + tally.may_pass


def _high(tally: Tally, risk: float) -> float:
    """The lowest rate that the true one is shown to be under, or 1."""
    failures, trials = tally.failures + tally.may_fail, tally.trials + tally.may_fail

    def refuted(step: int) -> bool:
        return float(log_evidence(failures, trials, step / STEPS, LOWER_ODDS)) >= -math.log(risk)

    return bisect_left(range(STEPS), True, key=refuted) / STEPS


def _low(tally: Tally, risk: float) -> float:
    """The highest rate that the true one is shown to be over, or 0."""
    failures, trials = tally.failures, tally.trials + tally.may_pass

    def possible(step: int) -> bool:
        return float(log_evidence(failures, trials, step / STEPS, HIGHER_ODDS)) < -math.log(risk)

    return max(0, bisect_left(range(STEPS), True, key=possible) - 1) / STEPS


def log_evidence(failures: ArrayLike, trials: ArrayLike, rate: float, odds: Floats) -> Floats:
    """The log of how much likelier the counts are under the other rates than under `rate`."""
    outer = np.multiply.outer
    log_ratios = outer(failures, np.log(odds)) - outer(trials, np.log1p(rate * (odds - 1)))
    largest = log_ratios.max(axis=-1)
    return np.asarray(largest + np.log(np.exp(log_ratios.T - largest).sum(axis=0) / len(odds)))


def compare_pairs(least: Indices, most: Indices) -> Finding:
    """Judge the new method by its failure (0 or 1) minus the old one's, in order of arrival.

    Only the cases where just one fails say anything. If the methods are equally good, each such
    case is a fair coin, so this is a sign test with the same evidence as `judge`.

    `least` and `most` bound that difference for each case, and are equal once it is known. What is
    unknown counts against the finding being tested, so the order of reviewing cannot bias it. Each
    wrong finding has a chance of at most half of `RISK`, over all looks together.
    """
    better_at, worse_at = _last_shown(most), _last_shown(-least)
    if better_at == worse_at:
        return "not settled"
    return "better" if better_at > worse_at else "worse"


def _last_shown(differences: Indices) -> int:
    """The latest case at which the differences so far were shown to lean below 0, or else -1."""
    differing = np.flatnonzero(differences)
    counts = LOOKS[: np.searchsorted(LOOKS, len(differing), "right")]
    losses = np.cumsum(differences[differing] > 0)[counts - 1]
    shown = counts[log_evidence(losses, counts, 0.5, LOWER_ODDS) >= -math.log(RISK / 2)]
    return int(differing[shown[-1] - 1]) if len(shown) else -1
