"""A short training, judged on validation images."""

import time
from dataclasses import dataclass, replace

import numpy as np
import torch

from demur.core.errors import DemurError, OptionError
from demur_training.data import Split
from demur_training.make.training.budget import Costs, Fitted, Measure, fit_into, measure_costs
from demur_training.make.training.epochs import (
    draw_logits,
    on_features,
    start_training,
    train_epoch,
)
from demur_training.make.training.fit import CHECKPOINT, read_checkpoint
from demur_training.make.training.images import Material
from demur_training.make.training.options import TrainOptions
from demur_training.make.training.setup import Setup
from demur_training.networks.batches import AUGMENTATIONS, Change, Examples
from demur_training.networks.devices import choose_device
from demur_training.progress import say, warn
from demur_training.tasks.fitting import Validation

JUDGED_IMAGES = 250
FEWEST_TRIAL_IMAGES = 100
MOST_TRIAL_IMAGES = 5_000
# A trial has at most this share of the run's own epochs.
EPOCH_SHARE = 0.25
# Each takes images of shape (N, H, W, C) the way that the augmentation of its name does.
SYMMETRIES: dict[str, Change] = {
    "flip": lambda pixels: pixels[:, :, ::-1],
    "upend": lambda pixels: pixels[:, ::-1],
    "turn": lambda pixels: np.rot90(pixels, axes=(1, 2)),
}
# A change suits the data if a network that never saw it keeps this much of its skill under it.
SKILL_KEPT = 0.85
USUAL_MINUTES = 15
# The rest is room for a wrong estimate.
PLANNED_SHARE = 0.92
TRIAL_SHARE = 0.04
FEWEST_JUDGED = 50
FROZEN_BACKBONE = "hf:facebook/dinov2-small"
# ImageNet's features have nothing to offer smaller images.
SMALLEST_PRETRAINED = 32
LARGEST_SMALL = 64
# In a trial a frozen backbone's head is nearly done, while the others have only begun.
FROZEN_HANDICAP = 4 / 3


@dataclass(frozen=True)
class Trial:
    validation: Validation
    # The changes that leave the labels true. None if the trial cannot tell.
    symmetries: tuple[str, ...] | None


def run_trial(fitted: Fitted, material: Material, seconds: float, device: torch.device) -> Trial:
    setup, costs, frozen = fitted.setup, fitted.costs, fitted.setup.options.freeze
    side, task = setup.side(material), material.task
    validation = material.sample(Split.VALIDATION, JUDGED_IMAGES, side)
    judging = len(validation.rows) * (costs.caching or (1 + len(SYMMETRIES)) * costs.validating)
    passes = int((seconds - judging) / (costs.caching or costs.training))
    training = material.sample(
        Split.TRAINING, min(max(passes, FEWEST_TRIAL_IMAGES), MOST_TRIAL_IMAGES), side
    )

    schedule = setup.schedule(material.sizes[Split.TRAINING], task)
    network = setup.build(training, task)
    if frozen:
        schedule = setup.schedule(len(training.rows), task)
        network, training, validation = on_features(
            network, training, validation, device, material.cache
        )
    else:
        epochs = max(1, min(passes // len(training.rows), int(EPOCH_SHARE * schedule.epochs)))
        upright = tuple(name for name in schedule.augmentations if name not in SYMMETRIES)
        schedule = replace(schedule, epochs=epochs, augmentations=upright)
    optimisation = start_training(network, training, schedule, device)
    for epoch in range(schedule.epochs):
        train_epoch(network, training, schedule, optimisation, epoch, device)

    def judge(examples: Examples) -> Validation:
        return task.validate(draw_logits(network, examples, schedule.batch_size, device))

    judged, guessing = judge(validation), task.guessing(validation)
    # A network that has learnt little loses little, whatever is done to its images.
    if frozen or not judged.loss < 0.9 * guessing:
        return Trial(judged, None)
    worst = guessing - SKILL_KEPT * (guessing - judged.loss)
    changed = {name: judge(validation.changed(change)) for name, change in SYMMETRIES.items()}
    return Trial(judged, tuple(name for name, after in changed.items() if after.loss <= worst))


def choose(options: TrainOptions, material: Material, started: float) -> Setup:
    """`started` is when the command began, by `time.monotonic`."""
    device = choose_device(options.device)
    measure = _measuring(material, device)
    if options.net and not options.minutes:
        setup = _upright_if_needed(Setup.of(options), material)
        if not options.epochs:
            _say_time(measure(setup, setup.side(material)).of_run(setup, material))
        return setup
    if (options.out / CHECKPOINT).exists():
        return _as_before(options)

    allowed = 60 * (options.minutes or USUAL_MINUTES)

    def fit(setup: Setup) -> Fitted:
        left = PLANNED_SHARE * allowed - (time.monotonic() - started)
        return fit_into(left, setup, material, measure)

    setups, reason = _available(options, material, measure)
    fits = [(setup, fit(setup)) for setup in setups]
    fits = [pair for pair in fits if pair[1].seconds <= allowed] or fits[:1]
    setup, symmetries = fits[0][0], None
    open_augment = not (options.augment or options.freeze) and material.side >= SMALLEST_PRETRAINED
    if material.sizes[Split.VALIDATION] >= FEWEST_JUDGED and (len(fits) > 1 or open_augment):
        trials = [(s, _try(fitted, material, TRIAL_SHARE * allowed, device)) for s, fitted in fits]
        setup, trial = min(
            trials,
            key=lambda pair: pair[1].validation.loss * FROZEN_HANDICAP ** pair[0].options.freeze,
        )
        symmetries = trial.symmetries
        if len(trials) > 1:
            reason = "its trial promised the most"
    if symmetries is not None and open_augment:
        setup = _with_symmetries(setup, symmetries)
        say(f"Changes that the trial's answers survived: {', '.join(symmetries) or 'none'}.")

    fitted = fit(_upright_if_needed(setup, material))
    say(f"Chose {setup.label}, at {fitted.setup.side(material)} pixels, since {reason}.")
    _say_time(fitted.seconds)
    if fitted.seconds > allowed:
        warn("Nothing fits into the time allowed, so this is the shortest run that makes sense.")
    return fitted.setup


def _available(
    options: TrainOptions, material: Material, measure: Measure
) -> tuple[list[Setup], str]:
    """The networks that suit the data and options, the likeliest first, and why that one."""
    if options.net:
        return [Setup.of(options)], "--net names it"
    side = options.size or material.side
    scratch = replace(options, net="compact")
    if side < SMALLEST_PRETRAINED:
        return [Setup.of(scratch)], "the images are too small for a pretrained network"

    tuned = replace(options, net="resnet18" if side > LARGEST_SMALL else "resnet")
    # The backbone's own processor would cut off the edges, where the very defect may lie.
    whole = material.preprocessing.resize
    frozen = replace(options, net=FROZEN_BACKBONE, freeze=True, resize=whole)
    wanted = [tuned] if options.size else [tuned, frozen]
    setups = []
    for candidate in wanted:
        try:
            setup = Setup.of(candidate)
        except OptionError:
            continue  # It does not go with a flag that was given.
        try:
            measure(setup, setup.side(material))
        except DemurError as error:
            warn(f"Doing without {setup.net}. {error}")
            break
        setups.append(setup)
    if not setups:
        return [Setup.of(scratch)], "no pretrained network can be used"
    if side <= LARGEST_SMALL and options.noise_from is None:
        setups.append(Setup.of(scratch))
    return setups, "a pretrained network suits images of this size"


def _measuring(material: Material, device: torch.device) -> Measure:
    known: dict[tuple[str, int], Costs] = {}

    def measure(setup: Setup, side: int) -> Costs:
        if (setup.label, side) not in known:
            known[setup.label, side] = measure_costs(setup, material, side, device)
        return known[setup.label, side]

    return measure


def _try(fitted: Fitted, material: Material, seconds: float, device: torch.device) -> Trial:
    trial = run_trial(fitted, material, seconds, device)
    say(
        f"Trial of {fitted.setup.label}, at {fitted.setup.side(material)} pixels: "
        f"validation {trial.validation.words}."
    )
    return trial


def _with_symmetries(setup: Setup, symmetries: tuple[str, ...]) -> Setup:
    names = {*setup.augmentations} - SYMMETRIES.keys() | {*symmetries}
    return setup.having(augment=",".join(name for name in AUGMENTATIONS if name in names) or "none")


def _upright_if_needed(setup: Setup, material: Material) -> Setup:
    if setup.options.augment or material.dataset.source.can_flip:
        return setup
    return _with_symmetries(setup, ())


def _as_before(options: TrainOptions) -> Setup:
    """Timings differ from run to run, so a resumed run takes its choices from the checkpoint."""
    run = read_checkpoint(options.out / CHECKPOINT)["run"]
    if options.net not in (None, run["net"]):
        return Setup.of(options)  # Resuming will name the difference.
    say("Keeping the choices of the run that was interrupted.")
    names = ("net", "freeze", "resize", "size", "epochs", "training_images", "augment")
    chosen = {name: run.get(name.replace("_", "-")) for name in names if not getattr(options, name)}
    return Setup.of(replace(options, **{k: value for k, value in chosen.items() if value}))


def _say_time(seconds: float) -> None:
    minutes = round(seconds / 60)
    say(f"Expected time: {f'about {minutes} minutes' if minutes > 1 else 'a minute or so'}.")
