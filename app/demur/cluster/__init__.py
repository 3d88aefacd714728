"""Demur on Ray, with the `ray` extra. A Serve config imports `demur.cluster:application`."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ray.serve import Application

# Ray would otherwise send usage statistics to its makers.
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")


def application(arguments: dict[str, object]) -> "Application":
    """`arguments` are settings, such as `model_store`, and override each replica's variables."""
    from demur.cluster.serving import build

    return build(arguments)
