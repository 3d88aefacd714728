"""Fitting a network's run into a number of seconds: its size, its epochs and its images."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass

from demur_training.data import Split
from demur_training.make.fitting.costs import SWEEP_PASSES, Costs
from demur_training.make.fitting.material import Material
from demur_training.make.fitting.setup import Setup

# A larger size is worth having until fewer than this share of the usual epochs fit.
EPOCHS_KEPT = 0.5
# The report's sweeps over noise and T get this share of the time.
SWEEP_SHARE = 0.04
FEWEST_SWEPT = 50
# However short the time, a subset is no smaller than this.
FEWEST_IMAGES = 500
# Past this point fewer images serve better than fewer epochs.
FEWEST_EPOCHS = 2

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
