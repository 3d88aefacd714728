"""The hashes by which a bundle knows the groups that it has used."""

import hashlib
import io
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from demur.bundles.manifest import FINGERPRINTS
from demur.cells import loose_spelling
from demur.core.files import write_atomically


def hash_of_group(name: str) -> int:
    spelling = loose_spelling(name).encode(errors="replace")
    return int.from_bytes(hashlib.blake2b(spelling, digest_size=8).digest())


def forget_groups(folder: Path, names: Iterable[str]) -> None:
    """A name such as a patient's number can be guessed from its hash, so that has to go too."""
    path = folder / FINGERPRINTS
    if not path.exists():
        return
    unwanted = np.array([hash_of_group(name) for name in names], dtype=np.uint64)
    with np.load(path, allow_pickle=False) as stored:
        arrays = dict(stored)
    changed = {
        name: hashes[~np.isin(hashes, unwanted)]
        for name, hashes in arrays.items()
        if name.endswith("_groups") and np.isin(hashes, unwanted).any()
    }
    if changed:
        buffer = io.BytesIO()
        np.savez(buffer, allow_pickle=False, **arrays | changed)
        write_atomically(path, buffer.getvalue())
