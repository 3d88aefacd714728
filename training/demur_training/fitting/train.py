"""`demur train`: from labelled images to a calibrated, evaluated bundle."""

import tempfile
from collections import OrderedDict
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from demur.bundles import MODEL_CARD
from demur.offline import read_settings, write_atomically
from demur_training.calibration.unfamiliar import add_familiarity
from demur_training.datasets import Split
from demur_training.evaluation.finishing import calibrate_and_report
from demur_training.evaluation.measure import Metrics
from demur_training.evaluation.model_card import trained_card
from demur_training.exporting import export_network
from demur_training.exporting.rounding import round_to_half
from demur_training.fitting.fit import CHECKPOINT, Examples, choose_device, fit
from demur_training.fitting.options import TrainOptions
from demur_training.fitting.plan import Plan, describe, make_plan
from demur_training.nets.parts import Normalise
from demur_training.progress import progress, say
from demur_training.writing import refuse_to_overwrite, staging

PIXELS_FOR_STATISTICS = 2_048_000
FEATURE_BATCH = 32


def train(options: TrainOptions) -> Metrics:
    refuse_to_overwrite(options.out)
    device = choose_device(options.device)
    plan = make_plan(options)
    describe(plan)
    network = _build(plan)
    _fit(network, plan, device)
    if plan.recipe.half_weights:
        round_to_half(network)

    dataset = plan.dataset
    training, validation = plan.rows(Split.TRAINING), plan.rows(Split.VALIDATION)
    with staging(options.out) as folder:
        probes = dataset.pixels[[validation[0], training[-1]]]
        classes, form = dataset.source.classes, plan.preprocessing
        bundle, difference = export_network(
            network, folder, classes, form, probes, options.samples, options.seed
        )
        say(f"Exported; ONNX Runtime matches torch to {difference:.1e}.")
        plan.history.write(folder)
        # torch can have CUDA where ONNX Runtime has not, and the answers are the same.
        serving = read_settings(device="cpu" if options.device == "cpu" else "auto")
        bundle = add_familiarity(bundle, dataset.pixels, training, validation, serving)
        metrics = calibrate_and_report(
            bundle,
            dataset,
            plan.splits,
            serving,
            sweep_images=options.sweep_images,
            show_images=options.show_images,
            defaults=("risk-2",),
        )
        card = trained_card(
            bundle,
            metrics,
            dataset.source.credit or plan.data_name,
            plan.sizes,
            plan.command,
            difference,
            trained_on_noise="noise" in plan.schedule.augmentations,
            origin=plan.recipe.origin,
        )
        write_atomically(folder / MODEL_CARD, card)
    return metrics


def _build(plan: Plan) -> nn.Sequential:
    form, classes = plan.preprocessing, plan.dataset.source.classes
    rows = plan.rows(Split.TRAINING)
    spacing = max(1, len(rows) * form.width * form.height // PIXELS_FOR_STATISTICS)
    sample = plan.dataset.pixels[rows[::spacing]].reshape(-1, form.shape[2]) / 255
    normalise = Normalise(sample.mean(axis=0).tolist(), (sample.std(axis=0) + 1e-3).tolist())
    torch.manual_seed(plan.schedule.seed)
    network = plan.recipe.build(normalise, form.width, len(classes), plan.noise, plan.noise_from)
    if plan.earlier:
        plan.earlier.load_into(network, classes)
    return network


def _fit(network: nn.Sequential, plan: Plan, device: torch.device) -> None:
    inputs: NDArray[Any] = plan.dataset.pixels
    if plan.options.freeze:
        inputs = _cached_features(network.get_submodule("backbone"), plan, device)
        network = nn.Sequential(OrderedDict(head=network.get_submodule("head")))
    training, validation = (
        Examples(inputs, plan.dataset.labels, plan.rows(split))
        for split in (Split.TRAINING, Split.VALIDATION)
    )
    run = {"data": plan.data_hash, **plan.settings}
    fit(network, training, validation, plan.schedule, device, plan.options.out / CHECKPOINT, run)


@torch.no_grad()
def _cached_features(backbone: nn.Module, plan: Plan, device: torch.device) -> NDArray[np.float32]:
    """One row for each image, on disk; only those of training and validation are filled."""
    rows = np.union1d(plan.rows(Split.TRAINING), plan.rows(Split.VALIDATION))
    images = Examples(plan.dataset.pixels, plan.dataset.labels, rows)
    backbone.to(device).eval()
    width = backbone(images.take(rows[:1], device)[0]).shape[1]
    with tempfile.TemporaryFile(dir=(plan.options.out / CHECKPOINT).parent) as file:
        features = np.memmap(file, np.float32, "w+", shape=(len(plan.dataset), width))
    for start in progress(range(0, len(rows), FEATURE_BATCH), "Caching features"):
        batch = rows[start : start + FEATURE_BATCH]
        features[batch] = backbone(images.take(batch, device)[0]).cpu().numpy()
    backbone.cpu()
    return features
