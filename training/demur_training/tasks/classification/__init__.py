"""One class for each image."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from demur.core.policy import Policy
from demur.core.retraining import Example, Verdicts
from demur.models.predictor import Predictor
from demur_training.calibration.observations import Observations
from demur_training.calibration.prediction_sets import fit_sets
from demur_training.calibration.requests import CLASS_TARGET, SCREENING, TaskCalibration
from demur_training.data import Dataset
from demur_training.data.source import Rows
from demur_training.reports.metrics import Evaluation
from demur_training.tasks.classification.data import READER
from demur_training.tasks.classification.importing import Classifier
from demur_training.tasks.classification.score_tables import SCORE_READER
from demur_training.tasks.task import OfflineTask

if TYPE_CHECKING:
    from demur_training.tasks.fitting import Fitting


def _sets(policy: Policy, seen: Observations, coverage: float, each: bool) -> dict[str, object]:
    return {"sets": fit_sets(policy, seen, coverage, each)}


class Classification(OfflineTask):
    name = "classification"
    reader = READER
    score_reader = SCORE_READER
    calibration = TaskCalibration(
        max_errors=(0.01, 0.02, 0.05),
        defaults=("risk-2", "risk-1", "risk-5"),
        flags=(
            CLASS_TARGET,
            SCREENING,
            "--prevalence",
            "--always-refer",
            "--fast",
            "--set-coverage",
            "--set-per-class",
        ),
        cover=_sets,
        feature_classes=lambda dataset: dataset.labels,
    )
    importer = Classifier
    can_be_tuned = True

    def fitting(self, classes: tuple[str, ...]) -> "Fitting":
        from demur_training.tasks.classification.fitting import ClassFitting

        return ClassFitting(classes)

    def measure(
        self,
        predictor: Predictor,
        dataset: Dataset,
        rows: Rows,
        sweep_images: int,
        show_images: bool,
    ) -> Evaluation:
        from demur_training.tasks.classification.report import measure_classes

        return measure_classes(predictor, dataset, rows, sweep_images, show_images)

    def classes_in(self, example: Example) -> tuple[str, ...]:
        return (str(example.truth),)

    def as_known_to(self, example: Example, classes: Sequence[str]) -> Example:
        """An image of another class is known to be of none of these, so any answer is wrong."""
        return example if example.truth in classes else replace(example, truth=None)
