"""Labelled images in the layouts that users have them in."""

from demur_training.datasets.dataset import Dataset, load_dataset
from demur_training.datasets.recognise import open_source
from demur_training.datasets.request import DataRequest
from demur_training.datasets.source import Source
from demur_training.datasets.splits import Split

__all__ = ["DataRequest", "Dataset", "Source", "Split", "load_dataset", "open_source"]
