"""Each task's reply as flat figures: a line of a table, cells of a spreadsheet, and tensors."""

from typing import Any

from demur.tasks.outputs.classification import ClassLayout
from demur.tasks.outputs.layout import Layout
from demur.tasks.outputs.regression import ValueLayout
from demur.tasks.outputs.segmentation import MaskLayout

# By the task's name. Each is made from the model's classes.
LAYOUTS: dict[str, type[Layout[Any]]] = {
    "classification": ClassLayout,
    "segmentation": MaskLayout,
    "regression": ValueLayout,
}
