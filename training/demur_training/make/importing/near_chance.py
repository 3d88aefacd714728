"""Telling the user why an imported model does little better than guessing."""

import numpy as np
from scipy.optimize import linear_sum_assignment

from demur.core.schemas import Indices
from demur_training.make.importing.network import Network

# Cohen's kappa, which is 0 for guessing and 1 for no errors.
NEAR_CHANCE = 0.25


def near_chance_advice(
    network: Network, labels: Indices, predicted: Indices, things: str = "images"
) -> str | None:
    classes = network.classes
    shares = np.zeros((len(classes), len(classes)))
    np.add.at(shares, (predicted, labels), 1 / len(labels))
    accuracy, chance = shares.trace(), shares.sum(axis=0) @ shares.sum(axis=1)
    if accuracy - chance >= NEAR_CHANCE * (1 - chance):
        return None
    cause = "the preprocessing (--mean, --std, --bgr, --size, --resize)"
    if network.preprocessing.tiled:
        cause = "the preprocessing (--mean, --std, --bgr), images of another scale than it learned,"
    if network.preprocessing.scaling:  # A hub model brings its own preprocessing.
        cause = "that the model learned from other kinds of image,"
    advice = (
        f"Only {accuracy:.0%} of these {things} are classified rightly, and guessing would give "
        f"{chance:.0%}. The likely cause is {cause} or the order of the classes (--classes)."
    )
    order = linear_sum_assignment(shares, maximize=True)[1]
    best = shares[np.arange(len(classes)), order].sum()
    # With few images a class, some order would fit by luck.
    if len(labels) >= 10 * len(classes) and best - chance >= 2 * NEAR_CHANCE * (1 - chance):
        advice += f" --classes {','.join(classes[k] for k in order)} would give {best:.0%}."
    return advice
