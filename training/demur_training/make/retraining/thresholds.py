"""A new version that differs from the old one only in its thresholds."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from demur.core.bundles import THRESHOLDS, Bundle
from demur.core.settings import Settings
from demur.runtime.draws.given import pack
from demur_training.calibration.inheriting import Succession
from demur_training.calibration.storing import mark_out_of_date
from demur_training.data import Dataset, Source, Split, load_dataset
from demur_training.data.history import History
from demur_training.data.splits import find_clusters
from demur_training.make.finishing import calibrate_and_report
from demur_training.make.retraining.joined import Original
from demur_training.make.retraining.roles import Dealt
from demur_training.writing import copy_files, staging


def refit_thresholds(
    succeeds: Succession, dataset: Dataset, out: Path, settings: Settings, show_images: bool
) -> None:
    old = succeeds.bundle
    history = History.of(old)
    # A group that is spread over several splits stays in the most protected one.
    of_cluster = np.full(dataset.clusters.max() + 1, Split.UNASSIGNED, dtype=np.int8)
    np.maximum.at(of_cluster, dataset.clusters, dataset.given_splits)
    splits = of_cluster[dataset.clusters]
    seen = history.touches(dataset, Split.TRAINING, Split.VALIDATION)
    splits[seen] = np.where(
        dataset.given_splits[seen] == Split.VALIDATION, Split.VALIDATION, Split.LEFT_OUT
    )
    with staging(out) as folder:
        copy_files(old, folder)
        (folder / THRESHOLDS).unlink(missing_ok=True)
        history.adding_splits(dataset, splits).write(folder)
        calibrate_and_report(
            Bundle.open(folder),
            dataset,
            splits,
            settings,
            sweep_images=0,
            show_images=show_images and old.manifest.takes_images,
            succeeds=succeeds,
        )
        mark_out_of_date(Bundle.open(folder), report=False)


def load_joined(
    old: Bundle, source: Source, original: Original | None, dealt: Sequence[Dealt]
) -> Dataset:
    """`source` is what `join` made of the other two."""
    if old.manifest.takes_images:
        return load_dataset(source, old.manifest.preprocessing, skip_unreadable=True)
    shape = (len(dealt), old.manifest.samples, len(source.classes))
    scores = pack(np.array([each.example.scores for each in dealt]).reshape(shape))
    # Equal scores need not be one image, so a case is known by its id.
    digests = (hashlib.blake2b(each.example.case.encode(), digest_size=8) for each in dealt)
    fingerprints = np.frombuffer(b"".join(each.digest() for each in digests), dtype="<u8")
    pictures = fingerprints
    if original:
        rows = original.splits != Split.LEFT_OUT
        scores = np.concatenate([original.dataset.pixels[rows], scores])
        pictures = np.concatenate([original.dataset.pictures[rows].astype(np.uint64), fingerprints])
        fingerprints = np.concatenate([original.dataset.fingerprints[rows], fingerprints])
    return Dataset(
        source,
        np.arange(len(source)),
        scores,
        source.labels,
        source.given_splits,
        fingerprints,
        clusters=find_clusters(pictures, source.groups),
        pictures=find_clusters(pictures, [""] * len(source)),
    )
