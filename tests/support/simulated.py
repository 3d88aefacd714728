"""Observations whose true risk is known."""

import numpy as np

from demur.schemas.policy import ALL_SCORES
from demur.tasks.classification import Classification
from demur.tasks.task import Summary
from demur_training.calibration.observations import Observations

CLASSES = ("common", "rare")


def observations(scores, wrong, labels=None, unfamiliarity=None):
    labels = np.zeros(len(scores), int) if labels is None else labels
    mean = np.eye(2)[labels ^ wrong]
    return Observations(
        Classification(CLASSES),
        labels,
        Summary(labels ^ wrong, mean, dict.fromkeys(ALL_SCORES, scores)),
        unfamiliarity,
    )


def simulate(generator, count, slope=0.1, rare=0.0, rare_slope=0.0, steps=None, floor=0.0):
    """A score is uniform, and an image is wrong with chance floor + slope * score.

    So the error among images accepted up to t is floor + slope * t / 2. `steps` rounds scores up.
    """
    scores, labels = generator.random(count), (generator.random(count) < rare).astype(int)
    wrong = generator.random(count) < floor + np.where(labels, rare_slope, slope) * scores
    return observations(np.ceil(scores * steps) / steps if steps else scores, wrong, labels)
