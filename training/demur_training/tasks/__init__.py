"""What differs between tasks offline. A task is one folder here, and one entry in `TASKS`."""

from demur_training.tasks.classification import Classification
from demur_training.tasks.regression import Regression
from demur_training.tasks.segmentation import Segmentation
from demur_training.tasks.task import OfflineTask

# By the name in a bundle's manifest.
TASKS: dict[str, OfflineTask] = {
    task.name: task for task in (Classification(), Segmentation(), Regression())
}
