"""A source's images as the model sees them, in a cache on disk."""

import hashlib
import os
import tempfile
from array import array
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from demur.errors import DataError, DemurError
from demur.images import Pixels, Preprocessing, decode, read_pixels
from demur_training.datasets.copies import SKETCH_BYTES, find_copies, sketches_of, thumbnail
from demur_training.datasets.source import Source
from demur_training.datasets.splits import find_clusters, make_splits
from demur_training.progress import progress, warn

Result = TypeVar("Result")
Rows = NDArray[np.int64]

NO_CLASS = -1
FILES_AT_ONCE = 128
CONFLICTS_LISTED = 20


@dataclass(frozen=True)
class Dataset:
    """The readable images of a source. Row i is the source's row `source_rows[i]`."""

    source: Source
    source_rows: Rows
    pixels: Pixels
    labels: NDArray[np.int64]
    given_splits: NDArray[np.int8]
    fingerprints: NDArray[np.uint64]
    # Images with one number are not independent: they share a group, or are copies.
    clusters: NDArray[np.int64]
    # Images with one number are copies of one picture.
    pictures: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def reviewed(self) -> NDArray[np.bool_]:
        """Which rows are reviewed cases. They may train a model, but never certify or test it."""
        return self.source.reviewed[self.source_rows]

    def truths(self, rows: Rows) -> NDArray[np.int64]:
        """The labels of those rows, with `NO_CLASS` for an image that is of none of the classes."""
        classless = np.isin(self.source_rows[rows], self.source.classless)
        return np.where(classless, NO_CLASS, self.labels[rows])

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
    """Decode every image once. What cannot be used is listed, and stops this unless skipped."""
    problems = list(source.problems)
    kept = array("q")
    digests, thumbnails, sketches = bytearray(), bytearray(), bytearray()
    read = partial(_read, source, preprocessing)
    # A file with no name cannot outlive the process, even after a kill.
    with tempfile.TemporaryFile(dir=cache_folder) as cache:
        readings = for_each_image(source, np.arange(len(source)), read, "Reading images")
        for row, reading in enumerate(readings):
            if isinstance(reading, DemurError):
                problems.append(f"{source.names[row]}: {reading}")
            else:
                cache.write(reading[0])
                digests += _fingerprint(reading[0])
                thumbnails += reading[1]
                kept.append(row)
            if thumbnails and (row % FILES_AT_ONCE == 0 or row == len(source) - 1):
                sketches += sketches_of(bytes(thumbnails)).tobytes()
                thumbnails.clear()
        report_problems(problems, skip_unreadable and bool(kept))
        cache.flush()
        pixels = np.memmap(cache, np.uint8, "r", shape=(len(kept), *preprocessing.shape))

    rows = np.array(kept, dtype=np.int64)
    source = _without_empty_classes(source, rows)
    fingerprints = np.frombuffer(bytes(digests), dtype="<u8")
    copies = None
    if not source.published:
        distinct = np.unique(fingerprints, return_index=True)[1]
        copies = find_copies(np.frombuffer(sketches, np.uint8).reshape(-1, SKETCH_BYTES), distinct)
    dataset = Dataset(
        source,
        rows,
        pixels,
        source.labels[rows],
        source.given_splits[rows],
        fingerprints,
        clusters=find_clusters(fingerprints, [source.groups[row] for row in kept], copies),
        pictures=find_clusters(fingerprints, [""] * len(kept), copies),
    )
    _warn_of_conflicts(dataset)
    return dataset


def read_again(
    dataset: Dataset, rows: Rows, preprocessing: Preprocessing, cache_folder: Path | None = None
) -> tuple[Pixels, NDArray[np.uint64]]:
    """The pixels and fingerprints of some rows under another preprocessing."""
    source, digests = dataset.source, bytearray()

    def read(row: int) -> bytes:
        return read_pixels(source.fetch(row), preprocessing).tobytes()

    with tempfile.TemporaryFile(dir=cache_folder) as cache:
        readings = for_each_image(source, dataset.source_rows[rows], read, "Resizing images")
        for row, reading in zip(rows.tolist(), readings, strict=True):
            if isinstance(reading, DemurError):
                raise DataError(f"{dataset.name(row)} could be read only once: {reading}")
            cache.write(reading)
            digests += _fingerprint(reading)
        cache.flush()
        pixels = np.memmap(cache, np.uint8, "r", shape=(len(rows), *preprocessing.shape))
    return pixels, np.frombuffer(bytes(digests), dtype="<u8")


def _fingerprint(pixels: bytes) -> bytes:
    return hashlib.blake2b(pixels, digest_size=8).digest()


def _read(source: Source, preprocessing: Preprocessing, row: int) -> tuple[bytes, bytes]:
    """The pixels that `read_pixels` gives, and from the same decoding a thumbnail."""
    image = source.fetch(row)
    as_needed = None if preprocessing.scaling else (preprocessing.shape, np.dtype(np.uint8))
    if isinstance(image, np.ndarray) and (image.shape, image.dtype) == as_needed:
        plain = image[..., 0] if image.shape[2] == 1 else image
        return image.tobytes(), b"" if source.published else thumbnail(Image.fromarray(plain))
    picture = preprocessing.picture(decode(image, wanted_side=preprocessing.wanted_side))
    small = b"" if source.published else thumbnail(picture.image, picture.box)
    return preprocessing.apply(picture).tobytes(), small


def _without_empty_classes(source: Source, rows: Rows) -> Source:
    """A folder of skipped files is no class."""
    present = np.unique(source.labels[rows])
    if source.classes_fixed or not 2 <= len(present) < len(source.classes):
        return source
    labels = np.searchsorted(present, source.labels).clip(max=len(present) - 1)
    return replace(source, classes=tuple(source.classes[k] for k in present), labels=labels)


def _warn_of_conflicts(dataset: Dataset) -> None:
    first = np.unique(dataset.pictures, return_index=True)[1][dataset.pictures]
    rows = np.flatnonzero(dataset.labels != dataset.labels[first]).tolist()
    if not rows:
        return

    def labelled(row: int) -> str:
        return f"{dataset.name(row)} ({dataset.source.classes[dataset.labels[row]]})"

    lines = [f"  {labelled(first[row])} and {labelled(row)}" for row in rows[:CONFLICTS_LISTED]]
    if len(rows) > CONFLICTS_LISTED:
        lines.append(f"  and {len(rows) - CONFLICTS_LISTED:,} more")
    warn("\n".join(["The same picture has two classes:", *lines]))


def report_problems(problems: Sequence[str], skip: bool) -> None:
    if not problems:
        return
    listing = "\n".join(f"  {problem}" for problem in problems)
    if not skip:
        raise DataError(
            f"These files cannot be used:\n{listing}\n"
            f"Mend these {len(problems):,}, or go on without them with --skip-unreadable."
        )
    warn(f"Going on without these {len(problems):,} files:\n{listing}")
