"""Classify images with a Bayesian CNN, and refer the doubtful ones to a person.

The names below are the public interface; every module is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from demur import tasks
from demur.core.errors import (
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
from demur.tasks import *  # noqa: F403 (each task's type of reply)

if TYPE_CHECKING:
    from demur.client import AsyncClient, Case, Client
    from demur.models.loading import load

__all__ = [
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
__all__ += tasks.__all__


def __getattr__(name: str) -> object:
    """Import on first use, so that a client loads no model code and a model no HTTP code."""
    if name == "load":
        return import_module("demur.models.loading").load
    if name in ("AsyncClient", "Case", "Client"):
        return getattr(import_module("demur.client"), name)
    raise AttributeError(f"module 'demur' has no attribute '{name}'")
