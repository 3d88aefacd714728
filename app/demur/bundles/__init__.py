"""Bundles: the folders that hold a model with its policies."""

from demur.bundles.bundle import Bundle
from demur.bundles.manifest import (
    EXAMPLES,
    FAMILIARITY,
    FINGERPRINTS,
    FORMAT_VERSION,
    HEAD,
    MANIFEST,
    METRICS,
    MODEL_CARD,
    READING,
    REFERENCE,
    REPORT,
    SECOND,
    TABLE,
    THRESHOLDS,
    TRUNK,
    Cascade,
    Manifest,
    Member,
    NoiseSite,
    Thresholds,
    member_file,
)
from demur.bundles.passes import MOST_MEMBERS, MOST_VIEWS, UNCHANGED, Pass, View
