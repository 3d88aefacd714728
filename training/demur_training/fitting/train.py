"""`demur train`: from labelled images to a calibrated, evaluated bundle."""

import tempfile
from collections import OrderedDict
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from demur.bundles import MODEL_CARD, Bundle
from demur.offline import Predictor, open_predictor, read_settings, write_atomically
from demur.schemas import Budget
from demur_training.calibration.rules import STOPS, Request, risk_request, usual_stopping
from demur_training.calibration.run import fit_policies, outcome
from demur_training.calibration.unfamiliar import add_familiarity
from demur_training.datasets import Split
from demur_training.evaluation.measure import Metrics, measure
from demur_training.evaluation.model_card import trained_card
from demur_training.evaluation.report import write_report
from demur_training.exporting import export_network
from demur_training.exporting.rounding import round_to_half
from demur_training.fitting.fit import CHECKPOINT, Examples, choose_device, fit
from demur_training.fitting.options import TrainOptions
from demur_training.fitting.plan import Plan, describe, make_plan
from demur_training.nets.parts import Normalise
from demur_training.progress import progress, say, warn
from demur_training.writing import add_policies, refuse_to_overwrite, staging

THESIS_POLICIES = {"mean": Request("mean"), "median": Request("median")}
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
        bundle = _calibrate(open_predictor(bundle, serving, require_noise=False), plan)
        evaluation = measure(
            open_predictor(bundle, serving, require_noise=False),
            dataset,
            plan.rows(Split.TEST),
            sweep_images=options.sweep_images,
            show_images=options.show_images,
        )
        write_report([evaluation], folder)
        card = trained_card(
            bundle,
            evaluation.metrics,
            dataset.source.credit or plan.data_name,
            plan.sizes,
            plan.command,
            difference,
            trained_on_noise="noise" in plan.schedule.augmentations,
            origin=plan.recipe.origin,
        )
        write_atomically(folder / MODEL_CARD, card)
    return evaluation.metrics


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


def _promising_policies(samples: int) -> dict[str, Request]:
    requests = {"risk-1": risk_request(0.01), "risk-2": risk_request(0.02)}
    if samples > STOPS[0]:
        requests["risk-2-fast"] = replace(risk_request(0.02), stopping=usual_stopping(samples))
    return requests | {
        "risk-5": risk_request(0.05),
        "budget-10": Request("budget", budget=Budget(max_referred=0.1, confidence=0.95)),
    }


def _calibrate(predictor: Predictor, plan: Plan) -> Bundle:
    biased = plan.dataset.source.biased
    policies = fit_policies(
        predictor,
        plan.dataset,
        plan.rows(Split.VALIDATION),
        plan.rows(Split.CALIBRATION),
        ({} if biased else _promising_policies(plan.options.samples)) | THESIS_POLICIES,
    )
    for name, policy in policies.items():
        say(outcome(name, policy))
    default = "mean" if biased else "risk-2" if policies["risk-2"].certified else "budget-10"
    if default != "risk-2":
        warn(f"risk-2 is out of reach, so the default policy is {default} (no error bound).")
    return add_policies(predictor.bundle, policies, default)
