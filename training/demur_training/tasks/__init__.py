"""What differs between tasks offline. A task is one folder here, and one entry in `TASKS`."""

from collections.abc import Collection

from demur.core.errors import OptionError
from demur.tasks import TaskName
from demur_training.tasks.classification import Classification
from demur_training.tasks.multilabel import Multilabel
from demur_training.tasks.regression import Regression
from demur_training.tasks.segmentation import Segmentation
from demur_training.tasks.task import OfflineTask

# By the name in a bundle's manifest.
TASKS: dict[str, OfflineTask] = {
    task.name: task for task in (Classification(), Segmentation(), Regression(), Multilabel())
}


def task_of_detectors(asked: TaskName | None) -> TaskName:
    name = next(task.name for task in TASKS.values() if "detector" in task.importer.model_kinds)
    if asked not in (None, name):
        raise OptionError(f"This model is a detector, which is for {name} and not for {asked}.")
    return name


def task_of_options(asked: TaskName | None, given: Collection[str]) -> TaskName | None:
    """The task that was named, or that a given option implies. Another task's option is refused."""
    for task in TASKS.values():
        for option in task.own_options:
            if option not in given:
                continue
            if asked not in (None, task.name):
                flag = option.replace("_", "-")
                raise OptionError(f"--{flag} is for {task.name}, and not for {asked}.")
            asked = task.name
    return asked
