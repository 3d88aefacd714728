"""What training does differently for each task, one file for each."""

from collections.abc import Callable

from demur_training.tasks.classification.fitting import Classification
from demur_training.tasks.fitting import TrainingTask
from demur_training.tasks.regression.fitting import Regression
from demur_training.tasks.segmentation.fitting import Segmentation

__all__ = ["TASKS", "TrainingTask"]

TASKS: dict[str, Callable[[tuple[str, ...]], TrainingTask]] = {
    "classification": Classification,
    "segmentation": Segmentation,
    "regression": Regression,
}
