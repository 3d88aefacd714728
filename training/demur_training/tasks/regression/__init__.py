"""One number for each image."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from demur.core.policy import Policy
from demur.core.retraining import Example, Verdicts
from demur.models.predictor import Predictor
from demur_training.calibration.observations import Observations
from demur_training.calibration.requests import TaskCalibration
from demur_training.data import Dataset, Source
from demur_training.data.source import Rows
from demur_training.reports.metrics import Evaluation
from demur_training.tasks.regression.data import READER, RegressionSource
from demur_training.tasks.regression.importing import Regressor
from demur_training.tasks.regression.intervals import USUAL_COVERAGE, fit_intervals
from demur_training.tasks.task import OfflineTask

if TYPE_CHECKING:
    from demur_training.tasks.fitting import Fitting


def _intervals(_: Policy, seen: Observations, coverage: float, __: bool) -> dict[str, object]:
    return {"intervals": fit_intervals(seen, coverage)}


class Regression(OfflineTask):
    name = "regression"
    reader = READER
    calibration = TaskCalibration(
        flags=("--set-coverage",), cover=_intervals, usual_coverage=USUAL_COVERAGE
    )
    importer = Regressor
    own_options = ("tolerance", "second_output")
    limit_option = "tolerance"
    refused_options = ("keep_examples", "then")

    def fitting(self, classes: tuple[str, ...]) -> "Fitting":
        from demur_training.tasks.regression.fitting import NumberFitting

        return NumberFitting(classes)

    def measure(
        self,
        predictor: Predictor,
        dataset: Dataset,
        rows: Rows,
        sweep_images: int,
        show_images: bool,
    ) -> Evaluation:
        from demur_training.tasks.regression.report import measure_numbers

        return measure_numbers(predictor, dataset, rows, show_images)

    def with_verdicts(
        self,
        images: Source,
        original: Source | None,
        rows: Sequence[int],
        examples: Sequence[Example],
        verdicts: Verdicts,
    ) -> Source:
        known = [original.annotations[row] for row in rows] if original else []
        return RegressionSource.of(images, [*known, *(example.truth for example in examples)])
