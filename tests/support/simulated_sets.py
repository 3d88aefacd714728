"""A classifier whose prediction sets can be tried on as many fresh images as a test wants."""

import numpy as np
from scipy.special import softmax

from demur.tasks.classification import Classification
from demur.tasks.classification.prediction_sets import set_members
from demur.tasks.task import summarise
from demur_training.calibration.observations import Observations

CLASSES = ("a", "b", "c", "d", "hard")
SHARES = (0.3, 0.2, 0.2, 0.2, 0.1)
# How far the true class's logit stands out, in standard deviations.
CLEARNESS = np.array([2, 2, 2, 2, 0.5])


def sample(generator, count, shares=SHARES):
    labels = generator.choice(len(CLASSES), count, p=shares)
    logits = generator.normal(size=(count, len(CLASSES)))
    logits[np.arange(count), labels] += CLEARNESS[labels]
    task = Classification(CLASSES)
    return Observations(task, labels, summarise(task, softmax(2 * logits, axis=1)[:, None]))


def covered(sets, seen):
    members = set_members(sets, seen.summary.mean, seen.summary.predicted)
    return members[np.arange(len(seen)), seen.labels]
