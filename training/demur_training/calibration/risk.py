"""The loosest threshold at which error targets hold, by Learn-then-Test.

Thresholds are tested from strict to loose by the fallback procedure. The risk (1 - confidence) is
shared among a few starts. A test that passes hands its share to the next threshold, and one that
fails loses it, so the search resumes at the next start. A threshold passes only if every target
does, which needs no correction.

The grid and the shares come from other images, the guide, and do not depend on the targets' rates.
A looser target only lowers each p-value, so it passes every threshold that a stricter one does.

Of the six starts, one has 95% of the risk, and lies some way before the threshold where the error
can be bounded best.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from demur.core.arrays import Floats
from demur.core.assessment import Guarantee, Target
from demur.core.stats import fewest_trials, p_value, upper_bound
from demur_training.calibration.sweep import Sweep

GRID_POINTS = 400
# These four were chosen on simulations.
MAIN_SHARE = 0.95
OTHER_STARTS = 5
# The guide's best threshold tends to lie at the end of a lucky run, so the main start is earlier:
# by this factor, or by this power of the guide's size against the calibration images'.
MAIN_START, SMALL_GUIDE_POWER = 0.85, 0.125
# Bounds are slow to compute, and the guide's are too rough to need one for every threshold.
MOST_BOUNDS = 100
SIZES_TRIED = np.geomspace(10, 1e7, 150)


def make_grid(scores: Floats, points: int = GRID_POINTS) -> Floats:
    """The thresholds to test: even quantiles of the guide's scores, and between those of a few."""
    values = scores[np.isfinite(scores)]
    if len(values) == 0:
        return values
    return np.unique(np.quantile(values, np.linspace(0, 1, points + 1)))


def passing_tests(p_values: Floats, risks: Floats) -> list[int]:
    """The fallback procedure: the tests that pass, given each test's own part of the risk."""
    passed, level = [], 0.0
    for index, (chance, risk) in enumerate(zip(p_values.tolist(), risks.tolist(), strict=True)):
        level += risk
        if level > 0 and chance <= level:
            passed.append(index)
        else:
            level = 0.0
    return passed


def last_passing(p_values: Floats, risks: Floats) -> int | None:
    return max(passing_tests(p_values, risks), default=None)


@dataclass(frozen=True)
class Search:
    """Thresholds from strict to loose, and the two sets of images that they are tried on."""

    guide: Sweep
    calibration: Sweep
    grid: Floats

    def loosest(self, targets: Sequence[Target], risk: float) -> float | None:
        """The loosest certified threshold. The chance that it breaks a target is at most `risk`."""
        if len(self.grid) == 0:
            return None
        last = last_passing(self.p_values(targets), risk * self.shares(targets))
        return None if last is None else float(self.grid[last])

    def passing(self, targets: Sequence[Target], risk: float) -> Floats:
        """Every certified threshold. The chance that any of them breaks a target is `risk`."""
        if len(self.grid) == 0:
            return self.grid
        return self.grid[passing_tests(self.p_values(targets), risk * self.shares(targets))]

    def p_values(self, targets: Sequence[Target]) -> Floats:
        each = [p_value(*self.calibration.count(t, self.grid), t.max) for t in targets]
        return np.asarray(np.max(each, axis=0))

    def shares(self, targets: Sequence[Target]) -> Floats:
        """Each threshold's share of the risk. Most goes where the guide's error bounds are low."""
        scale = len(self.calibration.seen) / len(self.guide.seen)
        places = np.unique(np.linspace(0, len(self.grid) - 1, MOST_BOUNDS).astype(int))
        log_bounds = np.zeros(len(places))
        for target in targets:
            failures, trials = self.guide.count(target, self.grid[places])
            # One imagined failure keeps a few flawless images from looking best.
            log_bounds += np.log(upper_bound((failures + 1) * scale, (trials + 1) * scale))
        earlier = min(MAIN_START, max(scale, 1) ** -SMALL_GUIDE_POWER)
        shares = np.zeros(len(self.grid))
        shares[int(earlier * places[log_bounds.argmin()])] = MAIN_SHARE
        others = np.arange(1, OTHER_STARTS + 1) * (len(self.grid) - 1) // OTHER_STARTS
        np.add.at(shares, others, (1 - MAIN_SHARE) / OTHER_STARTS)
        return shares

    def pooled_rates(self, target: Target) -> Floats:
        """The target's failures and trials per image at each threshold, over both sets."""
        sweeps = self.guide, self.calibration
        counts = np.sum([sweep.count(target, self.grid) for sweep in sweeps], axis=0)
        return np.asarray(counts / sum(len(sweep.seen) for sweep in sweeps))


def risk_shortfall(guarantee: Guarantee, searches: Sequence[Search]) -> str:
    """Say why searches that shared the risk certified nothing, and about how many images would."""
    seen = searches[0].calibration.seen
    images = len(seen)
    unjudged = seen.lost + int(seen.is_unknown.sum())
    gaps = f" {unjudged:,} without a verdict count as wrong, unless referred." if unjudged else ""
    named = {target.label for target in guarantee.targets}
    limited = [label for label in seen.classes if label in named or None in named]
    partly_known = int(seen.leaves_open(limited).sum())
    if partly_known:
        gaps += (
            f" {partly_known:,} have an unknown finding, and count as wrong wherever they could "
            "be; a limit on one finding needs only that finding to be known."
        )
    risk = (1 - guarantee.confidence) * MAIN_SHARE / len(searches)
    rates: list[tuple[Target, Floats, Floats]] = []

    def would_certify(size: float) -> bool:
        """Whether so many images at these rates pass every target so far, at one threshold."""
        passed = [
            p_value(failures * size, trials * size, target.max) <= risk
            for target, failures, trials in rates
        ]
        return bool(np.all(passed, axis=0).any())

    for target in guarantee.targets:
        pooled = np.concatenate([search.pooled_rates(target) for search in searches], axis=1)
        failures, trials = pooled
        rates.append((target, failures, trials))
        if not would_certify(SIZES_TRIED[-1]):
            least = fewest_trials(target.max, 1 - risk)
            cause = (
                "at no threshold were these images that good, so more of them are unlikely to help"
                if trials.any()
                else f"there is no image that counts towards it, and it takes {least:,} or more"
            )
            return f"{images:,} images cannot certify that {target.describe()}: {cause}.{gaps}"
    # What passes with some images passes with more.
    first_enough = bisect_left(SIZES_TRIED, True, key=would_certify)
    needed = max(SIZES_TRIED[first_enough], 1.5 * images)
    return (
        f"{images:,} images cannot certify that "
        f"{', and '.join(target.describe() for target in guarantee.targets)}; "
        f"about {float(f'{needed:.2g}'):,.0f} like them would.{gaps}"
    )
