"""A source's images as the model sees them, in a cache on disk."""

import hashlib
import math
import os
import shutil
import tempfile
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, overload

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from demur.bundles.group_hashes import hash_of_group
from demur.core.errors import DataError, DemurError
from demur.images import Pixels, Preprocessing, decode, read_pixels
from demur_training.data.copies import SKETCH_BYTES, find_copies, sketches_of, thumbnail
from demur_training.data.source import COPIES, Frame, Mask, Source
from demur_training.data.source import NO_CLASS as NO_CLASS
from demur_training.data.source import Rows as Rows
from demur_training.data.splits import Split, find_clusters, make_splits
from demur_training.progress import progress, warn

Item = TypeVar("Item")
Result = TypeVar("Result")

FILES_AT_ONCE = 128
# Images that keep their size may be large, so fewer of them wait in memory.
WHOLE_IMAGES_AT_ONCE = 16
NO_GROUP = 0
# One picture may be filed under two patients. What looks alike in more is a scene that recurs.
MOST_GROUPS_OF_A_COPY = 2
# But even such copies tie their groups, until that chains more than this share of the images.
LONGEST_CHAIN = 0.25
# The disk may be the database's too, which must go on taking cases.
SPARE_BYTES = 256 * 2**20
CHECKED_EVERY = 256


class ArrayCache:
    """Add every array first. Then one index gives an array, and several give a list."""

    def __init__(self, expected: int, folder: Path | None = None) -> None:
        self._expected, self._folder = expected, folder or tempfile.gettempdir()
        # A file with no name cannot outlive the process, even after a kill.
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._starts: list[int] = []
        self.shapes: list[tuple[int, ...]] = []

    def add(self, array: Pixels) -> None:
        if len(self) % CHECKED_EVERY == 0:
            self._check_room(array)
        self._starts.append(self._file.tell())
        same = self.shapes and self.shapes[-1] == array.shape
        self.shapes.append(self.shapes[-1] if same else array.shape)
        self._file.write(array.tobytes())

    def _check_room(self, array: Pixels) -> None:
        mean = (self._file.tell() + array.nbytes) / (len(self) + 1)
        needed = mean * (self._expected - len(self)) + SPARE_BYTES
        free = shutil.disk_usage(self._folder).free
        if needed > free:
            raise DataError(
                f"The decoded images need about {needed / 1e6:,.0f} MB in {self._folder}, which "
                f"has {free / 1e6:,.0f} MB free. Make room on that disk."
            )

    @cached_property
    def _content(self) -> Pixels:
        self._file.flush()
        return np.memmap(self._file, np.uint8, "r")

    def stacked(self) -> Pixels:
        """All as one array, which needs them to be of one shape."""
        return self._content.reshape(len(self), *self.shapes[0])

    def __len__(self) -> int:
        return len(self.shapes)

    def __iter__(self) -> Iterator[Pixels]:
        return (self[row] for row in range(len(self)))

    @overload
    def __getitem__(self, rows: int) -> Pixels: ...
    @overload
    def __getitem__(self, rows: slice | Iterable[int]) -> list[Pixels]: ...
    def __getitem__(self, rows: int | slice | Iterable[int]) -> Pixels | list[Pixels]:
        if not isinstance(rows, int | np.integer):
            chosen = rows if isinstance(rows, slice) else np.asarray(rows).tolist()
            return [self[row] for row in np.arange(len(self))[chosen].tolist()]
        start, shape = self._starts[rows], self.shapes[rows]
        return np.asarray(self._content[start : start + math.prod(shape)]).reshape(shape)


@dataclass(frozen=True)
class Dataset:
    """The readable images of a source. Row i is the source's row `source_rows[i]`."""

    source: Source
    source_rows: Rows
    # An (N, H, W, C) array, or an `ArrayCache` where the images keep their own sizes.
    pixels: Any
    # Class numbers. For the other tasks they only say what to spread evenly over the splits.
    labels: NDArray[np.int64]
    given_splits: NDArray[np.int8]
    fingerprints: NDArray[np.uint64]
    # Images with one number are not independent: they share a group, or are copies.
    clusters: NDArray[np.int64]
    # Images with one number are copies of one picture.
    pictures: NDArray[np.int64]
    masks: ArrayCache | None = None
    # For a cascade: the fingerprints by which its second model knows the same images.
    second_fingerprints: NDArray[np.uint64] | None = None

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def reviewed(self) -> NDArray[np.bool_]:
        """Which rows are reviewed cases. They may train a model, but never certify or test it."""
        return self.source.reviewed[self.source_rows]

    @property
    def cases(self) -> NDArray[np.bool_]:
        return self.reviewed | np.isin(self.source_rows, self.source.cases)

    @property
    def unknown(self) -> NDArray[np.bool_]:
        return np.isin(self.source_rows, self.source.unknown)

    @property
    def originals(self) -> Rows:
        """For each row, the first that shows the same picture."""
        return np.unique(self.pictures, return_index=True)[1][self.pictures]

    @cached_property
    def parts(self) -> NDArray[np.object_]:
        """Each row's tags."""
        return np.array(self.source.part_of_each, dtype=object)[self.source_rows]

    @cached_property
    def group_hashes(self) -> NDArray[np.uint64]:
        """A hash of the name of each row's group, or `NO_GROUP`."""
        names = [self.source.groups[row] for row in self.source_rows.tolist()]
        hashes = {name: _group_hash(name) for name in set(names)}
        return np.array([hashes[name] for name in names], dtype=np.uint64)

    def leaders(self, rows: Rows) -> Rows:
        """Those of the rows that stand for a unit. Unless it is taken by study, all do."""
        return rows

    def truths(self, rows: Rows) -> NDArray[Any]:
        """Class numbers, values, or masks as text: what a task compares its answers with."""
        return self.source.truths(self.source_rows[rows], map(self.mask, rows))

    def mask(self, row: int) -> Mask:
        """The (H, W) class numbers of an image's pixels, with `IGNORED` where they do not count."""
        assert self.masks is not None
        return self.masks[row]

    def split(self, seed: int, earlier: NDArray[np.int8] | None = None) -> NDArray[np.int8]:
        """Assign every row a `Split`, as `make_splits` describes."""
        ties = (self.fingerprints, self.clusters)
        given, fewest = self.given_splits, self.source.fewest_calibrating
        splits = make_splits(self.labels, *ties, given, seed, earlier, self.reviewed, fewest)
        return self.settle(splits)

    def settle(self, splits: NDArray[np.int8]) -> NDArray[np.int8]:
        """`splits`, less any unknown row that its group or duplicate drew out of calibration."""
        return np.where(
            self.unknown & (splits != Split.CALIBRATION), Split.LEFT_OUT, splits
        ).astype(np.int8)

    def name(self, row: int) -> str:
        return self.source.names[int(self.source_rows[row])].encode(errors="replace").decode()


def for_each(
    work: Callable[[Item], Result],
    items: Sequence[Item],
    description: str,
    *,
    threaded: bool = True,
    at_once: int = FILES_AT_ONCE,
) -> Iterator[Result | DemurError]:
    """Yield each result or failure in order. At most `at_once` of them wait in memory."""

    def attempt(item: Item) -> Result | DemurError:
        try:
            return work(item)
        except DemurError as error:
            return error.detached()

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        for start in progress(range(0, len(items), at_once), description):
            chunk = items[start : start + at_once]
            yield from pool.map(attempt, chunk) if threaded else map(attempt, chunk)


def for_each_image(
    source: Source, rows: Rows, work: Callable[[int], Result], description: str
) -> Iterator[Result | DemurError]:
    """Run `work` on several threads, yielding each result or failure in order."""
    at_once = WHOLE_IMAGES_AT_ONCE if source.keeps_sizes else FILES_AT_ONCE
    # For arrays there is no decoding to overlap, and threads would only contend.
    threaded = not source.in_arrays
    return for_each(work, rows.tolist(), description, threaded=threaded, at_once=at_once)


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
    images, masks = ArrayCache(len(source), cache_folder), ArrayCache(len(source), cache_folder)
    readings = for_each_image(source, np.arange(len(source)), read, "Reading images")
    for row, reading in enumerate(readings):
        if isinstance(reading, DemurError):
            problems.append(f"{source.names[row]}: {reading}")
        else:
            images.add(reading.pixels)
            if reading.mask is not None:
                masks.add(reading.mask)
            digests += _fingerprint(reading.pixels, source.groups[row])
            thumbnails += reading.thumbnail
            kept.append(row)
        if thumbnails and (row % FILES_AT_ONCE == 0 or row == len(source) - 1):
            sketches += sketches_of(bytes(thumbnails)).tobytes()
            thumbnails.clear()
    report_problems(problems, skip_unreadable and bool(kept))

    rows = np.array(kept, dtype=np.int64)
    source = _without_empty_classes(source, rows)
    fingerprints = np.frombuffer(bytes(digests), dtype="<u8")
    groups, copies = [source.groups[row] for row in kept], None
    if not source.published:
        distinct = np.unique(fingerprints, return_index=True)[1]
        copies = find_copies(np.frombuffer(sketches, np.uint8).reshape(-1, SKETCH_BYTES), distinct)
        copies = _without_lookalikes(copies, fingerprints, groups)
    dataset = Dataset(
        source,
        rows,
        images if preprocessing.tiled or preprocessing.free_shape else images.stacked(),
        source.labels[rows],
        source.given_splits[rows],
        fingerprints,
        clusters=find_clusters(fingerprints, groups, copies),
        pictures=find_clusters(fingerprints, [""] * len(kept), copies),
        masks=masks or None,
    )
    for warning in source.warnings(rows, rows[dataset.originals]):
        warn(warning)
    return dataset


def read_again(
    dataset: Dataset, rows: Rows, preprocessing: Preprocessing, cache_folder: Path | None = None
) -> tuple[Pixels, NDArray[np.uint64]]:
    """The pixels and fingerprints of some rows under another preprocessing."""
    images = ArrayCache(len(rows), cache_folder)
    fingerprints = fingerprints_under(dataset, rows, preprocessing, images.add)
    return images.stacked(), fingerprints


def fingerprints_under(
    dataset: Dataset,
    rows: Rows,
    preprocessing: Preprocessing,
    keep: Callable[[Pixels], None] | None = None,
) -> NDArray[np.uint64]:
    source, digests = dataset.source, bytearray()

    def read(row: int) -> Pixels:
        return read_pixels(source.fetch(row), preprocessing)

    readings = for_each_image(source, dataset.source_rows[rows], read, "Resizing images")
    for row, reading in zip(rows.tolist(), readings, strict=True):
        if isinstance(reading, DemurError):
            raise DataError(f"{dataset.name(row)} could be read only once: {reading}")
        if keep:
            keep(reading)
        digests += _fingerprint(reading, source.groups[dataset.source_rows[row]])
    return np.frombuffer(bytes(digests), dtype="<u8")


def _fingerprint(pixels: Pixels, group: str) -> bytes:
    """Blank pictures are equal without being copies, so each group's has a hash of its own."""
    content = pixels.tobytes()
    if _group_hash(group) != NO_GROUP and pixels.min() == pixels.max():
        content += _group_hash(group).to_bytes(8)
    return hashlib.blake2b(content, digest_size=8).digest()


def _without_lookalikes(copies: Rows, fingerprints: NDArray[np.uint64], groups: list[str]) -> Rows:
    """The pairs of `copies`, less those of recurring scenes if these chain the groups together.

    Every board of one design has the same tracks, and tying them would make one group of all.
    """
    pictures = find_clusters(fingerprints, [""] * len(groups), copies)
    hashes = np.array([_group_hash(name) for name in groups], dtype=np.uint64)
    shown_in = np.unique(np.column_stack([pictures.astype(np.uint64), hashes]), axis=0)
    recurs = np.bincount(shown_in[:, 0].astype(np.int64)) > MOST_GROUPS_OF_A_COPY
    first, second = hashes[copies.T]
    between_groups = (first != second) & (first != NO_GROUP) & (second != NO_GROUP)
    fewer: Rows = copies[~(between_groups & recurs[pictures[copies[:, 0]]])]
    chained, untied = (
        np.bincount(find_clusters(fingerprints, groups, pairs)).max() for pairs in (copies, fewer)
    )
    if chained <= max(LONGEST_CHAIN * len(groups), 2 * untied):
        return copies
    warn(
        f"Pictures that look alike in many groups would tie {chained:,} images together, so they "
        "are taken for a scene that recurs. If they are copies, give them one group."
    )
    return fewer


def _group_hash(name: str) -> int:
    if not name or name.startswith(COPIES):
        return NO_GROUP
    return hash_of_group(name)


class _Reading(NamedTuple):
    pixels: Pixels
    thumbnail: bytes
    mask: Mask | None = None


def _read(source: Source, preprocessing: Preprocessing, row: int) -> _Reading:
    """The pixels that `read_pixels` gives, and from the same decoding a thumbnail."""
    image = source.fetch(row)
    as_needed = (preprocessing.shape, np.dtype(np.uint8)) if preprocessing.wanted_side else None
    if isinstance(image, np.ndarray) and (image.shape, image.dtype) == as_needed:
        plain = image[..., 0] if image.shape[2] == 1 else image
        return _Reading(image, b"" if source.published else thumbnail(Image.fromarray(plain)))
    decoded = decode(image, wanted_side=preprocessing.wanted_side)
    picture = preprocessing.picture(decoded)
    small = b"" if source.published else thumbnail(picture.image, picture.box)
    mask = source.mask(row, Frame(*picture.image.size, decoded.orientation))
    return _Reading(preprocessing.apply(picture), small, mask)


def _without_empty_classes(source: Source, rows: Rows) -> Source:
    """A folder of skipped files is no class."""
    present = np.unique(source.labels[rows])
    if source.classes_fixed or not 2 <= len(present) < len(source.classes):
        return source
    labels = np.searchsorted(present, source.labels).clip(max=len(present) - 1)
    return replace(source, classes=tuple(source.classes[k] for k in present), labels=labels)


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
