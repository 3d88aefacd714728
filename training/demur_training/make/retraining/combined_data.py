"""The original data and the verdicts as one set, in which every image has its split."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from demur.bundles import Bundle
from demur.core.errors import DataError
from demur.core.policy import StudyRule
from demur.core.retraining import Example, Verdicts
from demur.core.tags import narrowed
from demur.images import ImageInput
from demur.runtime.draws.given import normalise
from demur_training.data import DataRequest, Dataset, Source, Split
from demur_training.data.cascades import load_for_model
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
    study: StudyRule | None = None,
) -> Source:
    """One source of the original images and the verdicts.

    The original rows come first. `classes` starts with the old version's, in their order.
    """
    names, groups, parts, labels, splits = [], [], [], [], []
    rows: list[int] = []
    studies: list[str] = []
    if original:
        dataset, used = original.dataset, original.splits != Split.LEFT_OUT
        rows = dataset.source_rows[used].tolist()
        names = [dataset.source.names[row] for row in rows]
        groups = [dataset.source.groups[row] for row in rows]
        parts = dataset.parts[used].tolist()
        studies = np.array(dataset.source.study_of_each, dtype=object)[rows].tolist()
        labels, splits = dataset.labels[used].tolist(), original.splits[used].tolist()
    if study:
        dealt = _image_by_image(dealt, task, study)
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
        [*groups, *map(_group_of, examples)],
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
        studies=[*studies, *(each.case for each in examples)] if study else (),
        combine=f"{study.combine}:{study.normal or ''}" if study else None,
    )
    return task.with_verdicts(images, source, rows, examples, verdicts).with_unknown(
        [f"case {each.case}" for each in unknown],
        [*map(_group_of, unknown)],
        [narrowed(each.part, tag_names) for each in unknown],
        lambda row: verdicts.read_image(unknown[row]),
        Split.CALIBRATION,
        [each.case for each in unknown],
    )


def _group_of(example: Example) -> str:
    return example.group or (example.case if example.study_size else "")


def _image_by_image(
    dealt: Sequence[DealtVerdict], task: OfflineTask, rule: StudyRule
) -> list[DealtVerdict]:
    """Each image of a study, with the study's verdict.

    By `any`, nobody has said which of several images has the defect, so those teach nothing.
    """

    def can_teach(example: Example) -> bool:
        has_defect = set(task.classes_in(example)) - {rule.normal}
        return rule.combine == "mean" or example.study_size == 1 or not has_defect

    return [
        replace(each, example=replace(each.example, image=image))
        for each in dealt
        if each.split != Split.TRAINING or can_teach(each.example)
        for image in range(each.example.study_size)
    ]


def load_combined(
    old: Bundle, source: Source, original: SplitData | None, dealt: Sequence[DealtVerdict]
) -> Dataset:
    """Load the `source` that `combine` made of `original` and `dealt`, be it images or scores."""
    if old.manifest.takes_images:
        return load_for_model(source, old.manifest, skip_unreadable=True)
    shape = (len(dealt), old.manifest.samples, len(source.classes))
    sent = np.array([each.example.scores for each in dealt]).reshape(shape)
    scores = normalise(sent, old.task.draws_are_softmax)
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
