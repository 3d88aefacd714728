"""Which classes a policy's prediction set holds. Serving, calibration and reports all ask here."""

from collections.abc import Sequence

import numpy as np

from demur.core.arrays import Flags, Floats, Indices
from demur.core.policy import PredictionSets


def set_members(sets: PredictionSets, mean: Floats, predicted: Indices) -> Flags:
    """For (N, K) probabilities and N answers, whether each class is in each image's set."""
    # A probability that is NaN rules no class out.
    members = ~(mean < np.array(sets.floors))
    # Without the answer, the most doubtful images would get an empty set.
    members[np.arange(len(mean)), predicted] = True
    return members


def named_set(
    sets: PredictionSets, mean: Floats, predicted: int, classes: Sequence[str]
) -> tuple[str, ...]:
    """One image's set, likeliest class first."""
    held = set_members(sets, mean[None], np.array([predicted]))[0]
    order = np.argsort(-mean, kind="stable")
    return tuple(classes[number] for number in order[held[order]])
