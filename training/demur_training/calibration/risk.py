"""The loosest threshold at which error targets hold, by Learn-then-Test.

Thresholds are tested from strict to loose, and testing stops at the first failure, so the whole
sequence costs the confidence of one test. A threshold passes only if every target does, which
needs no correction either. The grid and the start come from other images, the guide.
"""

import numpy as np

from demur.schemas import Floats, Guarantee
from demur.stats import fewest_trials, p_value, upper_bound
from demur_training.calibration.sweep import Sweep

GRID_POINTS = 400
# This many times the fewest images that could certify a target leave room for a few errors.
AMPLE = 3
SIZES_TRIED = np.geomspace(10, 1e7, 150)


def make_grid(scores: Floats) -> Floats:
    """The thresholds to test: evenly spaced quantiles of the guide's scores."""
    values = scores[np.isfinite(scores)]
    if len(values) == 0:
        return values
    return np.unique(np.quantile(values, np.linspace(0, 1, GRID_POINTS + 1), method="higher"))


def choose_start(guarantee: Guarantee, guide: Sweep, images: int, grid: Floats) -> int:
    """The index of the first threshold to test. If that test fails, nothing is certified.

    It is where the guide's error bounds are lowest, or earlier if that accepts ample images.
    """
    ample = np.ones(len(grid), dtype=bool)
    scale = images / len(guide.seen)
    tightness = np.zeros(len(grid))
    for target in guarantee.targets:
        failures, trials = guide.count(target, grid)
        # One imagined failure keeps a lucky run of the guide from pulling the start too far.
        bound = upper_bound((failures + 1) * scale, (trials + 1) * scale, guarantee.confidence)
        tightness += np.square(bound / target.max)
        if target.kind == "error":
            ample &= trials * scale >= AMPLE * fewest_trials(target.max, guarantee.confidence)
    return int(np.append(np.flatnonzero(ample), tightness.argmin()).min())


def risk_threshold(
    guarantee: Guarantee, guide: Sweep, calibration: Sweep, grid: Floats
) -> float | None:
    if len(grid) == 0:
        return None
    grid = grid[choose_start(guarantee, guide, len(calibration.seen), grid) :]
    passed = np.ones(len(grid), dtype=bool)
    for target in guarantee.targets:
        chance = p_value(*calibration.count(target, grid), target.max)
        passed &= chance <= 1 - guarantee.confidence
    run = int(np.logical_and.accumulate(passed).sum())
    return float(grid[run - 1]) if run else None


def risk_shortfall(guarantee: Guarantee, guide: Sweep, calibration: Sweep, grid: Floats) -> str:
    """Say why nothing was certified, and about how many images would do."""
    images = len(calibration.seen)
    pooled = images + len(guide.seen)
    enough = np.ones((len(SIZES_TRIED), len(grid)), dtype=bool)
    for target in guarantee.targets:
        tallies = np.add(guide.count(target, grid), calibration.count(target, grid))
        failures, trials = tallies[:, None] * SIZES_TRIED[:, None] / pooled
        enough &= p_value(failures, trials, target.max) <= 1 - guarantee.confidence
        if not enough.any():
            least = fewest_trials(target.max, guarantee.confidence)
            cause = (
                "at no threshold were these images that good, so more of them are unlikely to help"
                if tallies[1].any()
                else f"there is no image that counts towards it, and it takes {least:,} or more"
            )
            return f"{images:,} images cannot certify that {target.describe()}: {cause}."
    needed = max(SIZES_TRIED[enough.any(axis=1)][0], 1.5 * images)
    return (
        f"{images:,} images cannot certify that "
        f"{', and '.join(target.describe() for target in guarantee.targets)}; "
        f"about {float(f'{needed:.2g}'):,.0f} like them would."
    )
