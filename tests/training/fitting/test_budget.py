"""Fitting a run into its time, on a machine whose costs are made up and grow with the area."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from demur_training.data import Split
from demur_training.make.training.budget import FEWEST_EPOCHS, FEWEST_IMAGES, Costs, fit_into
from demur_training.make.training.plan import Plan
from demur_training.options import TrainOptions


def fitted(seconds, images=2_000, side=300, net="resnet18", **options):
    def measure(plan, size):
        forward = 4e-3 * (size / 224) ** 2
        if plan.options.freeze:
            return Costs(0, 1e-5, 1e-5, 10 * forward, 10 * forward, 10 * forward)
        return Costs(0, 3 * forward, forward, 0, forward, forward)

    sizes = dict.fromkeys((Split.VALIDATION, Split.CALIBRATION, Split.TEST), 300)
    data = SimpleNamespace(
        sizes=sizes | {Split.TRAINING: images},
        side=side,
        dataset=range(images + 900),
        preprocessing=SimpleNamespace(width=min(side, 64)),
    )
    plan, costs = fit_into(seconds, Plan(TrainOptions("data", None, net, **options), data), measure)
    return SimpleNamespace(options=plan.options, costs=costs, seconds=costs.of_run(plan))


@given(st.integers(10, 20_000), st.integers(100, 1_000_000), st.integers(32, 2_000))
def test_a_run_fits_its_time_unless_it_is_the_smallest(seconds, images, side):
    run = fitted(seconds, images, side)
    options = run.options
    assert options.size <= side
    if run.seconds > seconds:
        assert (options.size, options.epochs) == (min(side, 64), FEWEST_EPOCHS)
        assert (options.training_images or images) == min(images, FEWEST_IMAGES)


def test_more_time_buys_size_up_to_that_of_the_files():
    sizes = [fitted(seconds).options.size for seconds in (60, 200, 500, 5_000)]
    assert sizes == sorted(set(sizes))
    assert (sizes[0], sizes[-1]) == (64, 300)


def test_the_time_is_used():
    run = fitted(500)
    epoch = 2_000 * run.costs.training + 300 * run.costs.validating
    assert 500 - epoch < run.seconds <= 500


def test_what_was_given_stays():
    options = fitted(60, 100_000, size=200, epochs=7).options
    assert (options.size, options.epochs, options.training_images) == (200, 7, None)


def test_a_frozen_backbone_keeps_its_size_and_epochs_and_gives_up_images():
    run = fitted(600, 50_000, net="hf:any", freeze=True)
    options = run.options
    assert (options.size, options.epochs) == (None, None)
    assert FEWEST_IMAGES < options.training_images < 50_000
    assert run.seconds == pytest.approx(600, abs=1)
