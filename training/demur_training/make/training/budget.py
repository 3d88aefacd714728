"""How long a run will take on this machine, from timing a few batches."""

import time
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import nn

from demur_training.calibration.unfamiliar import MOST_TRAINING_IMAGES
from demur_training.data import Split
from demur_training.make.training.epochs import start_training, train_epoch
from demur_training.make.training.images import Material
from demur_training.make.training.setup import Setup
from demur_training.networks.batches import Examples
from demur_training.networks.devices import half_precision
from demur_training.networks.layers import split_at_noise
from demur_training.tasks.classification.sweeps import NOISE_VARIANCES

TIMED_SECONDS = 0.5
MOST_REPEATS = 4
FORWARD_BATCH = 8
# Exporting, drawing the report's plots, and the other work that no number of images changes.
FIXED_SECONDS = 30
# The service runs a head this much faster than torch does, by its rewrites and larger batches.
HEAD_SHARE = 0.4
# The check for unfamiliar images passes its training images through the trunk once more, which
# for a frozen backbone costs more than training does.
FROZEN_FAMILIAR_IMAGES = 2_000
SWEEP_PASSES = len(NOISE_VARIANCES) + 1
# A larger size is worth having until fewer than this share of the usual epochs fit.
EPOCHS_KEPT = 0.5
# The report's sweeps over noise and T get this share of the time.
SWEEP_SHARE = 0.04
FEWEST_SWEPT = 50
# However short the time, a subset is no smaller than this.
FEWEST_IMAGES = 500
# Past this point fewer images serve better than fewer epochs.
FEWEST_EPOCHS = 2


@dataclass(frozen=True)
class Costs:
    """Seconds an image."""

    # Reading it at the network's size.
    reading: float
    # In each epoch, as a training image and as a validation image.
    training: float
    validating: float
    # Once, before a frozen backbone's head is trained.
    caching: float
    # As the service runs it: the part before the noise, and the whole with all its draws.
    trunk: float
    served: float

    def of_training(self, images: int, validation: int, epochs: int) -> float:
        epoch = images * self.training + validation * self.validating
        return (images + validation) * self.caching + epochs * epoch

    def of_run(self, setup: Setup, material: Material) -> float:
        """Seconds from the settled plan to the finished report."""
        sizes, options = material.sizes, setup.options
        images = min(sizes[Split.TRAINING], options.training_images or sizes[Split.TRAINING])
        validation, test = sizes[Split.VALIDATION], sizes[Split.TEST]
        held_out = validation + sizes[Split.CALIBRATION] + test
        training = self.of_training(images, validation, setup.usual_epochs(images))
        return (
            FIXED_SECONDS
            + len(material.dataset) * self.reading
            + options.members * training
            + (familiar_images(setup, images) + validation) * self.trunk
            + (held_out + SWEEP_PASSES * min(options.sweep_images, test)) * self.served
        )


def familiar_images(setup: Setup, images: int) -> int:
    return min(images, FROZEN_FAMILIAR_IMAGES if setup.options.freeze else MOST_TRAINING_IMAGES)


def measure_costs(setup: Setup, material: Material, side: int, device: torch.device) -> Costs:
    schedule = setup.schedule(material.sizes[Split.TRAINING], material.task)
    batch_size = FORWARD_BATCH if setup.options.freeze else schedule.batch_size
    material.sample(Split.TRAINING, 1, side)  # The first call also orders the rows.
    started = time.perf_counter()
    examples = material.sample(Split.TRAINING, batch_size, side)
    reading = (time.perf_counter() - started) / len(examples.rows)
    network = setup.build(examples, material.task).to(device).eval()
    trunk, head = split_at_noise(network)
    pixels, _ = examples.take(examples.rows[:FORWARD_BATCH], device)

    def forward(part: nn.Module, inputs: torch.Tensor) -> float:
        return _time(lambda: part(inputs).cpu()) / len(inputs) * examples.inputs_an_image

    with torch.no_grad():
        shared = trunk(pixels)
        trunk_cost, draw_cost = forward(trunk, pixels), forward(head, shared)
        with half_precision(device):
            quick_trunk = forward(trunk, pixels)
    passes = setup.options.members * setup.options.views
    served = (
        passes * trunk_cost
        + (setup.options.samples or material.task.samples) * draw_cost * HEAD_SHARE
    )

    caching, validating = 0.0, quick_trunk + draw_cost
    if setup.options.freeze:
        caching, validating, network = quick_trunk, draw_cost, head
        rows = examples.rows[:FORWARD_BATCH]
        features = Examples(shared.cpu().numpy(), examples.labels[rows], rows.argsort())
        examples = replace(features, rows=features.rows.repeat(schedule.batch_size // len(rows)))
    optimisation = start_training(network, examples, schedule, device)
    step = _time(lambda: train_epoch(network, examples, schedule, optimisation, 0, device))
    return Costs(reading, step / len(examples.rows), validating, caching, trunk_cost, served)


def _time(work: Callable[[], object]) -> float:
    work()  # The first call also chooses its kernels.
    started, repeats = time.perf_counter(), 0
    while repeats < MOST_REPEATS and time.perf_counter() - started < TIMED_SECONDS:
        work()
        repeats += 1
    return (time.perf_counter() - started) / repeats


Measure = Callable[[Setup, int], Costs]


@dataclass(frozen=True)
class Fitted:
    setup: Setup
    costs: Costs
    seconds: float


def fit_into(seconds: float, setup: Setup, material: Material, measure: Measure) -> Fitted:
    """The fullest run that fits, or else the smallest. Options that were given stay."""
    images = _images(setup, material)
    wanted = setup.options.epochs or max(1, round(EPOCHS_KEPT * setup.usual_epochs(images)))

    def too_slow(side: int) -> bool:
        costs = measure(setup, side)
        shortened = _with_sweep(setup, costs, seconds).having(epochs=wanted)
        return costs.of_run(shortened, material) > seconds

    sides = setup.sides(material)
    side = sides[bisect_left(sides, True, lo=1, key=too_slow) - 1]
    costs = measure(setup, side)
    setup = _with_sweep(setup, costs, seconds)
    if not setup.recipe.size:
        setup = setup.having(size=side)

    def most(name: str, least: int, usual: int) -> int:
        def overruns(value: int) -> bool:
            return costs.of_run(setup.having(**{name: value}), material) > seconds

        return max(min(least, usual), bisect_left(range(1, usual + 1), True, key=overruns))

    options = setup.options
    # A frozen backbone's epochs cost next to nothing.
    if not options.epochs and not options.freeze:
        setup = setup.having(epochs=most("epochs", FEWEST_EPOCHS, setup.usual_epochs(images)))
    # Whoever asks for epochs and not for minutes means epochs over all the images.
    if not options.training_images and (options.minutes or not options.epochs):
        fitting = most("training_images", FEWEST_IMAGES, images)
        setup = setup.having(training_images=fitting if fitting < images else None)
    return Fitted(setup, costs, costs.of_run(setup, material))


def _images(setup: Setup, material: Material) -> int:
    there = material.sizes[Split.TRAINING]
    return min(there, setup.options.training_images or there)


def _with_sweep(setup: Setup, costs: Costs, seconds: float) -> Setup:
    fitting = max(FEWEST_SWEPT, int(SWEEP_SHARE * seconds / (SWEEP_PASSES * costs.served)))
    return setup.having(sweep_images=min(fitting, setup.options.sweep_images))
