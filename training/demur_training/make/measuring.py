"""Every figure of a report, measured through the served path."""

from collections.abc import Callable

import numpy as np

from demur.core.errors import DataError
from demur.models.predictor import Predictor
from demur.tasks import TaskName
from demur_training.data import Dataset, Split
from demur_training.data.dataset import Rows
from demur_training.data.history import History
from demur_training.progress import say, warn
from demur_training.reports.metrics import Evaluation, Metrics
from demur_training.tasks.classification.report import measure_classes
from demur_training.tasks.regression.report import measure_numbers
from demur_training.tasks.segmentation.report import measure_masks

__all__ = ["Evaluation", "Metrics", "choose_test_rows", "measure"]

SWEEP_IMAGES = 1_000
# Each task also has a template of its name.
MEASURES: dict[TaskName, Callable[[Predictor, Dataset, Rows, int, bool], Evaluation]] = {
    "classification": measure_classes,
    "segmentation": measure_masks,
    "regression": measure_numbers,
}


def choose_test_rows(dataset: Dataset, history: History) -> Rows:
    """The data's own test split, else the bundle's recorded one, else all that it never used."""
    chosen, which = dataset.given_splits == Split.TEST, "the data's test split"
    if not chosen.any():
        chosen, which = history.splits_of(dataset) == Split.TEST, "the recorded test split"
        # A stray duplicate of a test image does not make this the data that was split.
        if not history.touches(dataset, Split.TRAINING).any() or not chosen.any():
            chosen, which = np.ones(len(dataset), dtype=bool), "all of the data"
    chosen &= ~dataset.unknown
    if 0 < (reviewed := int((chosen & dataset.reviewed).sum())) < chosen.sum():
        warn(f"Leaving out {reviewed:,} reviewed cases, which lean to hard images.")
        chosen &= ~dataset.reviewed
    used = history.touches(dataset, Split.TRAINING, Split.VALIDATION, Split.CALIBRATION) & chosen
    if used.sum() == chosen.sum():
        raise DataError("The bundle was trained or calibrated on all these images; use others.")
    if used.any():
        warn(
            f"Leaving out {int(used.sum()):,} images that the bundle was trained or calibrated "
            "on, or that share a group with one."
        )
    rows = np.flatnonzero(chosen & ~used)
    say(f"Evaluating on {which}: {len(rows):,} images.")
    return rows


def measure(
    predictor: Predictor,
    dataset: Dataset,
    rows: Rows,
    *,
    sweep_images: int = SWEEP_IMAGES,
    show_images: bool = True,
) -> Evaluation:
    return MEASURES[predictor.task.name](predictor, dataset, rows, sweep_images, show_images)
