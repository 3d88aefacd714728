"""How long a run will take on this machine, and fitting it into the time allowed."""

import time
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import nn

from demur_training.calibration.unfamiliar import MOST_TRAINING_IMAGES
from demur_training.data import Split
from demur_training.data.splits import SPLITS
from demur_training.make.training.epochs import start_training, train_epoch
from demur_training.make.training.plan import Plan
from demur_training.networks.batches import Batches
from demur_training.networks.devices import half_precision
from demur_training.networks.layers import split_at_noise
from demur_training.reports.metrics import NOISE_VARIANCES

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

    def of_run(self, plan: Plan) -> float:
        """Seconds from the settled plan to the finished report."""
        images, validation, calibration, test = (plan.sizes[split] for split in SPLITS)
        epoch = images * self.training + validation * self.validating
        training = (images + validation) * self.caching + plan.epochs * epoch
        swept = SWEEP_PASSES * min(plan.options.sweep_images, test)
        return (
            FIXED_SECONDS
            + len(plan.images.dataset) * self.reading
            + plan.options.members * training
            + (familiar_images(plan) + validation) * self.trunk
            + (validation + calibration + test + swept) * self.served
        )


# From a plan and a size.
Measure = Callable[[Plan, int], Costs]


def familiar_images(plan: Plan) -> int:
    """How many images the check for unfamiliar ones is fitted to."""
    most = FROZEN_FAMILIAR_IMAGES if plan.options.freeze else MOST_TRAINING_IMAGES
    return min(plan.sizes[Split.TRAINING], most)


def measure_costs(plan: Plan, side: int, device: torch.device) -> Costs:
    """Time a few batches of the plan's network at that size."""
    plan = plan.having(training_images=None)
    batch_size = FORWARD_BATCH if plan.options.freeze else plan.batch_size
    plan.images.sample(Split.TRAINING, 1, side)  # The first call also orders the rows.
    started = time.perf_counter()
    batches = plan.images.sample(Split.TRAINING, batch_size, side)
    reading = (time.perf_counter() - started) / len(batches.rows)
    network = plan.build(batches).to(device).eval()
    trunk, head = split_at_noise(network)
    pixels, _ = batches.take(batches.rows[:FORWARD_BATCH], device)

    def forward(part: nn.Module, inputs: torch.Tensor) -> float:
        return _time(lambda: part(inputs).cpu()) / len(inputs) * batches.inputs_an_image

    with torch.no_grad():
        shared = trunk(pixels)
        trunk_cost, draw_cost = forward(trunk, pixels), forward(head, shared)
        with half_precision(device):
            quick_trunk = forward(trunk, pixels)
    passes = plan.options.members * plan.options.views
    served = passes * trunk_cost + plan.samples * draw_cost * HEAD_SHARE

    caching, validating = 0.0, quick_trunk + draw_cost
    if plan.options.freeze:
        caching, validating, network = quick_trunk, draw_cost, head
        rows = batches.rows[:FORWARD_BATCH]
        features = Batches(shared.cpu().numpy(), batches.labels[rows], rows.argsort())
        batches = replace(features, rows=features.rows.repeat(plan.batch_size // len(rows)))
    optimisation = start_training(network, batches, plan, device)
    step = _time(lambda: train_epoch(network, batches, plan, optimisation, 0, device))
    return Costs(reading, step / len(batches.rows), validating, caching, trunk_cost, served)


def _time(work: Callable[[], object]) -> float:
    work()  # The first call also chooses its kernels.
    started, repeats = time.perf_counter(), 0
    while repeats < MOST_REPEATS and time.perf_counter() - started < TIMED_SECONDS:
        work()
        repeats += 1
    return (time.perf_counter() - started) / repeats


def fit_into(seconds: float, plan: Plan, measure: Measure) -> tuple[Plan, Costs]:
    """The fullest plan that fits, or else the smallest. Options that were given stay."""
    options, images = plan.options, plan.sizes[Split.TRAINING]
    wanted_epochs = options.epochs or max(1, round(EPOCHS_KEPT * plan.epochs))

    def is_too_slow(side: int) -> bool:
        costs = measure(plan, side)
        shortened = _with_sweep(plan, costs, seconds).having(epochs=wanted_epochs)
        return costs.of_run(shortened) > seconds

    side = plan.sides[bisect_left(plan.sides, True, lo=1, key=is_too_slow) - 1]
    costs = measure(plan, side)
    plan = _with_sweep(plan, costs, seconds)
    if not plan.recipe.size:
        plan = plan.having(size=side)

    def most_that_fit(option: str, least: int, usual: int) -> int:
        def overruns(value: int) -> bool:
            return costs.of_run(plan.having(**{option: value})) > seconds

        return max(min(least, usual), bisect_left(range(1, usual + 1), True, key=overruns))

    # A frozen backbone's epochs cost next to nothing.
    if not options.epochs and not options.freeze:
        plan = plan.having(epochs=most_that_fit("epochs", FEWEST_EPOCHS, plan.epochs))
    # Whoever asks for epochs and not for minutes means epochs over all the images.
    if not options.training_images and (options.minutes or not options.epochs):
        count = most_that_fit("training_images", FEWEST_IMAGES, images)
        plan = plan.having(training_images=count if count < images else None)
    return plan, costs


def _with_sweep(plan: Plan, costs: Costs, seconds: float) -> Plan:
    count = max(FEWEST_SWEPT, int(SWEEP_SHARE * seconds / (SWEEP_PASSES * costs.served)))
    return plan.having(sweep_images=min(count, plan.options.sweep_images))
