"""One class for each pixel."""

from demur_training.tasks.task import OfflineTask


class Segmentation(OfflineTask):
    name = "segmentation"
