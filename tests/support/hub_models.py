"""What the tests of models from transformers and timm share."""

import numpy as np
from PIL import Image

from tests.support.data import demur


def write_photographs(folder):
    """JPEG files of unlike colours and odd sizes, one large enough to be reduced by a decoder."""
    rng, files = np.random.default_rng(0), []
    for width, height in [(801, 533), (75, 121), (23, 19)]:
        coarse = rng.random((12, 12, 3)) * rng.permutation([255, 120, 30])
        files.append(folder / f"{width}.jpg")
        Image.fromarray(coarse.astype(np.uint8)).resize((width, height)).save(files[-1])
    return files


def probabilities(model, files):

    return np.array([list(model.predict(file).probabilities.values()) for file in files])


def refusal(model, folder, *flags):
    """The one line with which `demur import` refuses this model, having left nothing behind."""
    (store := folder / "store").mkdir()
    message = demur("import", model, "--out", store / "out", *flags)
    assert isinstance(message, str)
    assert "\n" not in message
    assert not list(store.iterdir())
    return message
