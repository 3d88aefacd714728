"""Any number of findings for each image."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from demur.bundles import Bundle
from demur.core.retraining import Example, Verdicts
from demur.core.settings import Settings
from demur.models.predictor import Predictor
from demur_training.calibration.requests import CLASS_TARGET, TaskCalibration
from demur_training.data import Dataset, Source
from demur_training.data.dealing import SplitData
from demur_training.data.source import Rows
from demur_training.data.ticks import Ticks
from demur_training.reports.metrics import Evaluation
from demur_training.tasks.multilabel.cuts import with_cuts
from demur_training.tasks.multilabel.data import READER, FindingSource
from demur_training.tasks.multilabel.importing import FindingImporter
from demur_training.tasks.multilabel.score_tables import SCORE_READER
from demur_training.tasks.task import OfflineTask

if TYPE_CHECKING:
    from demur_training.tasks.fitting import Fitting


class Multilabel(OfflineTask):
    name = "multilabel"
    reader = READER
    score_reader = SCORE_READER
    calibration = TaskCalibration(
        max_errors=(0.01, 0.02, 0.05),
        defaults=("risk-2", "risk-1", "risk-5"),
        flags=(CLASS_TARGET, "--always-refer", "--fast"),
    )
    importer = FindingImporter
    refused_options = ("keep_examples", "then")

    def fitting(self, classes: tuple[str, ...]) -> "Fitting":
        from demur_training.tasks.multilabel.fitting import FindingFitting

        return FindingFitting(classes)

    def measure(
        self,
        predictor: Predictor,
        dataset: Dataset,
        rows: Rows,
        sweep_images: int,
        show_images: bool,
    ) -> Evaluation:
        from demur_training.tasks.multilabel.report import measure_findings

        return measure_findings(predictor, dataset, rows, show_images)

    def fit_settings(self, bundle: Bundle, data: SplitData, settings: Settings) -> Bundle:
        return with_cuts(bundle, data, settings)

    def with_verdicts(
        self,
        images: Source,
        original: Source | None,
        rows: Sequence[int],
        examples: Sequence[Example],
        verdicts: Verdicts,
    ) -> Source:
        known = [original.annotations[row] for row in rows] if original else []
        reviewed = [Ticks(frozenset(_findings_of(example))) for example in examples]
        return FindingSource.of(images, [*known, *reviewed])

    def classes_in(self, example: Example) -> tuple[str, ...]:
        return _findings_of(example)

    def as_known_to(self, example: Example, classes: Sequence[str]) -> Example:
        """With a finding that this version lacks, any answer is wrong."""
        if example.truth is None or not set(_findings_of(example)) <= set(classes):
            return replace(example, truth=None, is_known=False)
        return example


def _findings_of(example: Example) -> tuple[str, ...]:
    assert isinstance(example.truth, tuple | list)
    return tuple(example.truth)
