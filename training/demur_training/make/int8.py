"""Writing the int8 form of a bundle. Its heads stay float, so the noise acts as it did."""

import math
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray

from demur.bundles import TRUNK, Bundle, member_file
from demur.core.arrays import Answers
from demur.core.errors import OptionError
from demur.core.settings import Settings
from demur.images import Images, Preprocessing
from demur.models.loading import open_predictor
from demur.models.predictor import Predictor
from demur_training.data import Dataset
from demur_training.data.dataset import Rows
from demur_training.data.splits import shuffled
from demur_training.graphs.quantising import quantise
from demur_training.progress import say, warn
from demur_training.writing import rewrite

# Of the images that set the ranges, on which the two forms are also compared.
MOST_IMAGES, FEWEST_IMAGES, MOST_PIXELS = 256, 16, 2**22
WORRYING_CHANGE = 0.1


def to_int8(
    bundle: Bundle, folder: Path, dataset: Dataset, validation: Rows, settings: Settings
) -> Bundle:
    """Write the model to `folder`, which may be its own. It has yet to get its policies."""
    manifest, form = bundle.manifest, bundle.manifest.preprocessing
    count = np.clip(MOST_PIXELS // math.prod(form.shape[:2]), FEWEST_IMAGES, MOST_IMAGES)
    images = dataset.pixels[shuffled(validation, dataset.fingerprints)[:count]]
    trunks = {}
    for name in (member_file(TRUNK, number) for number in range(len(manifest.members))):
        trunk = onnx.load_from_string(bundle.read(name))
        if any(output.name in bundle.task.further_outputs for output in trunk.graph.output):
            raise OptionError("A detector has no int8 form, which would round its boxes.")
        trunks[name] = quantise(trunk, _planes(images, form)).SerializeToString()

    in_float = _answers(open_predictor(bundle, settings, require_noise=False), images)
    int8 = rewrite(bundle, folder, trunks)
    predictor = open_predictor(int8, settings, require_noise=False)
    changed = predictor.task.is_wrong(_answers(predictor, images), in_float).mean()
    message = f"int8 changes the answer for {changed:.1%} of {len(images):,} validation images."
    if changed > WORRYING_CHANGE:
        warn(f"{message} Compare it with the float32 model before you serve it.")
    else:
        say(message)
    return int8


def _planes(images: Images, form: Preprocessing) -> NDArray[np.float32]:
    """The images as the trunk takes them. Other sizes are repeated or cut to fill one tile."""
    rows, columns = np.arange(form.height), np.arange(form.width)
    tiles = [image.take(rows, 0, mode="wrap").take(columns, 1, mode="wrap") for image in images]
    return np.array(tiles, np.float32).transpose(0, 3, 1, 2) / np.float32(255)


def _answers(predictor: Predictor, images: Images) -> Answers:
    return np.concatenate([step.summary.predicted for step in predictor.sample(images)])
