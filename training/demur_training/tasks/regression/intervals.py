"""Fitting how many standard deviations a value's interval must reach."""

import numpy as np

from demur.core.arrays import Floats
from demur.core.policy import Intervals
from demur.core.stats import conformal_floor, fewest_for_floor
from demur_training.calibration.observations import Observations
from demur_training.progress import warn

USUAL_COVERAGE = 0.9


def deviations_off(seen: Observations) -> Floats:
    """Each error in the image's own standard deviations; infinity without an answer or a truth."""
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = np.abs(seen.summary.predicted - seen.labels) / seen.summary.scores["total"]
    return np.where(np.isnan(ratios) | seen.is_unknown, np.inf, ratios)


def fit_intervals(seen: Observations, coverage: float) -> Intervals | None:
    """Split conformal intervals on normalised errors (Lei and others, 2018)."""
    errors = np.append(deviations_off(seen), np.full(seen.lost, np.inf))
    deviations = -conformal_floor(-errors, coverage)
    start, needed = f"Intervals with {coverage * 100:g}% coverage", fewest_for_floor(coverage)
    if len(seen) < needed:
        warn(f"{start} need {needed:,} images. There are {len(seen):,}, so replies will have none.")
    elif not np.isfinite(deviations):
        warn(f"{start} cannot be fitted: too many images have no usable answer, or no verdict.")
    else:
        return Intervals(coverage=coverage, deviations=deviations)
    return None
