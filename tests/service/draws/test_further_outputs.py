"""A trunk may have outputs that its head does not take."""

import numpy as np

from tests.support.predictors import draws, unchecked
from tests.support.toy import toy_bundle

PIXELS = np.random.default_rng(0).integers(0, 256, (3, 8, 8, 3), np.uint8)


def test_a_task_gets_the_further_outputs_that_it_names(tmp_path, monkeypatch):
    predictor = unchecked(toy_bundle(tmp_path / "mapped", with_map=True))
    assert next(predictor.sample(PIXELS)).further == {}

    monkeypatch.setattr(type(predictor.task), "further_outputs", ("map", "absent"))
    (step,) = predictor.sample(PIXELS)
    assert list(step.further) == ["map"]
    np.testing.assert_allclose(step.further["map"], PIXELS.max(axis=3) / 255, rtol=1e-6)

    without = unchecked(toy_bundle(tmp_path / "plain"))
    np.testing.assert_array_equal(draws(predictor, PIXELS), draws(without, PIXELS))
