"""Labelled images in the layouts that users have them in."""

from demur_training.data.dataset import Dataset, load_dataset
from demur_training.data.request import DataRequest
from demur_training.data.source import Source
from demur_training.data.splits import Split

__all__ = ["DataRequest", "Dataset", "Source", "Split", "load_dataset"]
