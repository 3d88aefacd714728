"""Fitting the check for unfamiliar images, on training and validation images only."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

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
from demur.schemas import Floats, Indices
from demur_training.calibration.unfamiliar_limit import limit_for
from demur_training.datasets.dataset import Dataset, Rows
from demur_training.datasets.splits import shuffle_keys
from demur_training.progress import progress, say
from demur_training.writing import add_file

Features = NDArray[np.float32]

MOST_TRAINING_IMAGES = 10_000
MOST_VALIDATION_IMAGES = 5_000
# The shares of ordinary images that the whole check refers, and that the distances alone do.
USUAL_SHARE = 0.07
DISTANCE_SHARE = 0.01
# Classes are compared in this many of the deepest layers. benchmarks/unfamiliar has the evidence.
CLASS_LAYERS = 2
# A layer whose nearest class is right less often, from 0 for guessing to 1, cannot tell a new one.
LEAST_SKILL = 0.5


@dataclass(frozen=True)
class LabelledFeatures:
    features: Features
    labels: Indices


def add_familiarity(
    bundle: Bundle, dataset: Dataset, training: Rows, validation: Rows, settings: Settings
) -> Bundle:
    predictor = open_predictor(bundle, settings, require_noise=False)
    fitting = evenly_by_class(dataset, training, MOST_TRAINING_IMAGES)
    spaced = validation[:: -(-len(validation) // MOST_VALIDATION_IMAGES)]
    first, second = (
        LabelledFeatures(features_of(predictor, dataset.pixels, rows), dataset.labels[rows])
        for rows in (fitting, spaced)
    )
    familiarity = fit_familiarity(first, second, bundle.manifest.feature_groups)
    return add_file(bundle, FAMILIARITY, familiarity.to_bytes())


def evenly_by_class(dataset: Dataset, rows: Rows, most: int) -> Rows:
    """A random choice in which the classes take turns, so that no rare one is missed."""
    rows = rows[np.lexsort((shuffle_keys(dataset.fingerprints[rows], 0), dataset.labels[rows]))]
    labels = dataset.labels[rows]
    turn = np.arange(len(rows)) - np.searchsorted(labels, labels)
    return np.sort(rows[np.argsort(turn, kind="stable")[:most]])


def features_of(predictor: Predictor, pixels: Pixels, rows: Rows) -> Features:
    step = predictor.step_size(1)
    starts = progress(range(0, len(rows), step), "Measuring features")
    return np.concatenate(
        [predictor.source.begin(pixels[rows[s : s + step]]).features for s in starts]
    )


def fit_familiarity(
    training: LabelledFeatures, validation: LabelledFeatures, widths: Sequence[int]
) -> Familiarity:
    fitting, judging = _by_layer(training, widths), _by_layer(validation, widths)
    groups = []
    for index, (layer, held_out) in enumerate(zip(fitting, judging, strict=True)):
        group = _class_gaussians(layer, held_out) if index >= len(widths) - CLASS_LAYERS else None
        group = group or _one_gaussian(layer.features)
        # Scaled by its upper tail, each layer gets a like share of the false alarms.
        centre, spread = _scale(group.measure(held_out.features)[0], 0.02)
        groups.append(replace(group, centre=centre, spread=spread))

    check, share = Familiarity(tuple(groups), threshold=0), DISTANCE_SHARE
    distance, angle = check.distance_and_angle(validation.features)
    if angle is None:
        say(
            "The layers before the first noise hardly tell the classes apart, so the check for "
            "unfamiliar images will notice odd pixels but no new class."
        )
    else:
        # The angle reaches the distances' limit where it has used up the rest of the share.
        centre, spread = _scale(angle, USUAL_SHARE - DISTANCE_SHARE)
        spread /= max(limit_for(distance, DISTANCE_SHARE), 1)
        check, share = replace(check, angle_scale=(centre, spread)), USUAL_SHARE
    ordinary = check.unfamiliarity(validation.features)
    return replace(check, threshold=limit_for(ordinary, share), ordinary=ordinary)


def _by_layer(images: LabelledFeatures, widths: Sequence[int]) -> list[LabelledFeatures]:
    parts = np.split(compress(images.features), np.cumsum(widths)[:-1], axis=1)
    return [LabelledFeatures(part, images.labels) for part in parts]


def _scale(values: Floats, tail: float) -> tuple[float, float]:
    """The median, and how far above it the highest `tail` of the values begin."""
    centre, high = np.quantile(values, [0.5, 1 - tail])
    return float(centre), max(float(high - centre), 1e-3)


def _one_gaussian(features: Features) -> FeatureGroup:
    mean = features.mean(axis=0, dtype=np.float64)
    return FeatureGroup(mean.astype(np.float32), _whitening(features - mean))


def _class_gaussians(
    training: LabelledFeatures, validation: LabelledFeatures
) -> FeatureGroup | None:
    """None if the images are too few, or the layer does not tell their classes apart."""
    present, numbers = np.unique(training.labels, return_inverse=True)
    if not 2 <= len(present) <= len(numbers) / 2:
        return None
    means = np.array(
        [training.features[numbers == k].mean(axis=0, dtype=float) for k in range(len(present))]
    )
    # Seen from the mean of the images, a class that has most of them would have no direction.
    origin = means.mean(axis=0).astype(np.float32)
    group = FeatureGroup(origin, _whitening(training.features - means[numbers]))
    group = replace(group, classes=group.whiten(means.astype(np.float32)))
    cosines, chance = group.measure(validation.features)[1], 1 / len(present)
    assert cosines is not None
    accuracy = np.mean(present[cosines.argmax(axis=1)] == validation.labels)
    return group if accuracy - chance >= LEAST_SKILL * (1 - chance) else None


def _whitening(deviations: Floats) -> Features:
    count, width = deviations.shape
    sd = deviations.std(axis=0)
    # A floor, or a channel that is dead in training would raise an alarm at its first flicker.
    sd = np.maximum(sd, 0.1 * sd.mean() + 1e-6)
    standard = deviations / sd
    # The fewer the images, the less their correlations are believed.
    shrinkage = max(0.01, width / (width + 4 * count))
    covariance = (1 - shrinkage) * standard.T @ standard / count + shrinkage * np.eye(width)
    variances, axes = np.linalg.eigh(covariance)
    return np.ascontiguousarray(axes / np.sqrt(variances) / sd[:, None], np.float32)
