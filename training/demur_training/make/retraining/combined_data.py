"""The original data and the verdicts as one set, in which every image has its split."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from demur.bundles import Bundle
from demur.core.errors import DataError
from demur.core.retraining import Verdicts
from demur.images import ImageInput
from demur.tasks import TaskName
from demur_training.data import DataRequest, Dataset, Source, Split
from demur_training.data.dealing import deal_roles
from demur_training.data.for_bundles import load_dataset_for, open_source_for
from demur_training.data.history import History
from demur_training.make.retraining.truths import WITH_TRUTHS
from demur_training.make.retraining.verdicts import Dealt


@dataclass(frozen=True)
class Original:
    dataset: Dataset
    # `LEFT_OUT` for the rows that are not used.
    splits: NDArray[np.int8]

    @classmethod
    def read(cls, bundle: Bundle, request: DataRequest) -> "Original":
        """Each image keeps the job that it had for this bundle. Any new ones train."""
        try:
            source = open_source_for([bundle], request)
        except DataError as error:
            raise DataError(
                f"The original data of '{bundle.name}' cannot be read: {error} "
                "If it has moved, name it with `demur retrain NAME --data DATA`."
            ) from error
        dataset = load_dataset_for(bundle, source, skip_unreadable=True)
        splits = History.of(bundle).splits_of(dataset)
        if (splits == Split.UNASSIGNED).all():
            trains = bundle.manifest.method is None and bundle.manifest.takes_images
            return cls(dataset, dataset.split(0) if trains else deal_roles(dataset, 0))
        given = np.maximum(dataset.given_splits, Split.TRAINING)
        return cls(dataset, np.where(splits == Split.UNASSIGNED, given, splits).astype(np.int8))

    def moving(self, these: NDArray[np.bool_], to: Split) -> "Original":
        return replace(self, splits=np.where(these, to, self.splits).astype(np.int8))


def join(
    original: Original | None,
    dealt: Sequence[Dealt],
    classes: tuple[str, ...],
    task: TaskName,
    verdicts: Verdicts,
) -> Source:
    """The original rows come first. `classes` starts with the old version's, in their order."""
    names, groups, labels, splits = [], [], [], []
    rows: list[int] = []
    if original:
        dataset, used = original.dataset, original.splits != Split.LEFT_OUT
        rows = dataset.source_rows[used].tolist()
        names = [dataset.source.names[row] for row in rows]
        groups = [dataset.source.groups[row] for row in rows]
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
        cases=range(len(rows), len(rows) + len(examples)),
    )
    return WITH_TRUTHS[task](images, source, rows, examples, verdicts).with_unknown(
        [f"case {each.case}" for each in unknown],
        [each.group or "" for each in unknown],
        lambda row: verdicts.read_image(unknown[row]),
        Split.CALIBRATION,
    )
