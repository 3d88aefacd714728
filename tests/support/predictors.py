"""Short ways to get raw draws, without the checks that `open_predictor` makes."""

import numpy as np

from demur.core.settings import Settings
from demur.models.predictor import Predictor
from demur.runtime.draws.masks import MaskSource


def unchecked(bundle, **source_options):
    settings = Settings(device="cpu")
    return Predictor(bundle, settings, MaskSource(bundle, settings, **source_options))


def draws(predictor, pixels, samples=None):
    steps = predictor.sample(pixels, samples, keep_draws=True)
    return np.concatenate([step.draws for step in steps])
