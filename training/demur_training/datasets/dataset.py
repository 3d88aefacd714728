"""A source's images as the model sees them, in a cache on disk."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from demur.errors import DataError, DemurError
from demur.images import Pixels, Preprocessing, read_pixels
from demur_training.datasets.source import Source
from demur_training.datasets.splits import find_clusters, make_splits
from demur_training.progress import progress, warn

Result = TypeVar("Result")
Rows = NDArray[np.int64]

FILES_AT_ONCE = 128


@dataclass(frozen=True)
class Dataset:
    """The readable images of a source. Row i is the source's row `source_rows[i]`."""

    source: Source
    source_rows: Rows
    pixels: Pixels
    labels: NDArray[np.int64]
    given_splits: NDArray[np.int8]
    fingerprints: NDArray[np.uint64]
    clusters: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def reviewed(self) -> NDArray[np.bool_]:
        """Which rows are reviewed cases. They may train a model, but never certify or test it."""
        return self.source.reviewed[self.source_rows]

    def split(self, seed: int, earlier: NDArray[np.int8] | None = None) -> NDArray[np.int8]:
        """Assign every row a `Split`, as `make_splits` describes."""
        ties = (self.fingerprints, self.clusters)
        return make_splits(self.labels, *ties, self.given_splits, seed, earlier, self.reviewed)

    def name(self, row: int) -> str:
        return self.source.names[int(self.source_rows[row])].encode(errors="replace").decode()


def for_each_image(
    source: Source, rows: Rows, work: Callable[[int], Result], description: str
) -> Iterator[Result | DemurError]:
    """Run `work` on several threads, yielding each result or failure in order."""

    def attempt(row: int) -> Result | DemurError:
        try:
            return work(row)
        except DemurError as error:
            return error.detached()

    # For arrays there is no decoding to overlap, and threads would only contend.
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        for start in progress(range(0, len(rows), FILES_AT_ONCE), description):
            chunk = rows[start : start + FILES_AT_ONCE].tolist()
            yield from map(attempt, chunk) if source.in_arrays else pool.map(attempt, chunk)


def load_dataset(
    source: Source,
    preprocessing: Preprocessing,
    *,
    skip_unreadable: bool = False,
    cache_folder: Path | None = None,
) -> Dataset:
    as_needed = (preprocessing.shape, np.dtype(np.uint8))

    def read(row: int) -> Pixels:
        image = source.fetch(row)
        if isinstance(image, np.ndarray) and (image.shape, image.dtype) == as_needed:
            return image
        return read_pixels(image, preprocessing)

    problems = [f"{name}: It is not in a class folder." for name in source.unlabelled]
    kept, digests = [], []
    # A file with no name cannot outlive the process, even after a kill.
    with tempfile.TemporaryFile(dir=cache_folder) as cache:
        readings = for_each_image(source, np.arange(len(source)), read, "Reading images")
        for row, reading in enumerate(readings):
            if isinstance(reading, DemurError):
                problems.append(f"{source.names[row]}: {reading}")
                continue
            content = reading.tobytes()
            cache.write(content)
            digests.append(hashlib.blake2b(content, digest_size=8).digest())
            kept.append(row)
        _report(problems, skip_unreadable and bool(kept))
        cache.flush()
        pixels = np.memmap(cache, np.uint8, "r", shape=(len(kept), *preprocessing.shape))

    rows = np.array(kept, dtype=np.int64)
    fingerprints = np.frombuffer(b"".join(digests), dtype="<u8")
    clusters = find_clusters(fingerprints, [source.groups[row] for row in kept])
    return Dataset(
        source, rows, pixels, source.labels[rows], source.given_splits[rows], fingerprints, clusters
    )


def _report(problems: list[str], skip: bool) -> None:
    if not problems:
        return
    listing = "\n".join(f"  {problem}" for problem in problems)
    if not skip:
        raise DataError(
            f"These files cannot be used:\n{listing}\n"
            f"Mend these {len(problems):,}, or go on without them with --skip-unreadable."
        )
    warn(f"Going on without these {len(problems):,} files:\n{listing}")
