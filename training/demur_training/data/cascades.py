"""Labelled images for a cascade, whose two models each have their own pixels and their own past."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from demur.bundles import Manifest
from demur.core.errors import DataError
from demur.images import Pixels, Preprocessing, read_for_two
from demur_training.data.dataset import Dataset, Rows, fingerprints_under, load_dataset
from demur_training.data.dealing import SplitData, deal_for_import
from demur_training.data.history import History
from demur_training.data.source import Source
from demur_training.data.splits import Split


@dataclass(frozen=True)
class _ReadAsServed:
    """In place of pixels. Each image is read when it is asked for, just as an upload is."""

    source: Source
    source_rows: Rows
    forms: tuple[Preprocessing, Preprocessing]

    def __getitem__(self, rows: int | Rows) -> Any:
        if np.ndim(rows):
            return [self._read(row) for row in self.source_rows[rows].tolist()]
        return self._read(int(self.source_rows[rows]))

    def _read(self, source_row: int) -> Pixels:
        return read_for_two(self.source.fetch(source_row), *self.forms)


def as_served(dataset: Dataset, first: Preprocessing, second: Preprocessing) -> Dataset:
    """A dataset that was loaded for the first model, with the pixels that a cascade takes."""
    pixels = _ReadAsServed(dataset.source, dataset.source_rows, (first, second))
    return replace(dataset, pixels=pixels)


def load_for_model(source: Source, manifest: Manifest, *, skip_unreadable: bool) -> Dataset:
    """`load_dataset`, for a model that may be a cascade."""
    first = manifest.preprocessing
    dataset = load_dataset(source, first, skip_unreadable=skip_unreadable)
    if manifest.cascade is None:
        return dataset
    second = manifest.cascade.second.preprocessing
    fingerprints = fingerprints_under(dataset, np.arange(len(dataset)), second)
    return replace(as_served(dataset, first, second), second_fingerprints=fingerprints)


def deal_for_cascade(dataset: Dataset, histories: Sequence[History], seed: int) -> SplitData:
    """Splits in which nothing certifies or tests that either model learned from or was chosen by.

    Each may have learned from what the data calls training images, unless it is known to have
    held them out.
    """
    learned, named = dataset.reviewed.copy(), dataset.given_splits == Split.TRAINING
    for history in histories:
        held_out = history.touches(dataset, Split.VALIDATION, Split.CALIBRATION, Split.TEST)
        learned |= history.touches(dataset, Split.TRAINING) | (named & ~held_out)
    learned = np.isin(dataset.clusters, dataset.clusters[learned])
    both = History.joined(histories)
    validated = both.touches(dataset, Split.VALIDATION) & ~learned
    testing = both.touches(dataset, Split.TEST) | (dataset.given_splits == Split.TEST)
    testing = np.isin(dataset.clusters, dataset.clusters[testing])
    unseen = ~(learned | validated)
    if not unseen.any():
        raise DataError("One model or the other has learned from all these images; give others.")
    calibrated = both.touches(dataset, Split.CALIBRATION) & unseen & ~testing
    # If this is the data that a model was made with, its images keep their jobs.
    if learned.any() and validated.any() and calibrated.sum() > (unseen & ~testing).sum() / 2:
        jobs = [Split.TRAINING, Split.VALIDATION, Split.TEST]
        splits = np.select([learned, validated, testing], jobs, Split.CALIBRATION)
        return SplitData(dataset, dataset.settle(splits))
    given = np.where(named, Split.UNASSIGNED, dataset.given_splits)
    given = np.where(unseen, given, Split.TRAINING).astype(np.int8)
    return SplitData(dataset, deal_for_import(replace(dataset, given_splits=given), seed).splits)
