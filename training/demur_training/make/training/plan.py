"""Everything that decides a run, settled before training starts."""

import hashlib
import shlex
import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from demur.core.errors import OptionError
from demur.images import Preprocessing
from demur_training.data import DataRequest, Dataset, Split, open_source
from demur_training.data.dataset import Rows, read_again
from demur_training.data.history import History
from demur_training.data.splits import SPLITS
from demur_training.make.training.by_task import TASKS
from demur_training.make.training.choice import choose
from demur_training.make.training.earlier_run import EarlierRun
from demur_training.make.training.epochs import Schedule
from demur_training.make.training.images import Material, with_side
from demur_training.make.training.options import TrainOptions
from demur_training.make.training.setup import Setup
from demur_training.networks.batches import Examples
from demur_training.networks.pretrained import own_preprocessing
from demur_training.networks.recipes import BACKBONE_PREFIXES, without_path
from demur_training.progress import say


@dataclass(frozen=True)
class Plan:
    setup: Setup
    material: Material
    preprocessing: Preprocessing
    dataset: Dataset
    history: History
    schedule: Schedule
    earlier: EarlierRun | None
    # What makes an answer wrong, as in a manifest.
    error_limit: float | None

    @property
    def options(self) -> TrainOptions:
        return self.setup.options

    @property
    def splits(self) -> NDArray[np.int8]:
        return self.material.splits

    @property
    def side(self) -> int:
        """Of what the network is trained on."""
        form = self.preprocessing
        return self.setup.side(self.material) if form.tiled else form.width

    @property
    def samples(self) -> int:
        return self.options.samples or self.material.task.samples

    def examples(self, split: Split) -> Examples:
        return self.material.task.examples(self.dataset, self.rows(split), self.side)

    def rows(self, split: Split) -> Rows:
        most = self.options.training_images if split == Split.TRAINING else None
        return self.material.rows(split, most)

    def of_member(self, number: int) -> "Plan":
        """The members of an ensemble share their splits, and differ by seed."""
        if number == 0:
            return self
        seed, continued = self.options.seed + number, self.options.earlier_run
        return replace(
            self,
            setup=self.setup.having(seed=seed),
            schedule=replace(self.schedule, seed=seed),
            earlier=EarlierRun.open(continued, number) if continued else None,
        )

    @property
    def sizes(self) -> dict[str, int]:
        return {split.name.lower(): len(self.rows(split)) for split in SPLITS}

    @property
    def settings(self) -> dict[str, Any]:
        """Everything but the data that decides the weights, by the name of its flag."""
        form = self.preprocessing
        return {
            "net": self.setup.net,
            "noise": self.setup.noise.family,
            "rate": self.setup.noise.rate,
            "noise-from": self.setup.noise_from,
            "optimiser": self.setup.optimiser,
            "epochs": self.schedule.epochs,
            "training-images": self.options.training_images,
            "size": self.side,
            # The flag would set a backbone's own resizing aside.
            "resize": None if form.scaling or form.tiled else form.resize,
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
        digest = hashlib.sha256(b"".join(array.tobytes() for array in arrays))
        # The labels of masks and numbers are only strata. A mask's text depends on its encoder.
        if (masks := self.dataset.masks) is not None:
            for mask in masks:
                digest.update(mask.tobytes())
        elif not self.dataset.source.classes:
            digest.update(self.dataset.truths(np.arange(len(self.dataset))).tobytes())
        return digest.hexdigest()

    @property
    def command(self) -> str:
        """The command for the model card. It has names for paths, since a card is shared."""
        form = self.preprocessing
        flags = {**self.settings, "colour": form.colour}
        for name in ("samples", "views", "members"):
            if (count := getattr(self.options, name)) != getattr(TrainOptions, name):
                flags[name] = count
        if limit_option := self.material.task.limit_option:
            flags["task"] = self.options.task
            flags[limit_option.replace("_", "-")] = self.error_limit
        if self.options.classes:
            flags["classes"] = ",".join(self.options.classes)
        flags["max-unfamiliar"] = self.options.max_unfamiliar
        flags["keep-examples"] = self.options.keep_examples or None
        flags["int8"] = self.options.int8 or None
        flags["net"] = without_path(self.setup.net)
        data, name = DataRequest.of(self.options.data).arguments, self.options.out.name
        words = [] if self.options.succeeds else ["demur", "train", *data, "--out", name]
        for flag, value in flags.items():
            if value is not None:
                words += [f"--{flag}"] if value is True else [f"--{flag}", str(value)]
        if form.intensity_range:
            words += ["--intensity-range", *(f"{end:g}" for end in form.intensity_range)]
        retraining = f"demur retrain {name}  # with " if self.options.succeeds else ""
        return retraining + shlex.join(words)


def make_plan(options: TrainOptions) -> Plan:
    started = time.monotonic()
    earlier = EarlierRun.open(options.earlier_run) if options.earlier_run else None
    source = open_source(options.data)
    options = replace(options, task=source.task)
    _refuse_other_tasks_options(options)
    options = earlier.complete(options) if earlier else options
    if options.net or options.freeze:
        Setup.of(options)  # Refuse what does not go together before the images are read.
    material = Material.read(source, options, earlier)
    material.describe()
    error_limit = _error_limit(options, material, earlier)
    setup = choose(options, material, started)

    form = material.preprocessing if earlier else _preprocessing(setup, material)
    dataset = material.dataset
    if form != material.preprocessing:
        pixels, fingerprints = read_again(dataset, np.arange(len(dataset)), form, material.cache)
        dataset = replace(dataset, pixels=pixels, fingerprints=fingerprints)
    history = History.of(earlier.bundle) if earlier else History.empty()
    history = history.adding_splits(dataset, material.splits)

    images = len(material.rows(Split.TRAINING, setup.options.training_images))
    schedule = setup.schedule(images, material.task)
    # A new class has only random weights to be averaged with.
    if earlier and set(earlier.bundle.manifest.classes).issuperset(material.classes):
        schedule = replace(schedule, averaged=True)
    return Plan(setup, material, form, dataset, history, schedule, earlier, error_limit)


def _refuse_other_tasks_options(options: TrainOptions) -> None:
    given = [task(()).limit_option for name, task in TASKS.items() if name != options.task]
    given = [name for name in given if name and getattr(options, name) is not None]
    if options.task == "segmentation":
        given += ["views"] * (options.views > 1) + ["resize"] * bool(options.resize)
    if given:
        flag = str(given[0]).replace("_", "-")
        raise OptionError(f"This data is read for {options.task}, which takes no --{flag}.")


def _error_limit(
    options: TrainOptions, material: Material, earlier: EarlierRun | None
) -> float | None:
    task, before = material.task, options.succeeds or earlier
    given: float | None = getattr(options, task.limit_option) if task.limit_option else None
    inherited = before.bundle.manifest.error_limit if before else None
    return given or inherited or task.usual_limit(material.dataset, material.rows(Split.TRAINING))


def _preprocessing(setup: Setup, material: Material) -> Preprocessing:
    chosen = with_side(material.preprocessing, setup.side(material))
    if setup.options.resize or not setup.net.startswith(BACKBONE_PREFIXES):
        return chosen
    own = own_preprocessing(setup.net, setup.options.size)
    of_the_data = {"colour": chosen.colour, "intensity_range": chosen.intensity_range}
    return own.model_copy(update=of_the_data) if own else chosen


def describe(plan: Plan) -> None:
    form, setup = plan.preprocessing, plan.setup
    reduced = f", reduced from about {side}" if (side := plan.material.side) > form.width else ""
    if form.tiled:
        say(f"Input: {form.colour}, at each image's own size; it trains on crops of {plan.side}.")
    else:
        size = f"{form.width} by {form.height}{reduced}"
        say(f"Input: {size}, {form.colour}, resized by {form.resize}.")
    if form.scaling:
        say("Images are scaled as the backbone's own processor does; --resize overrides that.")
    if form.intensity_range:
        say("Deep files run from {:g} (black) to {:g} (white).".format(*form.intensity_range))
    say(
        f"Network: {setup.net} with {setup.noise.family} from {setup.noise_from}; "
        f"{plan.schedule.epochs} epochs; augmentation: {plan.settings['augment']}."
    )
    if (used := len(plan.rows(Split.TRAINING))) < (there := plan.material.sizes[Split.TRAINING]):
        say(f"It learns from a random {used:,} of the {there:,} training images.")
    if not plan.options.succeeds:
        say(f"To repeat this run: {plan.command}")
