import hashlib
import struct
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import demur
from demur.bundles.bundle import Bundle
from demur.bundles.manifest import NoiseSite
from demur.runtime.draws.noise_bank import NoiseBank
from demur.tasks.classification import softmax
from tests.support.predictors import draws, unchecked
from tests.support.toy import WEIGHTS

PIXELS = np.random.default_rng(0).integers(256, size=(70, 8, 8, 3), dtype=np.uint8)


def bank(distribution="bernoulli", rate=0.3, shape=(50, 200), index=0, seed=0):
    site = NoiseSite(input="m", target="units", distribution=distribution, rate=rate, shape=shape)
    return NoiseBank(site, index, seed)


@pytest.mark.parametrize("distribution", ["bernoulli", "gaussian"])
@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_masks_have_mean_one_and_the_stated_variance_and_draws_are_unrelated(distribution, rate):
    masks = bank(distribution, rate).masks(0, 100).reshape(100, -1)
    assert masks.mean() == pytest.approx(1, abs=0.01)
    assert masks.var(axis=0, ddof=1).mean() == pytest.approx(rate / (1 - rate), rel=0.02)
    assert np.abs(np.corrcoef(masks) - np.eye(100)).max() < 0.05


def test_gaussian_masks_are_gaussian():
    assert stats.kstest(bank("gaussian", 0.5).masks(0, 1).ravel() - 1, "norm").pvalue > 0.01


def test_the_stream_is_the_documented_one():
    words = struct.unpack("<12I", hashlib.shake_256(b"demur noise 7 2 0").digest(48))
    expected = [2.0 * (word >= 2**31) for word in words]
    assert bank(rate=0.5, shape=(4,), index=2, seed=7).masks(0, 3).ravel().tolist() == expected


def test_a_draw_does_not_depend_on_how_many_were_asked_for():
    grown = bank()
    first = grown.masks(0, 3).copy()
    assert np.array_equal(grown.masks(0, 90)[:3], first)
    assert np.array_equal(bank().masks(80, 90), grown.masks(0, 90)[80:])


def test_the_draws_are_the_network_under_the_banks_masks(store):
    predictor = unchecked(Bundle.open(store / "colours"))
    hidden = PIXELS.mean(axis=(1, 2)) / 255 @ (2 * WEIGHTS.T)
    expected = softmax(hidden[:, None] * predictor.source.banks[0].masks(0, 100) @ WEIGHTS)
    assert np.abs(draws(predictor, PIXELS) - expected).max() < 1e-5


def test_the_same_answer_in_any_batch_chunk_or_thread():
    predictor = demur.load("cifar10")
    pixels = PIXELS.repeat(4, axis=1).repeat(4, axis=2)[:12]
    together = draws(predictor, pixels)
    with ThreadPoolExecutor(4) as pool:
        alone = np.concatenate(list(pool.map(lambda one: draws(predictor, one[None]), pixels)))
    trunk = predictor.source.members[0].trunk
    trunk.tuning = replace(trunk.tuning, rows=10)
    predictor.source.batch_size = 5
    for other in (alone, draws(predictor, pixels[::-1])[::-1], draws(predictor, pixels, 130)):
        assert np.abs(other[:, :100] - together).max() < 1e-5


def test_a_rate_of_zero_turns_the_noise_off(store):
    found = draws(unchecked(Bundle.open(store / "colours"), rate=0), PIXELS[:2])
    assert np.ptp(found, axis=1).max() == 0
