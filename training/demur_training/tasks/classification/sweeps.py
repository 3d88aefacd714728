"""How a classifier fares as noise is added to its images, and as T changes."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from demur.core.policy import Policy
from demur.core.stats import Ranking
from demur.images import Pixels
from demur.models.predictor import Predictor
from demur_training.calibration.observations import Observations, observe
from demur_training.calibration.promises import share
from demur_training.data.dataset import Dataset, Rows
from demur_training.reports.metrics import NOISE_VARIANCES
from demur_training.tasks.classification.figures import reliability


@dataclass(frozen=True)
class SweepPoint:
    """Referral is by the default policy."""

    level: float
    accuracy: float
    top_probability: float
    ece: float
    calibration_mse: float
    aurc: float
    referred: float
    error_among_accepted: float | None
    mean_scores: dict[str, float | None]


def add_noise(pixels: Pixels, variance: float, generator: np.random.Generator) -> Pixels:
    noise = generator.normal(0, 255 * variance**0.5, pixels.shape)
    return np.asarray(np.rint(pixels + noise).clip(0, 255), dtype=np.uint8)


def sweep_point(level: float, seen: Observations, policy: Policy) -> SweepPoint:
    # Sweeps make all their draws, as a request that sets T does.
    referred = seen.decide(policy.model_copy(update={"stopping": None})).referred
    calibration = reliability(seen)
    return SweepPoint(
        level=level,
        accuracy=float((~seen.wrong).mean()),
        top_probability=float(np.average(calibration.confidence, weights=calibration.images)),
        ece=calibration.ece,
        calibration_mse=calibration.calibration_mse,
        aurc=Ranking(seen.summary.scores[policy.score], seen.wrong).curve().aurc(),
        referred=float(referred.mean()),
        error_among_accepted=share((seen.wrong & ~referred).sum(), (~referred).sum()),
        mean_scores={
            name: share(np.nansum(values), np.isfinite(values).sum())
            for name, values in seen.summary.scores.items()
        },
    )


def noise_sweep(predictor: Predictor, dataset: Dataset, rows: Rows) -> list[SweepPoint]:
    _, policy = predictor.bundle.policy(None)
    points = []
    for variance in NOISE_VARIANCES:
        noisy = partial(add_noise, variance=variance, generator=np.random.default_rng(0))
        seen = observe(predictor, dataset, rows, f"Noise of variance {variance}", change=noisy)
        points.append(sweep_point(variance, seen, policy))
    return points
