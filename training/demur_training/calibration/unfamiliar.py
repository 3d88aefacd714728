"""Fitting the check for unfamiliar images, on training and validation images only."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from demur.bundles import FAMILIARITY, Bundle
from demur.images import Pixels
from demur.offline import (
    Familiarity,
    FeatureGroup,
    Predictor,
    Settings,
    compress,
    open_predictor,
)
from demur_training.datasets.dataset import Rows
from demur_training.progress import progress
from demur_training.writing import add_file

Features = NDArray[np.float32]

MOST_TRAINING_IMAGES = 10_000
# The share of ordinary images that the check refers.
FALSE_ALARMS = 0.01


def add_familiarity(
    bundle: Bundle, pixels: Pixels, training: Rows, validation: Rows, settings: Settings
) -> Bundle:
    predictor = open_predictor(bundle, settings, require_noise=False)
    spaced = training[:: -(-len(training) // MOST_TRAINING_IMAGES)]
    familiarity = fit_familiarity(
        features_of(predictor, pixels, spaced),
        features_of(predictor, pixels, validation),
        bundle.manifest.feature_groups,
    )
    return add_file(bundle, FAMILIARITY, familiarity.to_bytes())


def features_of(predictor: Predictor, pixels: Pixels, rows: Rows) -> Features:
    step = predictor.step_size(1)
    starts = progress(range(0, len(rows), step), "Measuring features")
    return np.concatenate(
        [predictor.source.begin(pixels[rows[s : s + step]]).features for s in starts]
    )


def fit_familiarity(training: Features, validation: Features, widths: Sequence[int]) -> Familiarity:
    cuts = np.cumsum(widths)[:-1]
    parts = (np.split(compress(features), cuts, axis=1) for features in (training, validation))
    unscaled = Familiarity(tuple(map(_fit_group, *parts)), threshold=0)
    distances = unscaled.unfamiliarity(validation)
    return replace(
        unscaled, threshold=float(np.quantile(distances, 1 - FALSE_ALARMS, method="higher"))
    )


def _fit_group(training: Features, validation: Features) -> FeatureGroup:
    count, width = training.shape
    mean, sd = training.mean(axis=0, dtype=np.float64), training.std(axis=0, dtype=np.float64)
    # A floor, or a channel that is dead in training would raise an alarm at its first flicker.
    sd = np.maximum(sd, 0.1 * sd.mean() + 1e-6)
    standard = (training - mean) / sd
    # The fewer the images, the less their correlations are believed.
    shrinkage = max(0.01, width / (width + 4 * count))
    covariance = (1 - shrinkage) * standard.T @ standard / count + shrinkage * np.eye(width)
    variances, axes = np.linalg.eigh(covariance)
    whitening = axes / np.sqrt(variances) / sd[:, None]
    group = FeatureGroup(mean.astype(np.float32), whitening.astype(np.float32))
    # Scaled by its upper tail, each layer gets a like share of the false alarms.
    centre, high = np.quantile(group.excess(validation), [0.5, 0.98])
    return replace(group, centre=float(centre), spread=max(float(high - centre), 1e-3))
