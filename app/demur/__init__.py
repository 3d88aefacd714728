"""Classify images with a Bayesian CNN, and refer the doubtful ones to a person.

The names below are the public interface; every module is private.
"""

from demur.errors import (
    BundleError,
    DataError,
    DemurError,
    DeviceError,
    ExportError,
    ImageError,
    LimitError,
    NotFoundError,
    OptionError,
)
from demur.results import Assessment
from demur.store import load

__all__ = [
    "Assessment",
    "BundleError",
    "DataError",
    "DemurError",
    "DeviceError",
    "ExportError",
    "ImageError",
    "LimitError",
    "NotFoundError",
    "OptionError",
    "load",
]
