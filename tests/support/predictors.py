"""Short ways to get raw draws, without the checks that `open_predictor` makes."""

import numpy as np

from demur.draws.masks import MaskSource
from demur.predictor import Predictor
from demur.settings import Settings


def unchecked(bundle, **source_options):
    settings = Settings(device="cpu")
    return Predictor(bundle, settings, MaskSource(bundle, settings, **source_options))


def draws(predictor, pixels, samples=None):
    steps = predictor.sample(pixels, samples, keep_draws=True)
    return np.concatenate([step.draws for step in steps])
