"""Mobiny's view of a threshold: predictions are correct or not, and certain or not."""

from dataclasses import dataclass

import numpy as np

from demur.core.schemas import Floats
from demur.core.stats import RiskCurve

POINTS = 60


@dataclass(frozen=True)
class MobinyCurves:
    thresholds: list[float]
    r_cc: list[float]
    # Empty when no prediction is wrong.
    r_iu: list[float]
    ua: list[float]


def mobiny_curves(curve: RiskCurve) -> MobinyCurves:
    images, errors = curve.accepted[-1], curve.errors[-1]
    finite = curve.thresholds[np.isfinite(curve.thresholds)]
    thresholds: Floats = np.linspace(finite[0], finite[-1], POINTS) if len(finite) else finite
    steps = np.searchsorted(curve.thresholds, thresholds, side="right") - 1
    certain, incorrect_certain = curve.accepted[steps], curve.errors[steps]
    correct_certain, incorrect_uncertain = certain - incorrect_certain, errors - incorrect_certain
    return MobinyCurves(
        thresholds.tolist(),
        (correct_certain / certain).tolist(),
        (incorrect_uncertain / errors).tolist() if errors else [],
        ((correct_certain + incorrect_uncertain) / images).tolist(),
    )
