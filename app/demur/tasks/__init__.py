"""The kinds of question that a model can answer."""

from collections.abc import Callable

from demur.tasks.classification import Classification
from demur.tasks.task import Task

# By the name in a bundle's manifest. Each is made from the model's classes.
TASKS: dict[str, Callable[[tuple[str, ...]], Task]] = {"classification": Classification}
