"""Which images a bundle has used, and for what, recorded as fingerprints of their pixels."""

import io
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from demur.bundles import FINGERPRINTS, Bundle
from demur.offline import write_atomically
from demur_training.datasets.dataset import Dataset
from demur_training.datasets.splits import SPLITS, Split

Fingerprints = NDArray[np.uint64]


@dataclass(frozen=True)
class History:
    used: dict[Split, Fingerprints]

    @classmethod
    def empty(cls) -> "History":
        return cls({split: np.empty(0, dtype=np.uint64) for split in SPLITS})

    @classmethod
    def of(cls, bundle: Bundle) -> "History":
        path = bundle.folder / FINGERPRINTS
        if not path.exists():
            return cls.empty()
        try:
            with np.load(io.BytesIO(path.read_bytes()), allow_pickle=False) as arrays:
                return cls({split: arrays[split.name.lower()] for split in SPLITS})
        except (zipfile.BadZipFile, ValueError, KeyError, EOFError) as error:
            raise bundle.damaged(FINGERPRINTS, error) from error

    def adding(self, split: Split, fingerprints: Fingerprints) -> "History":
        return History(self.used | {split: np.union1d(self.used[split], fingerprints)})

    def write(self, folder: Path) -> None:
        buffer = io.BytesIO()
        arrays = {split.name.lower(): values for split, values in self.used.items()}
        np.savez(buffer, allow_pickle=False, **arrays)
        write_atomically(folder / FINGERPRINTS, buffer.getvalue())

    def splits_of(self, dataset: Dataset) -> NDArray[np.int8]:
        """What each image was used for; where that is several things, the earliest."""
        splits = np.full(len(dataset), Split.UNASSIGNED, dtype=np.int8)
        for split in reversed(SPLITS):
            splits[np.isin(dataset.fingerprints, self.used[split])] = split
        return splits

    def touches(self, dataset: Dataset, *splits: Split) -> NDArray[np.bool_]:
        """Images that were used in those splits, or share a group with one that was."""
        used = np.isin(dataset.fingerprints, np.concatenate([self.used[s] for s in splits]))
        return np.isin(dataset.clusters, dataset.clusters[used])
