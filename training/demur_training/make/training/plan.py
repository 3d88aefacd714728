"""A run of `demur train`: its options and its images, and all that follows from the two."""

import hashlib
import itertools
import math
import shlex
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from demur.core.errors import OptionError
from demur.tasks import DEFAULT_TASK
from demur_training.data import DataRequest, Split
from demur_training.data.dataset import Rows
from demur_training.data.survey import LARGEST_DEFAULT_SIDE
from demur_training.make.training.checkpoints import EarlierRun
from demur_training.make.training.images import TrainingImages
from demur_training.networks.batches import Batches, parse_augmentations
from demur_training.networks.layers import Noise, Normalise
from demur_training.networks.recipes import BACKBONE_PREFIXES, Recipe, without_path
from demur_training.options import TrainOptions
from demur_training.progress import say
from demur_training.tasks import TASKS
from demur_training.tasks.task import OfflineTask

USUAL_NET = "compact"
PIXELS_FOR_STATISTICS = 2_048_000
# Weights that are already trained take smaller steps, so as not to wipe out what they know.
CONTINUED_RATE = 0.3
IMAGENET_SIDE = 224
# A cascade's frozen second model pays a pass for each image that it learns from.
FROZEN_SECOND_IMAGES = 1_000


def recipe_with(options: TrainOptions) -> Recipe:
    """The network's recipe, changed as the options ask. What does not go together is refused."""
    net = options.net or USUAL_NET
    usual = TASKS[options.task or DEFAULT_TASK].fitting(()).recipe(net, options.freeze)
    recipe = replace(
        usual,
        noise=options.noise or usual.noise,
        rate=usual.rate if options.rate is None else options.rate,
        noise_from=options.noise_from or usual.noise_from,
        optimiser=options.optimiser or usual.optimiser,
        augment=options.augment or usual.augment,
    )
    Noise(recipe.noise, recipe.rate)  # It checks both.
    if recipe.noise_from not in recipe.layers[:-1]:
        raise OptionError(
            f"--noise-from '{recipe.noise_from}' is not a hidden layer of this network; "
            f"choose from {', '.join(recipe.layers[:-1])}."
        )
    if recipe.optimiser == "muon" and net.startswith(BACKBONE_PREFIXES):
        raise OptionError("muon would wipe out pretrained weights; use --optimiser adamw or sgd.")
    if parse_augmentations(recipe.augment) and options.freeze:
        raise OptionError("--freeze caches each image's features once, so use --augment none.")
    if options.freeze and options.members > 1:
        raise OptionError("With --freeze, every member would run one backbone; try --views.")
    return recipe


@dataclass(frozen=True)
class Plan:
    """To plan differently, change its options with `having`."""

    options: TrainOptions
    images: TrainingImages
    earlier: EarlierRun | None = None
    # What makes an answer wrong, as in a manifest.
    error_limit: float | None = None

    def having(self, **changes: Any) -> Self:
        return replace(self, options=replace(self.options, **changes))

    def of_member(self, number: int) -> Self:
        """The plan of an ensemble's member, which has the same splits and another seed."""
        if number == 0:
            return self
        continued = self.options.earlier_run
        earlier = EarlierRun.open(continued, number) if continued else None
        return replace(self.having(seed=self.options.seed + number), earlier=earlier)

    def of_second(self) -> Self:
        """The plan of a cascade's second model: the same splits, and its network's own recipe."""
        given = self.options
        is_frozen = str(given.then).startswith(BACKBONE_PREFIXES)
        options = TrainOptions(
            given.data,
            given.out,
            net=given.then,
            freeze=is_frozen,
            training_images=FROZEN_SECOND_IMAGES if is_frozen else given.training_images,
            # What the first model was kept from doing to its images suits no other either.
            augment=None if is_frozen else given.augment,
            epochs=None if is_frozen else given.epochs,
            resize=self.images.preprocessing.resize,
            task=given.task,
            seed=given.seed,
            samples=given.samples,
            sweep_images=0,
            device=given.device,
        )
        return replace(self, options=options, earlier=None)

    @property
    def task(self) -> OfflineTask:
        return TASKS[self.options.task or DEFAULT_TASK]

    @property
    def net(self) -> str:
        return self.options.net or USUAL_NET

    @cached_property
    def recipe(self) -> Recipe:
        return recipe_with(self.options)

    @property
    def label(self) -> str:
        start = "from scratch" if self.recipe.origin is None else "fine-tuned"
        return f"{self.net}, {'frozen' if self.options.freeze else start}"

    @cached_property
    def augmentations(self) -> tuple[str, ...]:
        return parse_augmentations(self.recipe.augment)

    @property
    def samples(self) -> int:
        return self.options.samples or self.task.usual_samples

    @property
    def sizes(self) -> dict[Split, int]:
        """How many images of each split the run uses."""
        there = self.images.sizes[Split.TRAINING]
        used = min(there, self.options.training_images or there)
        return self.images.sizes | {Split.TRAINING: used}

    @cached_property
    def batch_size(self) -> int:
        usual = np.clip(self.sizes[Split.TRAINING] // 100, *self.recipe.batch_sizes)
        return self.options.batch_size or int(usual)

    @cached_property
    def epochs(self) -> int:
        usual = self.recipe.epochs(self.sizes[Split.TRAINING], self.batch_size)
        return self.options.epochs or (math.ceil(usual / 2) if self.options.earlier_run else usual)

    @property
    def rate_scale(self) -> float:
        """The factor on the optimiser's learning rates."""
        pretrained_by_muon = self.recipe.origin and self.recipe.optimiser == "muon"
        return CONTINUED_RATE if self.options.earlier_run or pretrained_by_muon else 1

    @property
    def sides(self) -> list[int]:
        """The sizes worth training at, smallest first. None is larger than the files."""
        recipe, images = self.recipe, self.images
        largest = max(images.side, min(images.preprocessing.width, LARGEST_DEFAULT_SIDE))
        largest += -largest % recipe.side_step
        fixed = self.options.size or recipe.size
        sides = [fixed] if fixed else sorted({min(size, largest) for size in recipe.sizes})
        if sides[0] < recipe.smallest_size:
            raise OptionError(
                f"{self.net} needs --size {recipe.smallest_size} or more, not {sides[0]}."
            )
        if sides[0] % recipe.side_step:
            raise OptionError(
                f"--size must be a multiple of {recipe.side_step} here, not {sides[0]}."
            )
        return sides

    @property
    def side(self) -> int:
        """The size that was given or chosen, or else the network's usual one."""
        if self.recipe.origin is None:
            return self.sides[0]
        return min(self.sides, key=lambda side: abs(side - IMAGENET_SIDE))

    @property
    def input_side(self) -> int:
        """The size that it trains at, once the images are prepared for the network."""
        form = self.images.preprocessing
        return self.side if form.tiled else form.width

    def rows(self, split: Split) -> Rows:
        return self.images.subset(split, self.sizes[split])

    def batches(self, split: Split) -> Batches:
        return self.images.fitting.batches(self.images.dataset, self.rows(split), self.input_side)

    def build(self, training: Batches) -> nn.Sequential:
        """A new network, which normalises its input as these images need."""
        _, side, _, channels = training.pixels(training.rows[:1]).shape
        spacing = max(1, len(training.rows) * side**2 // PIXELS_FOR_STATISTICS)
        sample = training.pixels(training.rows[::spacing]).reshape(-1, channels) / 255
        normalise = Normalise(sample.mean(axis=0).tolist(), (sample.std(axis=0) + 1e-3).tolist())
        torch.manual_seed(self.options.seed)
        recipe, fitting = self.recipe, self.images.fitting
        noise = Noise(recipe.noise, recipe.rate)
        network = recipe.build(normalise, side, fitting.outputs, noise, recipe.noise_from)
        fitting.complete(network, training)
        return network

    @property
    def settings(self) -> dict[str, Any]:
        """Everything but the data that decides the weights, by the name of its flag."""
        form = self.images.preprocessing
        return {
            "net": self.net,
            "noise": self.recipe.noise,
            "rate": self.recipe.rate,
            "noise-from": self.recipe.noise_from,
            "optimiser": self.recipe.optimiser,
            "epochs": self.epochs,
            "training-images": self.options.training_images,
            "size": self.input_side,
            # The flag would set a backbone's own resizing aside.
            "resize": None if form.scaling or form.tiled else form.resize,
            "batch-size": self.batch_size,
            "augment": ",".join(self.augmentations) or "none",
            "seed": self.options.seed,
            "freeze": self.options.freeze or None,
            "then": self.options.then,
            "from": self.earlier.bundle.name if self.earlier else None,
        }

    @property
    def data_hash(self) -> str:
        dataset, digest = self.images.dataset, hashlib.sha256()
        arrays: list[NDArray[Any]] = [dataset.fingerprints, dataset.labels, self.images.splits]
        for array in itertools.chain(arrays, self.images.fitting.truth_arrays(dataset)):
            digest.update(array.tobytes())
        return digest.hexdigest()

    @property
    def command(self) -> str:
        """The command for the model card. It has names for paths, since a card is shared."""
        options, form = self.options, self.images.preprocessing
        flags = self.settings | {"net": without_path(self.net), "colour": form.colour}
        flags["then"] = options.then and without_path(options.then)
        for name in ("samples", "views", "members"):
            if getattr(options, name) != getattr(TrainOptions, name):
                flags[name] = getattr(options, name)
        if self.task.name != DEFAULT_TASK:
            flags["task"] = self.task.name
        if self.task.limit_option:
            flags[self.task.limit_option.replace("_", "-")] = self.error_limit
        if options.classes:
            flags["classes"] = ",".join(options.classes)
        flags["max-unfamiliar"] = options.max_unfamiliar
        flags["keep-examples"] = options.keep_examples or None
        flags["int8"] = options.int8 or None

        words = []
        for flag, value in flags.items():
            if value is not None:
                words += [f"--{flag}"] if value is True else [f"--{flag}", str(value)]
        if form.intensity_range:
            words += ["--intensity-range", *(f"{end:g}" for end in form.intensity_range)]
        if options.succeeds:
            return f"demur retrain {options.out.name}  # with {shlex.join(words)}"
        data = DataRequest.of(options.data).arguments
        return shlex.join(["demur", "train", *data, "--out", options.out.name, *words])

    def describe(self) -> None:
        form, recipe = self.images.preprocessing, self.recipe
        if form.tiled:
            crops = f"it trains on crops of {self.side}"
            say(f"Input: {form.colour}, at each image's own size; {crops}.")
        else:
            size = f"{form.width} by {form.height}"
            if self.images.side > form.width:
                size += f", reduced from about {self.images.side}"
            say(f"Input: {size}, {form.colour}, resized by {form.resize}.")
        if form.scaling:
            say("Images are scaled as the backbone's own processor does; --resize overrides that.")
        if form.intensity_range:
            say("Deep files run from {:g} (black) to {:g} (white).".format(*form.intensity_range))
        say(
            f"Network: {self.net} with {recipe.noise} from {recipe.noise_from}; "
            f"{self.epochs} epochs; augmentation: {self.settings['augment']}."
        )
        used, there = self.sizes[Split.TRAINING], self.images.sizes[Split.TRAINING]
        if used < there:
            say(f"It learns from a random {used:,} of the {there:,} training images.")
        if not self.options.succeeds:
            say(f"To repeat this run: {self.command}")
