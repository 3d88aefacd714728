"""The strictest threshold that keeps referrals within a budget."""

import numpy as np

from demur.schemas import Budget, Floats, ScoreName
from demur.stats import fewest_trials, p_value
from demur_training.calibration.risk import Candidates


def budget_threshold(budget: Budget, calibration: Candidates, score: ScoreName) -> float | None:
    """Referrals only fall as the threshold rises, so an order statistic bounds them exactly."""
    images = len(calibration.observations)
    bounds = np.sort(_lowest_bounds(calibration, score))
    grid = np.unique(bounds[np.isfinite(bounds)])
    referred = images - np.searchsorted(bounds, grid, side="right")
    passed = p_value(referred, images, budget.max_referred) <= 1 - budget.confidence
    return float(grid[passed][0]) if passed.any() else None


def budget_shortfall(budget: Budget, calibration: Candidates, score: ScoreName) -> str:
    images = len(calibration.observations)
    forced = float(np.isinf(_lowest_bounds(calibration, score)).mean())
    start = (
        f"{images:,} images cannot certify that at most {budget.max_referred * 100:g}% are referred"
    )
    if forced:
        return (
            f"{start}: {forced:.1%} are referred whatever their score, as unfamiliar or by class."
        )
    return f"{start}; about {fewest_trials(budget.max_referred, budget.confidence):,} would."


def _lowest_bounds(calibration: Candidates, score: ScoreName) -> Floats:
    return np.asarray(calibration.looks(score).bounds.min(axis=1))
