"""Which score and limit for unfamiliar images refer the most things that a model does not know.

Usage: choose_rule.py CIFAR10 CIFAR100_FOLDER [--model BUNDLE]

It reads the model's validation images and every second CIFAR-100 image, and no test image.
"""

import argparse
from pathlib import Path

import numpy as np

import demur
from demur.images.folders import walk_images
from demur_training.data import Split, load_dataset
from demur_training.data.history import History
from demur_training.tasks.reading import open_source

SCORES = ("predictive_entropy", "mutual_information", "sigma_pred")
SHARES = (0.03, 0.05, 0.07, 0.1, 0.13)
ACCEPTED = 0.85

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("cifar10", type=Path)
parser.add_argument("cifar100", type=Path)
parser.add_argument("--model", default="cifar10")
arguments = parser.parse_args()
model = demur.load(arguments.model)


def measured(pixels):
    results = list(model.assess(pixels))
    scores = {name: np.array([getattr(r.uncertainty, name) for r in results]) for name in SCORES}
    scores["least_confidence"] = np.array([1 - r.prediction.probability for r in results])
    return scores, np.array([result.novelty.value for result in results])


dataset = load_dataset(open_source(arguments.cifar10), model.bundle.manifest.preprocessing)
known, known_novelty = measured(
    dataset.pixels[History.of(model.bundle).splits_of(dataset) == Split.VALIDATION]
)
files = list(walk_images(arguments.cifar100))[::2]
other, other_novelty = measured(np.array([model.read(file) for file in files]))

print(f"Referred, of the CIFAR-100 images, where {ACCEPTED:.0%} of validation images are accepted:")
for score in known:
    for share in SHARES:
        limit = np.quantile(known_novelty, 1 - share)
        threshold = np.quantile(np.where(known_novelty > limit, np.inf, known[score]), ACCEPTED)
        referred = (other_novelty > limit) | (other[score] > threshold)
        print(f"{score}, --max-unfamiliar {share:.0%}: {referred.mean():.1%}")
