"""What the offline package needs from a task. Each task's folder has one subclass."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

from demur.bundles import Bundle
from demur.core.retraining import Example, Verdicts
from demur.core.settings import Settings
from demur.models.predictor import Predictor
from demur.tasks import TaskName
from demur_training.calibration.requests import TaskCalibration
from demur_training.data import Dataset, Source
from demur_training.data.dealing import SplitData
from demur_training.data.opening import Reader
from demur_training.data.score_tables import ScoreReader
from demur_training.data.source import Rows
from demur_training.graphs.importer import Importer
from demur_training.options import NetworkOptions
from demur_training.reports.metrics import Evaluation

if TYPE_CHECKING:
    from demur_training.tasks.fitting import Fitting


class OfflineTask(ABC):
    name: ClassVar[TaskName]
    calibration: ClassVar[TaskCalibration] = TaskCalibration()
    reader: ClassVar[Reader]
    # For a model that runs elsewhere, if the task can have one.
    score_reader: ClassVar[ScoreReader | None] = None
    importer: ClassVar[type[Importer]]
    # T, unless --samples gives it.
    usual_samples: ClassVar[int] = 100
    # Options by the names of their fields: those that no other task takes, the one among them that
    # says when an answer is wrong, and those that this task cannot take.
    own_options: ClassVar[tuple[str, ...]] = ()
    limit_option: ClassVar[str | None] = None
    refused_options: ClassVar[tuple[str, ...]] = ()
    # Whether `demur tune` can try rates, draws and views for it.
    can_be_tuned: ClassVar[bool] = False

    def given_limit(self, options: NetworkOptions) -> float | None:
        """The error limit that the user gave, if any."""
        limit: float | None = getattr(options, self.limit_option) if self.limit_option else None
        return limit

    @abstractmethod
    def fitting(self, classes: tuple[str, ...]) -> "Fitting":
        """How to train for it. Import that here, so that all else works without torch."""

    @abstractmethod
    def measure(
        self,
        predictor: Predictor,
        dataset: Dataset,
        rows: Rows,
        sweep_images: int,
        show_images: bool,
    ) -> Evaluation:
        """Every figure of a report, through the served path. Import the slow plots here."""

    def fit_settings(self, bundle: Bundle, data: SplitData, settings: Settings) -> Bundle:
        """The bundle with the `task_settings` that its validation images call for."""
        return bundle

    def classes_in(self, example: Example) -> tuple[str, ...]:
        """The classes that a verdict teaches, where reviewers can add classes."""
        return ()

    def as_known_to(self, example: Example, classes: Sequence[str]) -> Example:
        """The verdict as a version with these classes can use it."""
        return replace(example, is_known=False) if example.truth is None else example

    def with_verdicts(
        self,
        images: Source,
        original: Source | None,
        rows: Sequence[int],
        examples: Sequence[Example],
        verdicts: Verdicts,
    ) -> Source:
        """`images` with this task's truths: those of the original's `rows`, then the examples'."""
        return images
