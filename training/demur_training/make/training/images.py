"""The labelled images of a run, read and split once, whatever network is chosen later."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from demur.core.errors import DataError, OptionError
from demur.core.stats import fewest_trials, upper_bound
from demur.images import Preprocessing
from demur_training.data import Source, Split, load_dataset
from demur_training.data.dataset import Rows, read_again
from demur_training.data.dealing import SplitData, deal_for_training
from demur_training.data.history import History
from demur_training.data.source import check_distinct
from demur_training.data.splits import shuffled
from demur_training.data.survey import choose_preprocessing, usual_side
from demur_training.make.training.checkpoints import CHECKPOINT, EarlierRun
from demur_training.networks.batches import Batches
from demur_training.options import TrainOptions
from demur_training.progress import say, warn
from demur_training.tasks import TASKS
from demur_training.tasks.fitting import Fitting

CLASSES_LISTED = 40


@dataclass(frozen=True)
class TrainingImages(SplitData):
    """They are split as small pictures, so that every network gets the same test images."""

    preprocessing: Preprocessing
    # The longer side of a typical file.
    side: int
    cache: Path
    # Those of the small pictures, which also decide any random subset.
    small_fingerprints: NDArray[np.uint64]

    @classmethod
    def read(cls, source: Source, options: TrainOptions, earlier: EarlierRun | None) -> Self:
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
        history = History.of(earlier.bundle) if earlier else None
        splits = deal_for_training(dataset, options.seed, history).splits
        return cls(dataset, splits, form, usual_side(source), cache, dataset.fingerprints)

    @cached_property
    def fitting(self) -> Fitting:
        return TASKS[self.dataset.source.task].fitting(self.dataset.source.classes)

    def subset(self, split: Split, most: int | None) -> Rows:
        """The split's rows, or a random `most` of them that is the same in every run."""
        rows = self.rows(split)
        if most is None or most >= len(rows):
            return rows
        return np.sort(shuffled(rows, self.small_fingerprints, seed=-3)[:most])

    def sample(self, split: Split, most: int, side: int) -> Batches:
        """Some images of a split at another size, for a trial."""
        rows, form = self.subset(split, most), with_side(self.preprocessing, side)
        if form == self.preprocessing:
            return self.fitting.batches(self.dataset, rows, side)
        pixels, _ = read_again(self.dataset, rows, form, self.cache)
        batches = self.fitting.batches(self.dataset, rows, side)
        labels = batches.labels[rows]
        return replace(batches, inputs=pixels, labels=labels, rows=np.arange(len(rows)))

    def prepared_by(self, form: Preprocessing) -> Self:
        """All the images as the chosen network takes them, in the same splits."""
        if form == self.preprocessing:
            return self
        rows = np.arange(len(self.dataset))
        pixels, fingerprints = read_again(self.dataset, rows, form, self.cache)
        dataset = replace(self.dataset, pixels=pixels, fingerprints=fingerprints)
        return replace(self, dataset=dataset, preprocessing=form)

    def describe(self) -> None:
        dataset = self.dataset
        self.fitting.describe(dataset, self.rows(Split.TRAINING))
        self.say_sizes()
        left_out = len(self.rows(Split.LEFT_OUT))
        if left_out:
            warn(f"Leaving out {left_out:,} images whose duplicate or group is in another split.")

        independent = len(np.unique(dataset.clusters[self.rows(Split.CALIBRATION)]))
        units = "studies" if dataset.source.studies else "images"
        say(
            f"With {independent:,} independent calibration {units}, the strictest error that can "
            f"be certified at 95% confidence is {float(upper_bound(0, independent)):.2%}."
        )
        policy = TASKS[dataset.source.task].calibration.defaults[0]
        risk = float(policy.removeprefix("risk-")) / 100
        needed = fewest_trials(risk, 0.95)
        if dataset.source.biased:
            warn("These are reviewed cases, not a random sample, so no policy will make a promise.")
        elif independent < needed:
            warn(f"{policy} takes at least {needed}, so it will refer every image.")


def with_side(preprocessing: Preprocessing, side: int) -> Preprocessing:
    """The preprocessing for square pictures of that side.

    A picture that is tiled keeps its size, and `side` is only that of the training crops.
    """
    if preprocessing.tiled:
        return preprocessing
    return preprocessing.model_copy(update={"width": side, "height": side})


def _with_class_names(source: Source, options: TrainOptions, earlier: EarlierRun | None) -> Source:
    if options.classes:
        if not TASKS[source.task].fitting(source.classes).may_rename(source, options.classes):
            raise OptionError(
                f"--classes names the numbered classes of arrays, one name each; "
                f"this data has {', '.join(source.classes[:CLASSES_LISTED])}."
            )
        check_distinct(options.classes)
        source = source.with_classes(options.classes)
    elif earlier and source.numbered:
        source = source.with_classes(earlier.bundle.manifest.classes)
    if source.objection_to_training:
        raise DataError(source.objection_to_training)
    return source
