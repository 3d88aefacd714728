"""A policy's limit for unfamiliar images, which never rests on the images that certify it."""

import math

import numpy as np

from demur.core.arrays import Flags, Floats
from demur.core.errors import DataError
from demur.core.policy import Budget
from demur.core.stats import p_value
from demur.runtime.familiarity import Familiarity
from demur_training.calibration.observations import Observations
from demur_training.calibration.requests import Request
from demur_training.progress import warn

# Unless more is asked for, the check takes at most this part of a budget's referrals.
PART_OF_BUDGET = 0.5
# Tukey's fence for values that are "far out", in interquartile ranges above the upper quartile.
FENCE = 3
# Where more than this share of the images lie beyond it, they are a kind of image and no oddity.
MOST_ODD = 0.1


def far_out(values: Floats) -> Flags:
    """Which of (N, measures) rows are odd, such as a blank image among the validation images."""
    low, high = np.quantile(values, [0.25, 0.75], axis=0)
    beyond = values > high + FENCE * (high - low)
    are_few = beyond.sum(axis=0) <= math.ceil(MOST_ODD * len(values))
    odd = np.asarray((beyond & are_few).any(axis=1))
    return np.zeros_like(odd) if odd.all() else odd


def limit_for(ordinary: Floats, share: float) -> float:
    """The lowest of these scores that one more like them exceeds with a chance of at most `share`.

    If they are too few for that, it is the highest.
    """
    rank = max(1, math.floor((len(ordinary) + 1) * share + 1e-9))
    return float(np.sort(ordinary)[-rank])


def warn_if_too_few(images: int, share: float) -> None:
    if (images + 1) * share < 1:
        warn(
            f"{images:,} images are too few to set --max-unfamiliar {share * 100:g}%; "
            f"expect {1 / (images + 1):.1%} to be referred as unfamiliar."
        )


def choose_limit(
    request: Request, check: Familiarity | None, guide: Observations, calibration_images: int
) -> float | None:
    if check is None:
        return None
    share = request.max_unfamiliar
    if share:
        assert guide.unfamiliarity is not None
        scores = guide.unfamiliarity[np.isfinite(guide.unfamiliarity)]
        if len(scores) == 0:
            raise DataError("The model gives NaN or infinity for these images.")
        warn_if_too_few(len(scores), share)
        # Odd images must not lift the limit above all that the bundle knows as ordinary.
        usual = np.append(scores[~far_out(scores[:, None])], check.ordinary)
        return min(limit_for(scores, share), float(usual.max()))
    limit = check.threshold
    if request.budget:
        share = PART_OF_BUDGET * _certifiable_share(request.budget, calibration_images)
        limit = max(limit, limit_for(check.ordinary, share))
    if request.study and guide.unfamiliarity is not None:
        # The strangest of several images passes the limit for one far more often.
        share = float(np.mean(check.ordinary > limit))
        limit = max(limit, limit_for(np.nan_to_num(guide.unfamiliarity, posinf=0), share))
    return limit


def _certifiable_share(budget: Budget, images: int) -> float:
    """The largest share of so many images that can be referred, with the budget still certified."""
    counts = np.arange(1, images + 1)
    return float(np.mean(p_value(counts, images, budget.max_referred) <= 1 - budget.confidence))
