"""Bundles: the folders that hold a model with its policies."""

from demur.bundles.bundle import Bundle
from demur.bundles.manifest import (
    FAMILIARITY,
    FINGERPRINTS,
    HEAD,
    MANIFEST,
    MODEL_CARD,
    REFERENCE,
    REPORT,
    TABLE,
    THRESHOLDS,
    TRUNK,
    Manifest,
    NoiseSite,
    Thresholds,
)
