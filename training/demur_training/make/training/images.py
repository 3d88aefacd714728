"""The labelled images, read and split once, whatever network and size are chosen later."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from demur.core.errors import DataError, OptionError
from demur.core.stats import fewest_trials, upper_bound
from demur.images import Preprocessing
from demur_training.calibration.by_task import CALIBRATING
from demur_training.data import Dataset, Source, Split, load_dataset
from demur_training.data.dataset import Rows, read_again
from demur_training.data.history import History
from demur_training.data.source import check_distinct
from demur_training.data.splits import SPLITS, shuffle_keys
from demur_training.data.survey import choose_preprocessing, usual_side
from demur_training.make.training.by_task import TASKS
from demur_training.make.training.earlier_run import EarlierRun
from demur_training.make.training.fit import CHECKPOINT
from demur_training.make.training.options import TrainOptions
from demur_training.networks.batches import Examples
from demur_training.progress import say, warn
from demur_training.tasks.fitting import TrainingTask

MOST_CLASSES = 1_000
CLASSES_LISTED = 40


@dataclass(frozen=True)
class Material:
    # The splits follow from these small pictures, so every network gets the same test images.
    preprocessing: Preprocessing
    dataset: Dataset
    splits: NDArray[np.int8]
    # The longer side of a typical file.
    side: int
    cache: Path

    @classmethod
    def read(cls, source: Source, options: TrainOptions, earlier: EarlierRun | None) -> "Material":
        source = _with_class_names(source, options, earlier)
        if earlier:
            form = earlier.bundle.manifest.preprocessing
        else:
            given = (options.colour, options.resize, options.intensity_range)
            form = choose_preprocessing(source, None, *given)
            form = with_side(form, min(form.width, options.size or form.width))
        cache = (options.out / CHECKPOINT).parent
        cache.mkdir(parents=True, exist_ok=True)
        skip = options.skip_unreadable
        dataset = load_dataset(source, form, skip_unreadable=skip, cache_folder=cache)
        return cls(
            form, dataset, _splits(dataset, options.seed, earlier), usual_side(source), cache
        )

    @property
    def classes(self) -> tuple[str, ...]:
        return self.dataset.source.classes

    @property
    def task(self) -> TrainingTask:
        return TASKS[self.dataset.source.task](self.classes)

    @cached_property
    def sizes(self) -> dict[Split, int]:
        return {split: int((self.splits == split).sum()) for split in SPLITS}

    def rows(self, split: Split, most: int | None = None) -> Rows:
        """The split's rows, or a random `most` of them that is the same in every run."""
        rows = np.flatnonzero(self.splits == split)
        if most is None or most >= len(rows):
            return rows
        order = np.argsort(shuffle_keys(self.dataset.fingerprints[rows], seed=-3), kind="stable")
        return np.sort(rows[order[:most]])

    def sample(self, split: Split, most: int, side: int) -> Examples:
        """Some images of a split at another size, for a trial."""
        rows = self.rows(split, most)
        if (form := with_side(self.preprocessing, side)) == self.preprocessing:
            return self.task.examples(self.dataset, rows, side)
        pixels, _ = read_again(self.dataset, rows, form, self.cache)
        return Examples(pixels, self.dataset.truths(rows), np.arange(len(rows)))

    def describe(self) -> None:
        dataset = self.dataset
        self.task.describe(dataset, self.rows(Split.TRAINING))
        say(f"Splits: {', '.join(f'{s.name.lower()} {n:,}' for s, n in self.sizes.items())}.")
        if left_out := len(self.rows(Split.LEFT_OUT)):
            warn(f"Leaving out {left_out:,} images whose duplicate or group is in another split.")

        independent = len(np.unique(dataset.clusters[self.rows(Split.CALIBRATION)]))
        say(
            f"With {independent:,} independent calibration images, the strictest error that can be "
            f"certified at 95% confidence is {float(upper_bound(0, independent)):.2%}."
        )
        policy = CALIBRATING[dataset.source.task].defaults[0]
        risk = float(policy.removeprefix("risk-")) / 100
        if dataset.source.biased:
            warn("These are reviewed cases, not a random sample, so no policy will make a promise.")
        elif independent < (needed := fewest_trials(risk, 0.95)):
            warn(f"{policy} takes at least {needed}, so it will refer every image.")


def with_side(preprocessing: Preprocessing, side: int) -> Preprocessing:
    """A picture that is tiled keeps its size, and `side` is only that of the training crops."""
    if preprocessing.tiled:
        return preprocessing
    return preprocessing.model_copy(update={"width": side, "height": side})


def _splits(dataset: Dataset, seed: int, earlier: EarlierRun | None) -> NDArray[np.int8]:
    """The images of a run that is continued keep their splits, and so do its groups."""
    if earlier is None:
        return dataset.split(seed)
    history = History.of(earlier.bundle)
    before = history.splits_of(dataset)
    new = before == Split.UNASSIGNED
    for split in (Split.VALIDATION, Split.TRAINING):
        before[new & history.touches(dataset, split)] = split
    splits = dataset.split(seed, before)
    # What the data holds out must not train just because its group did.
    held_out = dataset.given_splits > Split.TRAINING
    splits[new & held_out & (before == Split.TRAINING)] = Split.LEFT_OUT
    return splits


def _with_class_names(source: Source, options: TrainOptions, earlier: EarlierRun | None) -> Source:
    if options.classes:
        # Masks need not hold every class, and one with a value beyond them is named.
        one_each = source.numbered and len(options.classes) == len(source.classes)
        if not (one_each or source.tiled):
            raise OptionError(
                f"--classes names the numbered classes of arrays, one name each; "
                f"this data has {', '.join(source.classes[:CLASSES_LISTED])}."
            )
        check_distinct(options.classes)
        source = source.with_classes(options.classes)
    elif earlier and source.numbered:
        source = source.with_classes(earlier.bundle.manifest.classes)
    if source.classes and not 2 <= len(source.classes) <= MOST_CLASSES:
        raise DataError(
            f"Training takes 2 to {MOST_CLASSES:,} classes, not {len(source.classes):,}."
        )
    return source
