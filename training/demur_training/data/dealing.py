"""Dealing labelled images to the jobs that `demur import` has for them."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from demur.core.errors import DataError
from demur_training.data import Dataset, Split
from demur_training.data.splits import one_per_cluster, shuffle_keys

# Training images fit the posterior and the check for unfamiliar images. Validation images fit the
# prior and choose the thresholds to test. Neither kind ever certifies.
SHARES = {Split.TRAINING: 0.25, Split.VALIDATION: 0.15, Split.CALIBRATION: 0.4, Split.TEST: 0.2}

# In retraining every image has its job, and the validation images are no fair sample.
AS_GIVEN = dict.fromkeys(SHARES, 0.0) | {Split.VALIDATION: 1.0}


def deal_roles(
    dataset: Dataset, seed: int, shares: Mapping[Split, float] = SHARES
) -> NDArray[np.int8]:
    """A `Split` for each image. Groups and duplicates stay together.

    The model may have learned from whatever the data calls training images, so those only fit.
    The data's own calibration and test splits are kept, if images are left for the other jobs.
    """
    clusters = dataset.clusters
    given = np.where(dataset.reviewed, Split.TRAINING, dataset.given_splits)
    roles = np.full(clusters.max() + 1, Split.UNASSIGNED, dtype=np.int8)
    np.maximum.at(roles, clusters, given)
    roles[clusters[given == Split.TRAINING]] = Split.TRAINING
    for split in (Split.VALIDATION, Split.TEST, Split.CALIBRATION):
        if split == Split.VALIDATION or not (roles == Split.UNASSIGNED).any():
            roles[roles == split] = Split.UNASSIGNED

    leaders = one_per_cluster(np.arange(len(dataset)), clusters, dataset.fingerprints)
    leaders = leaders[np.argsort(shuffle_keys(dataset.fingerprints[leaders], seed))]
    free = clusters[leaders][roles[clusters[leaders]] == Split.UNASSIGNED]
    # A few given images, such as reviewed cases, do not spare the rest from doing that job.
    wanted = {
        split: max(0, share * len(free) - (roles == split).sum()) for split, share in shares.items()
    }
    ends = np.cumsum(list(wanted.values())) / max(sum(wanted.values()), 1e-9) * len(free)
    for split, dealt in zip(shares, np.split(free, np.rint(ends[:-1]).astype(int)), strict=True):
        roles[dealt] = split
    if not np.isin(list(shares), roles).all():
        raise DataError(
            f"Only {len(free):,} independent images here are outside a training split, which is "
            "too few to calibrate and test. Give images that the model did not learn from."
        )
    return dataset.settle(roles[clusters])
