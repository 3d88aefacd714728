"""Data for a model that learns from good parts alone: its two classes, and each image's job."""

from dataclasses import replace
from typing import TypeVar

import numpy as np

from demur.cells import loose_spelling, some
from demur.core.errors import DataError
from demur_training.data.dataset import Dataset
from demur_training.data.dealing import SplitData, independent
from demur_training.data.source import Source
from demur_training.data.splits import Split, most_protected, shuffled
from demur_training.data.studies import by_study

AnySource = TypeVar("AnySource", bound=Source)

GOOD, DEFECTIVE = 0, 1
ANOMALOUS = "anomalous"
# Each held-out split's share of the good parts, and the number past which more only cost time.
GOOD_HELD_OUT = {Split.VALIDATION: (0.15, 200), Split.CALIBRATION: (0.35, 2_000)}
# Defects are too scarce to set any aside for a report.
VALIDATING = 0.2


def two_classes(labels: tuple[str, ...], normal: str) -> tuple[str, str]:
    """The normal class, and the one other label or else `anomalous`."""
    others = [name for name in labels if loose_spelling(name) != loose_spelling(normal)]
    if len(others) == len(labels):
        raise DataError(f"--normal: no image is labelled '{normal}'; there are {some(labels, 30)}.")
    (good,) = set(labels).difference(others)
    if len(others) != 1 and loose_spelling(good) == ANOMALOUS:
        raise DataError(f"--normal names the good parts, which cannot be called '{good}'.")
    return good, others[0] if len(others) == 1 else ANOMALOUS


def merging_defects(source: AnySource, classes: tuple[str, ...]) -> AnySource:
    """The source with these two classes, of which the second takes every label but the first."""
    is_defect = [loose_spelling(name) != loose_spelling(classes[GOOD]) for name in source.classes]
    labels = np.array(is_defect, dtype=np.int64)[source.labels]
    if source.studies and source.combine in (None, "any"):
        source = replace(source, combine=f"any:{classes[GOOD]}")
    return replace(source, classes=classes, labels=labels, classes_fixed=True, numbered=False)


def deal_good_parts(dataset: Dataset, seed: int, *, learns: bool = True) -> SplitData:
    """Splits in which every defect validates or certifies, unless the data holds it for testing.

    A group is dealt by the class of the image or study that will count for it, so each class stays
    a random sample of itself. The mix of the classes does not: see `calibration/good_parts.py`.
    A model that `learns` nothing here may have learned from the data's own training split.
    """
    clusters, given = dataset.clusters, dataset.given_splits
    of_cluster = most_protected(clusters, given)
    of_cluster[of_cluster < Split.CALIBRATION] = Split.UNASSIGNED
    if not learns:
        of_cluster[clusters[given == Split.TRAINING]] = Split.TRAINING
    is_biased = dataset.reviewed & (not dataset.source.biased)
    units = by_study(dataset) if dataset.source.studies else dataset
    counted = independent(units, units.leaders(np.flatnonzero(~is_biased)))
    leaders = shuffled(counted, dataset.fingerprints, seed)
    leaders = leaders[of_cluster[clusters[leaders]] == Split.UNASSIGNED]
    # An image without a verdict may be a defect, so it must be as likely to certify.
    may_be_defect = ((units.labels == DEFECTIVE) | dataset.unknown)[leaders]
    has_own_calibration = (given == Split.CALIBRATION).any()
    for are_defects in (False, True):
        free = clusters[leaders[may_be_defect == are_defects]]
        validating, certifying = round(VALIDATING * len(free)), len(free)
        if learns and not are_defects:
            validating, certifying = (
                min(round(share * len(free)), most) for share, most in GOOD_HELD_OUT.values()
            )
        if has_own_calibration:
            validating, certifying = (len(free) if are_defects else validating), 0
        of_cluster[free[:validating]] = Split.VALIDATION
        of_cluster[free[validating : validating + certifying]] = Split.CALIBRATION
    of_cluster[of_cluster == Split.UNASSIGNED] = Split.TRAINING
    data = SplitData(dataset, dataset.settle(of_cluster[clusters]))
    data = data.moving(is_biased & (data.splits > Split.VALIDATION), Split.LEFT_OUT)
    return checked(without_defects_in_training(data) if learns else data, learns=learns)


def without_defects_in_training(data: SplitData) -> SplitData:
    """A defect that would train validates instead, and so does the rest of its group."""
    dataset, training = data.dataset, data.splits == Split.TRAINING
    tainted = dataset.clusters[training & (dataset.labels == DEFECTIVE)]
    return data.moving(training & np.isin(dataset.clusters, tainted), Split.VALIDATION)


def checked(data: SplitData, *, learns: bool = True) -> SplitData:
    """Raise a `DataError` unless every job has a good part."""
    dataset = data.dataset
    jobs = {Split.VALIDATION: "to set the scale of the scores", Split.CALIBRATION: "to certify"}
    for split, job in (jobs | ({Split.TRAINING: "to learn from"} if learns else {})).items():
        if not (dataset.labels[data.rows(split)] == GOOD).any():
            tainted = dataset.clusters[dataset.labels == DEFECTIVE]
            raise DataError(
                f"No '{dataset.source.classes[GOOD]}' image is left {job}: the data has "
                f"{len(np.setdiff1d(dataset.clusters, tainted)):,} independent images or groups "
                "without a defect. Add some, or use smaller groups."
            )
    return data
