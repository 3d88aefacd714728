"""The attacks of `python -m benchmarks.adversarial`, on the model that it is run on."""

import numpy as np

import demur
from benchmarks.adversarial.attacks import attack, equally_noisy
from benchmarks.adversarial.gradients import checked_network
from demur.http.pages.upload import SAMPLES


def test_attacks_fool_the_model_within_their_reach_and_equal_noise_does_not():
    model = demur.load("cifar10")
    pixels = model.read(SAMPLES["horse"].read())[None]

    def predict(images):
        return model.source.begin(images).plain()[:, 0].argmax(axis=1)

    labels = predict(pixels)
    attacked = attack(checked_network(model, pixels), predict, pixels, labels, reach=6, steps=8)
    changes = {name: np.abs(images - pixels.astype(int)) for name, images in attacked.items()}
    assert 0 < changes["BIM-A"].max() < changes["BIM-B"].max() == changes["FGSM"].max() == 6
    for name in ("BIM-A", "BIM-B"):
        noisy = equally_noisy(pixels, attacked[name], np.random.default_rng(0))
        assert np.abs(noisy - pixels.astype(int)).sum() == changes[name].sum()
        assert predict(noisy) == labels != predict(attacked[name])
