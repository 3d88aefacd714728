"""What training does differently for each task, one file for each."""

from collections.abc import Callable

from demur_training.make.fitting.tasks.classification import Classification
from demur_training.make.fitting.tasks.regression import Regression
from demur_training.make.fitting.tasks.segmentation import Segmentation
from demur_training.make.fitting.tasks.task import TrainingTask

__all__ = ["TASKS", "TrainingTask"]

TASKS: dict[str, Callable[[tuple[str, ...]], TrainingTask]] = {
    "classification": Classification,
    "segmentation": Segmentation,
    "regression": Regression,
}
