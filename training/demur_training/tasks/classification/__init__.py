"""One class for each image."""

from demur_training.tasks.task import OfflineTask


class Classification(OfflineTask):
    name = "classification"
