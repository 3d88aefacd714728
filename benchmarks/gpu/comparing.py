"""A model's answers on a device, against those on the CPU."""

import numpy as np

from benchmarks.gpu.material import disc
from demur.core.settings import Settings
from demur.models.loading import open_predictor
from demur.runtime.session import CUDA

TOLERANCE = 1e-4
# Whitening magnifies differences, and the scale of novelty has its limit at about 1.
NOVELTY_TOLERANCE = 1e-2
# These jump when two classes all but tie.
JUMPY = ("variation_ratio", "sigma_pred")


def batches_for(model):
    generator, form = np.random.default_rng(1), model.bundle.manifest.preprocessing
    for count in (1, 3) if form.tiled else (1, 3, 18):
        sides = generator.integers(40, 600, count) if form.tiled else [form.width] * count
        images = [model.read(disc(generator, side, n % 3)[0]) for n, side in enumerate(sides)]
        yield images if form.tiled else np.array(images)


def _gathered(model, images, policy):
    steps = list(model.sample(images, policy=policy))
    names = [name for name in model.scores if name not in JUMPY]
    scores = np.hstack([[step.summary.scores[name] for name in names] for step in steps])
    novelty = [step.unfamiliarity for step in steps if step.unfamiliarity is not None]
    answers = np.concatenate([step.summary.predicted for step in steps])
    return scores, np.concatenate(novelty or [[0]]), answers


def compare(bundle, settings):
    """Return a sentence, or raise an error that says what differs."""
    on_device, on_cpu = (
        open_predictor(bundle, each) for each in (settings, Settings(device="cpu"))
    )
    if settings.device == "cuda" and on_device.source.provider != CUDA:
        raise RuntimeError(f"It runs on {on_device.source.provider}.")
    stopping = [policy for policy in bundle.policies.values() if policy.stopping]
    differences = []
    for images in batches_for(on_cpu):
        for policy in (None, *stopping[:1]):
            found, expected = (_gathered(model, images, policy) for model in (on_device, on_cpu))
            scores = np.abs(found[0] - expected[0]).max() / max(1, np.abs(expected[0]).max())
            differences.append((scores, np.abs(found[1] - expected[1]).max()))
            if on_cpu.task.is_wrong(found[2], expected[2]).any():
                raise RuntimeError(f"An answer differs, in a batch of {len(images)}.")
    scores, novelty = np.max(differences, axis=0)
    sentence = f"Scores differ by {scores:.0e} and novelty by {novelty:.0e}."
    if not (scores <= TOLERANCE and novelty <= NOVELTY_TOLERANCE):
        raise RuntimeError(sentence)
    return sentence + " CUDA graphs were given up." * (on_device.settings.cuda_graphs == "off")
