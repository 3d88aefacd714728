"""The strictest threshold that keeps referrals within a budget."""

import numpy as np

from demur.core.schemas import Budget, Floats
from demur.core.stats import fewest_trials, p_value
from demur_training.calibration.sweep import Sweep


def budget_threshold(budget: Budget, calibration: Sweep) -> float | None:
    """The lowest threshold whose count of referrals passes the exact binomial test, if any."""
    # Referrals only fall as the threshold rises, so these tests need no correction.
    bounds = np.sort(_lowest_bounds(calibration))
    images = len(bounds)
    grid = np.unique(bounds[np.isfinite(bounds)])
    referred = images - np.searchsorted(bounds, grid, side="right")
    passed = p_value(referred, images, budget.max_referred) <= 1 - budget.confidence
    return float(grid[passed][0]) if passed.any() else None


def budget_shortfall(budget: Budget, calibration: Sweep) -> str:
    images, bounds = len(calibration.seen), _lowest_bounds(calibration)
    forced = float(np.isinf(bounds).mean())
    start = (
        f"{images:,} images cannot certify that at most {budget.max_referred * 100:g}% are referred"
    )
    if forced:
        return (
            f"{start}: {forced:.1%} are referred whatever their score, as unfamiliar or by class."
        )
    needed = fewest_trials(budget.max_referred, budget.confidence) * images // len(bounds)
    return f"{start}; about {needed:,} would."


def _lowest_bounds(calibration: Sweep) -> Floats:
    """The threshold that each counted image needs. A missing one is taken to be referred."""
    population = calibration.population
    bounds = calibration.bounds[population.rows].min(axis=1)
    return np.append(bounds, np.full(population.uncounted(calibration.seen), np.inf))
