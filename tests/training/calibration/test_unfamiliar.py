"""The check for unfamiliar images: what it notices, what it costs, and how that is set."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import demur as package
from demur.bundles import Bundle
from demur.runtime.familiarity import Familiarity, compress
from demur_training.calibration.requests import Request, inherited_requests
from demur_training.calibration.unfamiliar import (
    LabelledFeatures,
    evenly_by_class,
    fit_familiarity,
)
from demur_training.calibration.unfamiliar_limit import choose_limit, limit_for
from demur_training.tasks import TASKS
from tests.support.data import demur, write_colours
from tests.support.familiar import BLUR, familiar_bundle

WIDTH = 40
MIXING = np.eye(WIDTH) + np.random.default_rng(0).normal(0, 0.1, (WIDTH, WIDTH))


def features(labels, seed, apart=5):
    """Class k lies along axis k, and class -1 in the midst of the first four."""
    means = np.where(labels[:, None] < 0, np.arange(WIDTH) < 4, 4 * np.eye(WIDTH)[labels])
    noise = np.random.default_rng(seed).normal(size=means.shape)
    values = (apart / 4 * means + noise) @ MIXING + 20
    return np.square(values).astype(np.float32)


def labelled(count, seed, **options):
    labels = np.arange(count) % 4
    return LabelledFeatures(features(labels, seed, **options), labels)


def fitted(count=2_000, **options):
    check = fit_familiarity(labelled(count, 1, **options), labelled(2_000, 2, **options), [WIDTH])
    return Familiarity.from_bytes(check.to_bytes())


def referred(check, images):
    return np.mean(check.unfamiliarity(images) > check.threshold)


def test_a_class_between_the_known_ones_is_noticed_by_its_angle():
    check, known, new = fitted(), labelled(4_000, 3).features, features(np.full(500, -1), 4)
    assert referred(check, known) == pytest.approx(0.07, abs=0.015)
    assert referred(check, new) > 0.8
    distances = [check.distance_and_angle(images)[0] for images in (known, new)]
    assert np.mean(distances[1] > np.quantile(distances[0], 0.93)) < 0.5


def test_distance_and_angle_are_those_of_the_covariance_within_classes():
    training, images = labelled(20_000, 1), labelled(50, 3).features
    rooted, group = compress(training.features), fitted(20_000).groups[0]
    means = np.array([rooted[training.labels == k].mean(axis=0) for k in range(4)])
    precision = np.linalg.inv(np.cov((rooted - means[training.labels]).T))
    distance, cosines = group.measure(compress(images))
    nearest = cdist(compress(images), means, "mahalanobis", VI=precision).min(axis=1)
    assert np.exp(distance * group.spread + group.centre) == pytest.approx(nearest**2, rel=0.1)
    root, origin = np.linalg.cholesky(precision), means.mean(axis=0)
    expected = 1 - cdist((compress(images) - origin) @ root, (means - origin) @ root, "cosine")
    assert cosines == pytest.approx(expected, abs=0.03)


def test_layers_that_cannot_tell_the_classes_cost_only_one_image_in_a_hundred(capsys):
    check = fitted(apart=0)
    assert "no new class" in capsys.readouterr().err
    assert referred(check, labelled(4_000, 3, apart=0).features) == pytest.approx(0.01, abs=0.007)
    assert referred(check, np.zeros((1, WIDTH), np.float32)) == 1


def test_features_that_are_not_finite_give_no_usable_score():
    images = np.full((2, WIDTH), [[np.nan], [np.inf]], np.float32)
    assert not np.isfinite(fitted().unfamiliarity(images)).any()


def test_its_size_does_not_grow_with_the_training_images():
    assert len(fitted(200).to_bytes()) == len(fitted(20_000).to_bytes())


def test_a_rare_class_is_kept_when_images_are_left_out():
    labels = np.repeat([0, 1, 2], [500, 3, 500])
    dataset = SimpleNamespace(labels=labels, fingerprints=np.arange(1_003, dtype=np.uint64))
    rows = evenly_by_class(dataset, np.arange(1_003), 23)
    assert np.bincount(labels[rows]).tolist() == [10, 3, 10]


def test_a_limit_from_few_images_keeps_its_share():
    # Above a limit, uniform scores lie with a chance of one minus that limit.
    samples = np.random.default_rng(0).random((2_000, 29))
    assert np.mean([1 - limit_for(scores, 0.1) for scores in samples]) == pytest.approx(0.1, 0.05)
    assert np.mean(1 - np.quantile(samples, 0.9, axis=1)) > 0.12


def test_few_validation_images_do_not_make_ordinary_ones_unfamiliar():
    training, known = labelled(200, 1), labelled(200, 3).features
    costs, costs_without_folds = [], []
    for seed in range(10, 30):
        validation = labelled(14, seed)
        check = fit_familiarity(training, validation, [5] * 8)
        costs.append(referred(check, known))
        highest = check.unfamiliarity(validation.features).max()
        costs_without_folds.append(np.mean(check.unfamiliarity(known) > highest))
    assert np.mean(costs) < 0.1 < 0.2 < np.mean(costs_without_folds)


@pytest.mark.parametrize(("images", "odd"), [(24, 1), (40, 3), (300, 6)])
def test_odd_validation_images_do_not_let_noise_pass(images, odd):
    training, known = labelled(200, 1), labelled(200, 3).features
    noise = np.square(np.random.default_rng(0).normal(20, 8, (100, WIDTH))).astype(np.float32)
    for seed in range(10, 15):
        validation = labelled(images, seed)
        validation.features[:odd] = 0
        check = fit_familiarity(training, validation, [20, 20], share=0.01)
        assert (referred(check, noise) > 0.95, referred(check, known) < 0.2) == (True, True)
        # A budget reads its own limit from these.
        assert np.mean(check.unfamiliarity(noise) > limit_for(check.ordinary, 0.001)) > 0.95


def test_the_chance_of_few_validation_images_does_not_let_noise_pass():
    training, generator = labelled(200, 1), np.random.default_rng(0)
    probes, noise = np.split(
        np.square(generator.normal(20, 3, (104, WIDTH)), dtype=np.float32), [4]
    )

    def least_referred(*given):
        checks = (
            fit_familiarity(training, labelled(6, s), [20, 20], None, *given) for s in range(10, 30)
        )
        return min(referred(check, noise) for check in checks)

    assert least_referred() < 0.5 < 0.8 < least_referred(probes)


def test_an_odd_guide_image_sets_no_limit_but_a_second_kind_of_image_does():
    check, request = (
        Familiarity((), 1, ordinary=np.array([0, 2])),
        Request("mean", max_unfamiliar=0.01),
    )
    for odd, limit in ((1, 2), (8, 50)):
        guide = SimpleNamespace(unfamiliarity=np.append(np.linspace(0, 1, 30), [50] * odd))
        assert choose_limit(request, check, guide, 100) == limit


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("familiar")
    familiar_bundle(folder / "colours", folder / "training", keep_examples=False)
    # Noisier than the training images, as another site's might be.
    return folder / "colours", write_colours(folder / "new", 900, seed=1, blur=1.5 * BLUR)


def calibrated(model, name, *options):
    assert demur("calibrate", *model, "--name", name, *options) is None
    return Bundle.open(model[0]).policies[name]


def test_max_unfamiliar_is_a_share_of_the_images_given(model):
    risk = ("--rule", "risk", "--max-error", "5%")
    usual, chosen = (
        calibrated(model, "a", *risk),
        calibrated(model, "b", *risk, "--max-unfamiliar", "4%"),
    )
    assert usual.evidence.referred / usual.evidence.images > 0.2
    assert chosen.evidence.referred / chosen.evidence.images == pytest.approx(0.04, abs=0.035)
    predictor = package.load(model[0])
    requests = inherited_requests(predictor.bundle, predictor, TASKS["classification"].calibration)
    assert (requests["a"].max_unfamiliar, requests["b"].max_unfamiliar) == (None, 0.04)


def test_a_small_budget_is_not_used_up_by_the_check(model):
    policy = calibrated(model, "c", "--rule", "budget", "--max-referred", "5%")
    check = package.load(model[0]).familiarity
    assert np.mean(check.ordinary > check.threshold) > 0.05
    assert np.mean(check.ordinary > policy.unfamiliar_above) <= 0.025


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--max-unfamiliar", "10%"), "below --max-referred"),
        (("--max-unfamiliar", "1%", "--no-unfamiliar"), "does not go with"),
        (("--max-unfamiliar", "0"), "is not a rate"),
    ],
)
def test_a_bad_share_is_named(model, options, cause):
    assert cause in demur(
        "calibrate", *model, "--rule", "budget", "--max-referred", "10%", *options
    )
