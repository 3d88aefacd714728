"""How much of what a CIFAR-10 model should not know it refers.

Usage: other_sets.py CIFAR10 MNIST BLOOD_CELLS CIFAR100_FOLDER [--model BUNDLE]
"""

import argparse
from pathlib import Path

import numpy as np

import demur
from demur.images.folders import walk_images
from demur_training.data import Split
from demur_training.tasks.classification.figures import add_noise
from demur_training.tasks.reading import open_source

IMAGES = 2_000

parser = argparse.ArgumentParser(description=__doc__)
for name in ("cifar10", "mnist", "blood_cells", "cifar100"):
    parser.add_argument(name, type=Path)
parser.add_argument("--model", default="cifar10")
arguments = parser.parse_args()
model = demur.load(arguments.model)
generator = np.random.default_rng(0)


def sample_of(path):
    source = open_source(path)
    rows = np.flatnonzero(np.isin(source.given_splits, (Split.TEST, Split.UNASSIGNED)))
    chosen = generator.choice(rows, IMAGES, replace=False)
    return np.array([model.read(source.fetch(row)) for row in chosen])


clean = sample_of(arguments.cifar10)
greys = np.arange(256).repeat(3).reshape(-1, 3)
colours = np.concatenate([greys, generator.integers(256, size=(744, 3))]).astype(np.uint8)
sets = {
    "CIFAR-10 test images": clean,
    "Blank images": np.tile(colours[:, None, None], (1, 32, 32, 1)),
    "Test images with noise of variance 0.25": add_noise(clean, 0.25, generator),
    "MNIST digits": sample_of(arguments.mnist),
    "Blood cells": sample_of(arguments.blood_cells),
    "CIFAR-100 sample": np.array([model.read(file) for file in walk_images(arguments.cifar100)]),
}
print("| Set | Images | Referred | As uncertain | As unfamiliar |\n|---|---|---|---|---|")
for name, pixels in sets.items():
    reasons = [result.referral.reasons for result in model.assess(pixels)]
    flags = [(bool(found), "uncertain" in found, "unfamiliar" in found) for found in reasons]
    shares = " | ".join(f"{share:.1%}" for share in np.mean(flags, axis=0))
    print(f"| {name} | {len(pixels):,} | {shares} |")
