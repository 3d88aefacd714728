"""Which images a bundle has used, and for what, as hashes of their pixels and their groups."""

import io
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from demur.bundles import FINGERPRINTS, Bundle
from demur.core.files import write_atomically
from demur_training.data.dataset import NO_GROUP, Dataset, Rows
from demur_training.data.splits import SPLITS, Split

Fingerprints = NDArray[np.uint64]
NOTHING = np.empty(0, dtype=np.uint64)


@dataclass(frozen=True)
class History:
    used: dict[Split, Fingerprints]
    groups: dict[Split, Fingerprints]

    @classmethod
    def empty(cls) -> "History":
        return cls(dict.fromkeys(SPLITS, NOTHING), dict.fromkeys(SPLITS, NOTHING))

    @classmethod
    def of(cls, bundle: Bundle) -> "History":
        path = bundle.folder / FINGERPRINTS
        if not path.exists():
            return cls.empty()
        try:
            with np.load(io.BytesIO(path.read_bytes()), allow_pickle=False) as arrays:
                used = {split: arrays[split.name.lower()] for split in SPLITS}
                # Releases 1 and 2 recorded no groups.
                groups = {s: arrays.get(f"{s.name.lower()}_groups", NOTHING) for s in SPLITS}
                return cls(used, groups)
        except (zipfile.BadZipFile, ValueError, KeyError, EOFError) as error:
            raise bundle.damaged(FINGERPRINTS, error) from error

    @classmethod
    def joined(cls, histories: Sequence["History"]) -> "History":
        def union(parts: list[dict[Split, Fingerprints]]) -> dict[Split, Fingerprints]:
            return {s: np.unique(np.concatenate([part[s] for part in parts])) for s in SPLITS}

        return cls(union([h.used for h in histories]), union([h.groups for h in histories]))

    def adding(self, split: Split, dataset: Dataset, rows: Rows) -> "History":
        used = np.union1d(self.used[split], dataset.fingerprints[rows])
        groups = np.union1d(self.groups[split], dataset.group_hashes[rows])
        return History(self.used | {split: used}, self.groups | {split: groups[groups != NO_GROUP]})

    def adding_splits(self, dataset: Dataset, splits: NDArray[np.int8]) -> "History":
        history = self
        for split in SPLITS:
            history = history.adding(split, dataset, np.flatnonzero(splits == split))
        return history

    def write(self, folder: Path) -> None:
        buffer = io.BytesIO()
        arrays = {split.name.lower(): values for split, values in self.used.items()}
        arrays |= {f"{split.name.lower()}_groups": values for split, values in self.groups.items()}
        np.savez(buffer, allow_pickle=False, **arrays)
        write_atomically(folder / FINGERPRINTS, buffer.getvalue())

    def splits_of(self, dataset: Dataset) -> NDArray[np.int8]:
        """What each image was used for; where that is several things, the earliest."""
        splits = np.full(len(dataset), Split.UNASSIGNED, dtype=np.int8)
        for split in reversed(SPLITS):
            splits[_among(dataset, self.used[split])] = split
        return splits

    def touches(self, dataset: Dataset, *splits: Split) -> NDArray[np.bool_]:
        """Images that were used in those splits, or share a group with one that was."""
        used = _among(dataset, np.concatenate([self.used[s] for s in splits]))
        used |= np.isin(dataset.group_hashes, np.concatenate([self.groups[s] for s in splits]))
        return np.isin(dataset.clusters, dataset.clusters[used])


def _among(dataset: Dataset, fingerprints: Fingerprints) -> NDArray[np.bool_]:
    """A cascade's history has each model's own hashes, which depend on its preprocessing."""
    found = np.isin(dataset.fingerprints, fingerprints)
    if dataset.second_fingerprints is not None:
        found |= np.isin(dataset.second_fingerprints, fingerprints)
    return found
