"""Which images do which job. Every command that takes labelled images has them dealt here.

Groups and duplicates always stay together, and an image that a model has learned from never
certifies or tests it.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from demur.core.arrays import Flags
from demur.core.errors import DataError
from demur_training.data.dataset import Dataset, Rows
from demur_training.data.history import History
from demur_training.data.splits import (
    SPLITS,
    Split,
    choosing_share,
    guide_flags,
    most_protected,
    one_per_cluster,
    shuffled,
)
from demur_training.data.studies import by_study
from demur_training.progress import say, warn

# An imported network's training images fit the draws and the check for unfamiliar images. Neither
# needs many, but each would be at home with an image that it was fitted to, so none can certify.
MOST_FITTING, FITTING_A_CLASS = 0.25, 10
MOST_VALIDATING = 0.15
# Test images from the same lot as those that certify would show no change in the images. So they
# are set aside only where certifying can spare them.
TEST_SHARE, AMPLE_CERTIFYING = 0.2, 5_000


@dataclass(frozen=True)
class SplitData:
    """A dataset, and the `Split` of each of its images."""

    dataset: Dataset
    splits: NDArray[np.int8]

    def rows(self, split: Split) -> Rows:
        return np.flatnonzero(self.dataset.settle(self.splits) == split)

    @cached_property
    def sizes(self) -> dict[Split, int]:
        return {split: len(self.rows(split)) for split in SPLITS}

    def moving(self, images: Flags, to: Split) -> Self:
        return replace(self, splits=np.where(images, to, self.splits).astype(np.int8))

    def say_sizes(self) -> None:
        sizes = [f"{split.name.lower()} {size:,}" for split, size in self.sizes.items() if size]
        say(f"Splits: {', '.join(sizes)}.")
        if self.dataset.source.studies:
            studies = by_study(self.dataset)
            certifying = len(studies.leaders(self.rows(Split.CALIBRATION)))
            say(f"{certifying:,} studies certify. {studies.rule.describe()}")


def deal_for_training(dataset: Dataset, seed: int, continued: History | None = None) -> SplitData:
    """Stratified splits. The images and groups of a run that is `continued` keep theirs."""
    if continued is None:
        return SplitData(dataset, dataset.split(seed))
    before = continued.splits_of(dataset)
    new = before == Split.UNASSIGNED
    for split in (Split.VALIDATION, Split.TRAINING):
        before[new & continued.touches(dataset, split)] = split
    # What the data holds out must not train just because its group did.
    held_out = new & (dataset.given_splits > Split.TRAINING) & (before == Split.TRAINING)
    return SplitData(dataset, dataset.split(seed, before)).moving(held_out, Split.LEFT_OUT)


def import_shares(images: int, classes: int, *, fits: bool = True) -> dict[Split, float]:
    """Each job's share of so many independent images. Nothing `fits` to a table's scores."""
    shares = {Split.VALIDATION: choosing_share(images, MOST_VALIDATING)}
    if fits:
        fitting = choosing_share(images, MOST_FITTING, FITTING_A_CLASS * classes)
        shares = {Split.TRAINING: fitting} | shares
    rest = 1 - sum(shares.values())
    if (rest - TEST_SHARE) * images < AMPLE_CERTIFYING:
        return shares | {Split.CALIBRATION: rest}
    return shares | {Split.CALIBRATION: rest - TEST_SHARE, Split.TEST: TEST_SHARE}


def deal_for_import(
    dataset: Dataset, seed: int, *, fits: bool = True, as_given: bool = False
) -> SplitData:
    """Splits for a model that was trained elsewhere.

    It may have learned from whatever the data calls training images, so those only fit.
    The data's own calibration and test splits are kept, if images are left for the other jobs.
    In retraining every image has its job `as_given`, and the validation images are no fair sample.
    """
    clusters = dataset.clusters
    given = np.where(dataset.reviewed, Split.TRAINING, dataset.given_splits)
    of_cluster = most_protected(clusters, given)
    of_cluster[clusters[given == Split.TRAINING]] = Split.TRAINING
    for split in (Split.VALIDATION, Split.TEST, Split.CALIBRATION):
        if split == Split.VALIDATION or not (of_cluster == Split.UNASSIGNED).any():
            of_cluster[of_cluster == split] = Split.UNASSIGNED

    leaders = independent(dataset, np.arange(len(dataset)))
    order = clusters[shuffled(leaders, dataset.fingerprints, seed)]
    free = order[of_cluster[order] == Split.UNASSIGNED]
    shares = import_shares(len(free), len(dataset.source.classes), fits=fits)
    jobs = shares.keys() - {Split.TEST}
    if as_given:
        shares = {Split.VALIDATION: 1.0}
    # A few given images, such as reviewed cases, do not spare the rest from doing that job.
    wanted = [
        max(0, share * len(free) - (of_cluster == split).sum()) for split, share in shares.items()
    ]
    ends = np.cumsum(wanted) / max(sum(wanted), 1e-9) * len(free)
    for split, dealt in zip(shares, np.split(free, np.rint(ends[:-1]).astype(int)), strict=True):
        of_cluster[dealt] = split
    if not np.isin(list(jobs), of_cluster).all():
        raise DataError(
            f"Only {len(free):,} independent images here are outside a training split, which is "
            "too few to calibrate on. Give images that the model did not learn from."
        )
    return SplitData(dataset, dataset.settle(of_cluster[clusters]))


def deal_as_before(dataset: Dataset, history: History, *, trained_here: bool) -> SplitData:
    """Each image keeps the job that it had for a bundle. Any new ones train."""
    recorded = history.splits_of(dataset)
    new = recorded == Split.UNASSIGNED
    if new.all():
        return deal_for_training(dataset, 0) if trained_here else deal_for_import(dataset, 0)
    given = np.maximum(dataset.given_splits, Split.TRAINING)
    return SplitData(dataset, np.where(new, given, recorded).astype(np.int8))


def deal_for_thresholds(dataset: Dataset, history: History) -> SplitData:
    """The data's own splits, but what the model has seen may only go on validating."""
    splits = most_protected(dataset.clusters, dataset.given_splits)[dataset.clusters]
    seen = history.touches(dataset, Split.TRAINING, Split.VALIDATION)
    splits[seen] = Split.LEFT_OUT
    splits[seen & (dataset.given_splits == Split.VALIDATION)] = Split.VALIDATION
    return SplitData(dataset, splits)


def choose_calibration_rows(
    dataset: Dataset, history: History, needs_guide: bool
) -> tuple[Rows, Rows, Rows]:
    """The (guide, calibration, test) rows. None is an image that the model was trained on."""
    if len(history.used[Split.TRAINING]) == 0:
        warn("The bundle has no record of its training images. Make sure that none is among these.")
    trained = history.touches(dataset, Split.TRAINING)
    validated = history.touches(dataset, Split.VALIDATION) & ~trained
    seen = int((trained | validated).sum())
    if seen:
        warn(
            f"Leaving out {seen:,} images that the model was trained or validated on, or that "
            "share a group with one."
        )
    usable = ~(trained | validated)
    reviewed = int((dataset.reviewed & usable).sum())
    if reviewed and not dataset.source.biased:
        warn(f"Leaving out {reviewed:,} reviewed cases, which are no random sample.")
        # Their groups stay, or the sample would lose the groups with hard images.
        usable &= ~dataset.reviewed
    named_training = _named_training(dataset, history) & usable
    if named_training.any():
        warn(f"Leaving out {named_training.sum():,} images that the data names as training images.")
    usable &= ~named_training
    testing = history.touches(dataset, Split.TEST) | (dataset.given_splits == Split.TEST)
    testing = np.isin(dataset.clusters, dataset.clusters[testing])
    test = np.flatnonzero(testing & usable)
    if len(test):
        say(f"Keeping {len(test):,} test images apart, to check the promise on.")
    rows = np.flatnonzero(usable & ~testing)
    if len(np.unique(dataset.clusters[rows])) < 2:
        raise DataError(
            f"Of {len(dataset):,} images, fewer than two are left to calibrate on; the others are "
            "training, validation or test images, or are not independent. Give images that the "
            "model has not seen, in a folder of their own or as a validation or calibration split."
        )
    if not needs_guide:
        return rows[:0], rows, test
    # The validation images are a good guide only to images from the same data.
    if validated.any() and history.touches(dataset, Split.CALIBRATION)[rows].mean() > 0.5:
        return np.flatnonzero(validated), rows, test
    guiding = guide_flags(rows, dataset.clusters, dataset.fingerprints)
    say(f"Setting {int(guiding.sum()):,} images aside to choose which thresholds to test.")
    return rows[guiding], rows[~guiding], test


def _named_training(dataset: Dataset, history: History) -> Flags:
    """The data's own training split and its groups, but for what `demur train` held out of it."""
    named = dataset.given_splits == Split.TRAINING
    # Only `demur train` records validation images.
    if len(history.used[Split.VALIDATION]):
        named &= ~history.touches(dataset, Split.CALIBRATION, Split.TEST)
    in_group = np.isin(dataset.clusters, dataset.clusters[named & ~dataset.reviewed])
    return np.asarray(named | in_group)


def choose_test_rows(dataset: Dataset, history: History) -> Rows:
    """The data's own test split, else the bundle's recorded one, else all that it never used."""
    chosen, which = dataset.given_splits == Split.TEST, "the data's test split"
    recorded = history.splits_of(dataset)
    if not chosen.any():
        chosen, which = recorded == Split.TEST, "the recorded test split"
        # A stray duplicate of a test image does not make this the data that was split.
        if not history.touches(dataset, Split.TRAINING).any() or not chosen.any():
            chosen, which = np.ones(len(dataset), dtype=bool), "all of the data"
    chosen &= ~dataset.unknown
    reviewed = int((chosen & dataset.reviewed).sum())
    if 0 < reviewed < chosen.sum():
        warn(f"Leaving out {reviewed:,} reviewed cases, which lean to hard images.")
        chosen &= ~dataset.reviewed
    used = history.touches(dataset, Split.TRAINING, Split.VALIDATION, Split.CALIBRATION) & chosen
    if used.sum() == chosen.sum():
        certifying = (recorded == Split.CALIBRATION) & ~dataset.unknown
        is_own_data = certifying.any() and (recorded == Split.VALIDATION).any()
        if is_own_data and len(history.used[Split.TEST]) == 0:
            say("Evaluating on the calibration images, since the bundle has no test split.")
            return np.flatnonzero(certifying)
        raise DataError("The bundle was trained or calibrated on all these images; use others.")
    if used.any():
        warn(
            f"Leaving out {int(used.sum()):,} images that the bundle was trained or calibrated "
            "on, or that share a group with one."
        )
    rows = np.flatnonzero(chosen & ~used)
    say(f"Evaluating on {which}: {len(rows):,} images.")
    return rows


def choose_validation_rows(dataset: Dataset, history: History, most: int) -> Rows:
    """The recorded validation images if there are any here, and else images not yet used."""
    allowed = ~history.touches(dataset, Split.TRAINING, Split.TEST)
    allowed &= (dataset.given_splits < Split.CALIBRATION) & ~dataset.unknown
    # Validation images that guided a calibration are recorded under both, but certified nothing.
    recorded = allowed & history.touches(dataset, Split.VALIDATION)
    unused = allowed & ~history.touches(dataset, Split.CALIBRATION)
    rows = np.flatnonzero(recorded if recorded.any() else unused)
    if len(rows) == 0:
        raise DataError("All these images are training, calibration or test images; use others.")
    return some_rows(dataset, independent(dataset, rows), most)


def independent(dataset: Dataset, rows: Rows) -> Rows:
    """One of `rows` from each group or set of duplicates."""
    return one_per_cluster(rows, dataset.clusters, dataset.fingerprints)


def some_rows(dataset: Dataset, rows: Rows, most: int) -> Rows:
    """At most `most` of `rows`, in order. The choice is random, and the same in every run."""
    return np.sort(shuffled(rows, dataset.fingerprints)[:most])
