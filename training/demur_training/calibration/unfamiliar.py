"""The check for unfamiliar images, and the training images that it can show as similar.

Both rest on training and validation images only.
"""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from demur.bundles import EXAMPLES, FAMILIARITY, Bundle
from demur.core.arrays import Flags, Floats, Indices
from demur.core.settings import Settings
from demur.images import Pixels, cut_tiles
from demur.models.loading import open_predictor
from demur.models.predictor import Predictor
from demur.runtime.familiarity import Examples, Familiarity, FeatureGroup, compress
from demur_training.calibration.requests import TaskCalibration
from demur_training.calibration.unfamiliar_limit import far_out, limit_for, warn_if_too_few
from demur_training.data.dataset import Dataset, Rows
from demur_training.data.splits import shuffle_keys
from demur_training.progress import progress, say
from demur_training.writing import add_file

Features = NDArray[np.float32]

MOST_TRAINING_IMAGES = 10_000
MOST_VALIDATION_IMAGES = 5_000
# The shares of ordinary images that the whole check refers, and that the distances alone do.
USUAL_SHARE = 0.07
DISTANCE_SHARE = 0.01
# Classes are compared in this many of the deepest layers, which may be twice as wide.
# benchmarks/unfamiliar has the evidence.
CLASS_LAYERS = 2
# A layer whose nearest class is right less often, from 0 for guessing to 1, cannot tell a new one.
LEAST_SKILL = 0.5
FOLDS = 50
# No limit lies above this part of the lowest score of so many images of pure noise.
UNDER_NOISE = 0.9
NOISE_IMAGES = 4
MOST_EXAMPLES = 1_000
LONGEST_SIDE = 96


@dataclass(frozen=True)
class LabelledFeatures:
    features: Features
    labels: Indices
    # Where images have several tiles, a row is a tile, and this is the number of its image.
    images: Indices | None = None


def add_familiarity(
    bundle: Bundle,
    task: TaskCalibration,
    dataset: Dataset,
    training: Rows,
    validation: Rows,
    settings: Settings,
    share: float | None = None,
) -> Bundle:
    """The bundle with a new check that refers `share` of ordinary images.

    Without `share`, that of the check which it replaces is kept.
    """
    predictor = open_predictor(bundle, settings, require_noise=False)
    share = share or chosen_share(bundle)
    fitting = evenly_by_class(dataset, training, MOST_TRAINING_IMAGES)
    spaced = validation[:: math.ceil(len(validation) / MOST_VALIDATION_IMAGES)]
    classes = task.feature_classes(dataset)
    first = _labelled_features(predictor, dataset, fitting, classes)
    second = _labelled_features(predictor, dataset, spaced, classes)
    shape = (NOISE_IMAGES, *bundle.manifest.preprocessing.shape)
    noise = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    of_noise = features_of(predictor, noise, np.arange(NOISE_IMAGES))
    familiarity = fit_familiarity(first, second, bundle.manifest.feature_groups, share, of_noise)
    return add_file(bundle, FAMILIARITY, familiarity.to_bytes())


def _labelled_features(
    predictor: Predictor, dataset: Dataset, rows: Rows, classes: Indices
) -> LabelledFeatures:
    preprocessing = predictor.bundle.manifest.preprocessing
    if not preprocessing.tiled:
        return LabelledFeatures(features_of(predictor, dataset.pixels, rows), classes[rows])
    images, features = [], []
    for number in progress(range(len(rows)), "Measuring features"):
        for tile in cut_tiles(dataset.pixels[rows[number]], preprocessing):
            images.append(number)
            features.append(predictor.source.begin(tile.pixels[None]).features[0])
    return LabelledFeatures(np.array(features), classes[rows[images]], np.array(images))


def chosen_share(bundle: Bundle) -> float | None:
    """The `--max-unfamiliar` that the bundle was made with."""
    if FAMILIARITY not in bundle.manifest.files:
        return None
    return bundle.parse(FAMILIARITY, Familiarity.from_bytes).share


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
    training: LabelledFeatures,
    validation: LabelledFeatures,
    widths: Sequence[int],
    share: float | None = None,
    noise: Features | None = None,
) -> Familiarity:
    fitting, judging = _by_layer(training, widths), _by_layer(validation, widths)
    groups = []
    for index, (layer, held_out) in enumerate(zip(fitting, judging, strict=True)):
        group = _class_gaussians(layer, held_out) if index >= len(widths) - CLASS_LAYERS else None
        groups.append(group or _one_gaussian(layer.features))
    unscaled = Familiarity(tuple(groups), threshold=0, share=share)
    distances = np.transpose(
        [group.measure(layer.features)[0] for group, layer in zip(groups, judging, strict=True)]
    )
    angle = unscaled.distance_and_angle(validation.features)[1]
    if angle is None and training.labels.any():
        say(
            "The layers before the first noise hardly tell the classes apart, so the check for "
            "unfamiliar images will notice odd pixels but no new class."
        )

    # An image is as unfamiliar as its strangest tile.
    images = np.arange(len(distances)) if validation.images is None else validation.images
    odd = far_out(np.maximum.reduceat(distances, np.unique(images, return_index=True)[1]))

    def scaled_by(rows: Flags) -> Familiarity:
        usual = rows & ~odd[images] if (rows & ~odd[images]).any() else rows
        return _scaled(unscaled, distances[usual], None if angle is None else angle[usual])

    # An image looks tamer than a new one under scales that it helped to set, so each is scored
    # under those of the other folds.
    fold, ordinary = images % FOLDS, np.full(images[-1] + 1, -np.inf)
    for number in np.unique(fold):
        check, held_out = scaled_by((fold != number) | (len(ordinary) == 1)), fold == number
        np.maximum.at(
            ordinary, images[held_out], check.unfamiliarity(validation.features[held_out])
        )
    # Odd images count towards the share that is referred, but must not lift a limit to their level.
    ordinary = np.minimum(ordinary, ordinary[~odd].max())
    check = scaled_by(fold >= 0)
    if noise is not None:
        # Scales from few images can put a held-out image beyond noise, which it does not resemble.
        ceiling = UNDER_NOISE * check.unfamiliarity(noise).min()
        if ceiling > check.distance_and_angle(validation.features[~odd[images]])[0].max():
            ordinary = np.minimum(ordinary, ceiling)
    share = share or (DISTANCE_SHARE if angle is None else USUAL_SHARE)
    if unscaled.share:
        warn_if_too_few(len(ordinary), share)
    return replace(check, threshold=limit_for(ordinary, share), ordinary=ordinary)


def _scaled(check: Familiarity, distances: Floats, angle: Floats | None) -> Familiarity:
    """Put each layer's distance, given as (N, layers), and the angle on one scale."""
    # Scaled by its upper tail, each layer gets a like share of the false alarms.
    scales = [_scale(layer, 0.02) for layer in distances.T]
    groups = tuple(
        replace(group, centre=centre, spread=spread)
        for group, (centre, spread) in zip(check.groups, scales, strict=True)
    )
    if angle is None:
        return replace(check, groups=groups)
    # The angle reaches the distances' limit where it has used up the rest of the usual share.
    centres, spreads = np.transpose(scales)
    limit = limit_for(((distances - centres) / spreads).max(axis=1), DISTANCE_SHARE)
    centre, spread = _scale(angle, USUAL_SHARE - DISTANCE_SHARE)
    return replace(check, groups=groups, angle_scale=(centre, spread / max(limit, 1)))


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
    """A Gaussian for each class, with one covariance.

    None if the images are too few, or the layer does not tell their classes apart.
    """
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


def add_examples(bundle: Bundle, dataset: Dataset, training: Rows, settings: Settings) -> Bundle:
    """The bundle with the copies. Its check for unfamiliar images says what is similar."""
    training = training[~dataset.cases[training]]
    if len(training) == 0:
        say("Keeping no training image, since all of them are cases.")
        return bundle
    predictor = open_predictor(bundle, settings, require_noise=False)
    assert predictor.familiarity is not None
    rows = evenly_by_class(dataset, training, MOST_EXAMPLES)
    examples = Examples(
        predictor.familiarity.directions(features_of(predictor, dataset.pixels, rows)),
        dataset.labels[rows],
        tuple(_small_jpeg(dataset.pixels[row]) for row in rows),
    )
    say(f"Keeping {len(rows):,} training images. Whoever has the bundle can see them.")
    return add_file(bundle, EXAMPLES, examples.to_bytes())


def _small_jpeg(pixels: Pixels) -> bytes:
    image = Image.fromarray(np.asarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels))
    image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=90, subsampling=0)
    return buffer.getvalue()
