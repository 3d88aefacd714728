"""The original data and the verdicts as one set, in which every image has its split."""

import hashlib
from collections.abc import Sequence

import numpy as np

from demur.bundles import Bundle
from demur.core.errors import DataError
from demur.core.retraining import Verdicts
from demur.core.tags import narrowed
from demur.images import ImageInput
from demur.runtime.draws.given import normalise
from demur_training.data import DataRequest, Dataset, Source, Split, load_dataset
from demur_training.data.dealing import SplitData, deal_as_before
from demur_training.data.history import History
from demur_training.data.request import Remembered
from demur_training.data.splits import find_clusters
from demur_training.make.retraining.verdicts import DealtVerdict
from demur_training.tasks.reading import load_dataset_for, open_source_for
from demur_training.tasks.task import OfflineTask


def read_original(bundle: Bundle, request: DataRequest) -> SplitData:
    """The data that the bundle was made from, with each image in the split that it had."""
    try:
        source = open_source_for([bundle], request)
    except DataError as error:
        raise DataError(
            f"The original data of '{bundle.name}' cannot be read: {error} "
            "If it has moved, name it with `demur retrain NAME --data DATA`."
        ) from error
    dataset = load_dataset_for(bundle, source, skip_unreadable=True)
    trained_here = bundle.manifest.method is None and bundle.manifest.takes_images
    return deal_as_before(dataset, History.of(bundle), trained_here=trained_here)


def combine(
    original: SplitData | None,
    dealt: Sequence[DealtVerdict],
    classes: tuple[str, ...],
    task: OfflineTask,
    verdicts: Verdicts,
    tag_names: tuple[str, ...] = (),
) -> Source:
    """One source of the original images and the verdicts.

    The original rows come first. `classes` starts with the old version's, in their order.
    """
    names, groups, parts, labels, splits = [], [], [], [], []
    rows: list[int] = []
    if original:
        dataset, used = original.dataset, original.splits != Split.LEFT_OUT
        rows = dataset.source_rows[used].tolist()
        names = [dataset.source.names[row] for row in rows]
        groups = [dataset.source.groups[row] for row in rows]
        parts = dataset.parts[used].tolist()
        labels, splits = dataset.labels[used].tolist(), original.splits[used].tolist()
    unknown = [each.example for each in dealt if not each.example.is_known]
    dealt = [each for each in dealt if each.example.is_known]
    examples = [each.example for each in dealt]
    numbers: dict[object, int] = {name: number for number, name in enumerate(classes)}

    def fetch(row: int) -> ImageInput:
        if original and row < len(rows):
            return original.dataset.source.fetch(rows[row])
        return verdicts.read_image(examples[row - len(rows)])

    source = original.dataset.source if original else None
    images = Source(
        classes,
        [*names, *(f"case {each.case}" for each in examples)],
        np.array([*labels, *(numbers.get(each.truth, 0) for each in examples)], dtype=np.int64),
        np.array([*splits, *(each.split for each in dealt)], dtype=np.int8),
        [*groups, *(each.group or "" for each in examples)],
        # That mark only keeps a row in training, where these splits have put it already.
        np.zeros(len(rows) + len(examples), dtype=bool),
        fetch,
        can_flip=source.can_flip if source is not None else True,
        credit=f"{source.credit}; verdicts" if source is not None and source.credit else None,
        classes_fixed=True,
        classless=[row for row, each in enumerate(examples, len(rows)) if each.truth is None],
        lost=verdicts.lost,
        reading=source.reading if source is not None else Remembered(),
        cases=range(len(rows), len(rows) + len(examples)),
        parts=[*parts, *(narrowed(each.part, tag_names) for each in examples)],
        tag_names=tag_names,
    )
    return task.with_verdicts(images, source, rows, examples, verdicts).with_unknown(
        [f"case {each.case}" for each in unknown],
        [each.group or "" for each in unknown],
        [narrowed(each.part, tag_names) for each in unknown],
        lambda row: verdicts.read_image(unknown[row]),
        Split.CALIBRATION,
    )


def load_combined(
    old: Bundle, source: Source, original: SplitData | None, dealt: Sequence[DealtVerdict]
) -> Dataset:
    """Load the `source` that `combine` made of `original` and `dealt`, be it images or scores."""
    if old.manifest.takes_images:
        return load_dataset(source, old.manifest.preprocessing, skip_unreadable=True)
    shape = (len(dealt), old.manifest.samples, len(source.classes))
    scores = normalise(np.array([each.example.scores for each in dealt]).reshape(shape))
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
