"""Classify images with a Bayesian CNN, and refer the doubtful ones to a person.

The names below are the public interface; every module is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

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
    ServiceError,
)
from demur.results import Assessment
from demur.store import load

if TYPE_CHECKING:
    from demur.client import AsyncClient, Case, Client

__all__ = [
    "Assessment",
    "AsyncClient",
    "BundleError",
    "Case",
    "Client",
    "DataError",
    "DemurError",
    "DeviceError",
    "ExportError",
    "ImageError",
    "LimitError",
    "NotFoundError",
    "OptionError",
    "ServiceError",
    "load",
]


def __getattr__(name: str) -> object:
    """The clients are imported on first use, so that `import demur` stays quick."""
    if name in ("AsyncClient", "Case", "Client"):
        return getattr(import_module("demur.client"), name)
    raise AttributeError(f"module 'demur' has no attribute '{name}'")
