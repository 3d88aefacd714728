"""Keeping small copies of some training images in a bundle, for reviewers to compare with."""

import io

import numpy as np
from PIL import Image

from demur.bundles import EXAMPLES, Bundle
from demur.core.settings import Settings
from demur.images import Pixels
from demur.models.loading import open_predictor
from demur.runtime.familiarity import Examples
from demur_training.calibration.unfamiliar import evenly_by_class, features_of
from demur_training.data.dataset import Dataset, Rows
from demur_training.progress import say
from demur_training.writing import add_file

MOST_EXAMPLES = 1_000
LONGEST_SIDE = 96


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
