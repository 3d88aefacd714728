"""One number for each image."""

from demur_training.tasks.task import OfflineTask


class Regression(OfflineTask):
    name = "regression"
