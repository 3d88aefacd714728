"""Reading the data, splitting it, and settling every option before training starts."""

import hashlib
import math
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from demur.errors import DataError, OptionError
from demur.images import Preprocessing
from demur.stats import fewest_trials, upper_bound
from demur_training.datasets import DataRequest, Dataset, Source, Split, load_dataset, open_source
from demur_training.datasets.dataset import Rows
from demur_training.datasets.history import History
from demur_training.datasets.source import check_distinct
from demur_training.datasets.splits import SPLITS
from demur_training.datasets.survey import choose_preprocessing
from demur_training.fitting.augment import parse_augmentations
from demur_training.fitting.earlier_run import EarlierRun
from demur_training.fitting.fit import CHECKPOINT, Schedule
from demur_training.fitting.optimisers import OPTIMISERS
from demur_training.fitting.options import TrainOptions
from demur_training.nets import PRETRAINED_PREFIX, Recipe, recipe_for
from demur_training.nets.noise import Noise
from demur_training.nets.pretrained import own_preprocessing
from demur_training.progress import say, warn

MOST_CLASSES = 1_000
CLASSES_LISTED = 40
# A continued run takes smaller steps, so as not to wipe out what it starts from.
CONTINUED_RATE = 0.3


@dataclass(frozen=True)
class Plan:
    options: TrainOptions
    net: str
    recipe: Recipe
    noise: Noise
    noise_from: str
    optimiser: str
    preprocessing: Preprocessing
    dataset: Dataset
    splits: NDArray[np.int8]
    history: History
    schedule: Schedule
    earlier: EarlierRun | None

    def rows(self, split: Split) -> Rows:
        return np.flatnonzero(self.splits == split)

    @property
    def sizes(self) -> dict[str, int]:
        return {split.name.lower(): len(self.rows(split)) for split in SPLITS}

    @property
    def settings(self) -> dict[str, Any]:
        """Everything but the data that decides the weights, by the name of its flag."""
        return {
            "net": self.net,
            "noise": self.noise.family,
            "rate": self.noise.rate,
            "noise-from": self.noise_from,
            "optimiser": self.optimiser,
            "epochs": self.schedule.epochs,
            "batch-size": self.schedule.batch_size,
            "augment": ",".join(self.schedule.augmentations) or "none",
            "seed": self.schedule.seed,
            "freeze": self.options.freeze or None,
            "from": self.earlier.bundle.name if self.earlier else None,
        }

    @property
    def data_name(self) -> str:
        return DataRequest.of(self.options.data).name

    @property
    def data_hash(self) -> str:
        arrays = (self.dataset.fingerprints, self.dataset.labels, self.splits)
        return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()

    @property
    def command(self) -> str:
        """The command for the model card. It has names for paths, since a card is shared."""
        form = self.preprocessing
        flags = {**self.settings, "size": form.width, "colour": form.colour, "resize": form.resize}
        if form.scaling:
            del flags["resize"]  # The flag would set the backbone's own resizing aside.
        if self.options.samples != TrainOptions.samples:
            flags["samples"] = self.options.samples
        if self.options.classes:
            flags["classes"] = ",".join(self.options.classes)
        if self.net.startswith("hf:") and Path(self.net[3:]).is_absolute():
            flags["net"] = f"hf:{Path(self.net[3:]).name}"
        data = DataRequest.of(self.options.data).arguments
        words = ["demur", "train", *data, "--out", self.options.out.name]
        for flag, value in flags.items():
            if value is not None:
                words += [f"--{flag}"] if value is True else [f"--{flag}", str(value)]
        if form.intensity_range:
            words += ["--intensity-range", *(f"{end:g}" for end in form.intensity_range)]
        return shlex.join(words)


def make_plan(options: TrainOptions) -> Plan:
    earlier = EarlierRun.open(options.earlier_run) if options.earlier_run else None
    options = earlier.complete(options) if earlier else options
    net = options.net or "compact"
    recipe = recipe_for(net, options.freeze)
    rate = recipe.rate if options.rate is None else options.rate
    noise = Noise(options.noise or "bernoulli-dropout", rate)
    noise_from = options.noise_from or recipe.noise_from
    if noise_from not in recipe.layers[:-1]:
        raise OptionError(
            f"--noise-from '{noise_from}' is not a hidden layer of this network; "
            f"choose from {', '.join(recipe.layers[:-1])}."
        )
    optimiser = options.optimiser or recipe.optimiser
    if optimiser == "muon" and net.startswith(PRETRAINED_PREFIX):
        raise OptionError("muon would wipe out pretrained weights; use --optimiser adamw or sgd.")
    augmentations = parse_augmentations(options.augment or recipe.augment)
    if options.freeze and augmentations:
        raise OptionError("--freeze caches each image's features once, so use --augment none.")

    source = _with_class_names(open_source(options.data), options, earlier)
    if options.augment is None and not source.can_flip:
        augmentations = tuple(name for name in augmentations if name != "flip")
    if earlier:
        preprocessing = earlier.bundle.manifest.preprocessing
    else:
        preprocessing = _new_preprocessing(source, options, net, recipe)
    if preprocessing.width < recipe.smallest_size:
        raise OptionError(
            f"{net} needs --size {recipe.smallest_size} or more, not {preprocessing.width}."
        )
    cache = (options.out / CHECKPOINT).parent
    cache.mkdir(parents=True, exist_ok=True)
    dataset = load_dataset(
        source, preprocessing, skip_unreadable=options.skip_unreadable, cache_folder=cache
    )

    history = History.of(earlier.bundle) if earlier else History.empty()
    splits = dataset.split(options.seed, history.splits_of(dataset) if earlier else None)
    for split in SPLITS:
        history = history.adding(split, dataset.fingerprints[splits == split])

    images = int((splits == Split.TRAINING).sum())
    batch_size = options.batch_size or int(np.clip(images // 100, *recipe.batch_sizes))
    usual_epochs = recipe.epochs(images, batch_size)
    known_classes = set(earlier.bundle.manifest.classes if earlier else ())
    schedule = Schedule(
        options.epochs or (math.ceil(usual_epochs / 2) if earlier else usual_epochs),
        batch_size,
        augmentations,
        options.seed,
        OPTIMISERS[optimiser],
        CONTINUED_RATE if earlier or recipe.origin else 1,
        recipe.tempered,
        # A new class has only random weights to be averaged with.
        averaged=known_classes.issuperset(source.classes),
    )
    return Plan(
        options,
        net,
        recipe,
        noise,
        noise_from,
        optimiser,
        preprocessing,
        dataset,
        splits,
        history,
        schedule,
        earlier,
    )


def _new_preprocessing(
    source: Source, options: TrainOptions, net: str, recipe: Recipe
) -> Preprocessing:
    given = (options.size or recipe.size, options.colour, options.resize, options.intensity_range)
    chosen = choose_preprocessing(source, *given)
    if options.resize or not net.startswith(PRETRAINED_PREFIX):
        return chosen
    own = own_preprocessing(net.removeprefix(PRETRAINED_PREFIX), options.size)
    of_the_data = {"colour": chosen.colour, "intensity_range": chosen.intensity_range}
    return own.model_copy(update=of_the_data) if own else chosen


def _with_class_names(source: Source, options: TrainOptions, earlier: EarlierRun | None) -> Source:
    if options.classes:
        if not source.numbered or len(options.classes) != len(source.classes):
            raise OptionError(
                f"--classes names the numbered classes of an .npz or IDX set, one name each; "
                f"this data has {', '.join(source.classes[:CLASSES_LISTED])}."
            )
        check_distinct(options.classes)
        source = source.with_classes(options.classes)
    elif earlier and source.numbered:
        source = source.with_classes(earlier.bundle.manifest.classes)
    if not 2 <= len(source.classes) <= MOST_CLASSES:
        raise DataError(
            f"Training takes 2 to {MOST_CLASSES:,} classes, not {len(source.classes):,}."
        )
    return source


def describe(plan: Plan) -> None:
    dataset, form = plan.dataset, plan.preprocessing
    classes = dataset.source.classes
    counts = np.bincount(dataset.labels, minlength=len(classes))
    listed = [f"{name} ({count:,})" for name, count in zip(classes, counts.tolist(), strict=True)]
    if len(listed) > CLASSES_LISTED:
        listed[CLASSES_LISTED:] = [f"... (from {counts.min():,} to {counts.max():,} images each)"]
    say(f"Found {len(dataset):,} images in {len(classes):,} classes: {', '.join(listed)}.")
    say(f"Splits: {', '.join(f'{name} {size:,}' for name, size in plan.sizes.items())}.")
    say(f"Input: {form.width} by {form.height}, {form.colour}, resized by {form.resize}.")
    if form.scaling:
        say("Images are scaled as the backbone's own processor does; --resize overrides that.")
    if form.intensity_range:
        say("Deep files run from {:g} (black) to {:g} (white).".format(*form.intensity_range))
    say(
        f"Network: {plan.net} with {plan.noise.family} from {plan.noise_from}; "
        f"{plan.schedule.epochs} epochs; augmentation: {plan.settings['augment']}."
    )
    if left_out := len(plan.rows(Split.LEFT_OUT)):
        warn(f"Leaving out {left_out:,} images whose duplicate or group is in another split.")
    untrained = set(range(len(classes))) - set(dataset.labels[plan.rows(Split.TRAINING)].tolist())
    if untrained:
        warn(f"No training image has the class {', '.join(classes[k] for k in sorted(untrained))}.")

    independent = len(np.unique(dataset.clusters[plan.rows(Split.CALIBRATION)]))
    say(
        f"With {independent:,} independent calibration images, the strictest error that can be "
        f"certified at 95% confidence is {float(upper_bound(0, independent)):.2%}."
    )
    if dataset.source.biased:
        warn("These are reviewed cases, not a random sample, so no policy will make a promise.")
    elif independent < (needed := fewest_trials(0.02, 0.95)):
        warn(f"risk-2 takes at least {needed}, so the default policy will be budget-10.")
