"""Running a bundle's graphs: the trunk once an image, the head once a draw."""

from demur.engine.runtime import Device
from demur.engine.sampler import Engine

__all__ = ["Device", "Engine"]
