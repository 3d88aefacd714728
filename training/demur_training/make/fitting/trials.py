"""A short training, judged on validation images."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from demur_training.data import Split
from demur_training.make.fitting.budget import Fitted
from demur_training.make.fitting.epochs import draw_logits, on_features, start_training, train_epoch
from demur_training.make.fitting.examples import Change, Examples
from demur_training.make.fitting.material import Material
from demur_training.make.fitting.tasks.task import Validation

JUDGED_IMAGES = 250
FEWEST_IMAGES = 100
MOST_IMAGES = 5_000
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
    training = material.sample(Split.TRAINING, min(max(passes, FEWEST_IMAGES), MOST_IMAGES), side)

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
