"""`demur train`: from labelled images to a calibrated, evaluated bundle."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from demur.bundles import MODEL_CARD, Bundle
from demur.core.files import write_atomically
from demur.core.settings import read_settings
from demur_training.calibration.similar_images import add_examples
from demur_training.calibration.unfamiliar import add_familiarity
from demur_training.data import Split
from demur_training.make.finishing import calibrate_and_report
from demur_training.make.int8 import to_int8
from demur_training.make.training.budget import familiar_images
from demur_training.make.training.epochs import on_features
from demur_training.make.training.fit import checkpoint_of, fit
from demur_training.make.training.options import TrainOptions
from demur_training.make.training.plan import Plan, describe, make_plan
from demur_training.make.views import KINDS, choose_views, join_members, with_views
from demur_training.networks.devices import choose_device
from demur_training.networks.exporting import export_network, round_to_half
from demur_training.progress import say
from demur_training.reports.metrics import Metrics
from demur_training.reports.model_card import trained_card
from demur_training.writing import refuse_to_overwrite, staging


def train(options: TrainOptions) -> Metrics:
    refuse_to_overwrite(options.out)
    device = choose_device(options.device)
    plan = make_plan(options)
    describe(plan)
    networks = [_fit(plan.of_member(n), n, device) for n in range(options.members)]

    dataset = plan.dataset
    training, validation = plan.rows(Split.TRAINING), plan.rows(Split.VALIDATION)
    with staging(options.out) as folder:
        bundle, difference = _export(networks, plan, folder)
        say(f"Exported; ONNX Runtime matches torch to {difference:.1e}.")
        plan.history.write(folder)
        # torch can have CUDA where ONNX Runtime has not, and the answers are the same.
        serving = read_settings(device="cpu" if options.device == "cpu" else "auto")
        if options.int8:
            bundle = to_int8(bundle, folder, dataset, validation, serving)
        # A frozen backbone trains on no changed image, which says nothing of those that suit it.
        kinds = KINDS if plan.options.freeze else plan.schedule.augmentations
        if options.views > 1:
            views = choose_views(bundle, dataset, validation, options.views, serving, kinds)
            bundle = with_views(bundle, views, folder)
        familiar = plan.material.rows(Split.TRAINING, familiar_images(plan.setup, len(training)))
        bundle = add_familiarity(
            bundle, dataset, familiar, validation, serving, options.max_unfamiliar
        )
        if options.keep_examples:
            bundle = add_examples(bundle, dataset, training, serving)
        metrics = calibrate_and_report(
            bundle,
            dataset,
            plan.splits,
            serving,
            sweep_images=plan.options.sweep_images,
            show_images=options.show_images,
            succeeds=options.succeeds,
        )
        card = trained_card(
            bundle,
            metrics,
            dataset.source.credit or plan.data_name,
            plan.sizes,
            plan.command,
            difference,
            trained_on_noise="noise" in plan.schedule.augmentations,
            origin=plan.setup.recipe.origin,
        )
        write_atomically(folder / MODEL_CARD, card)
    return metrics


def _export(networks: Sequence[nn.Module], plan: Plan, folder: Path) -> tuple[Bundle, float]:
    """The bundle of them all, and the largest difference of any from torch."""
    dataset, options = plan.dataset, plan.options
    rows = np.array([plan.rows(Split.VALIDATION)[0], plan.rows(Split.TRAINING)[-1]])
    probes = plan.examples(Split.TRAINING).pixels(rows)
    common = dataset.source.classes, plan.preprocessing, probes, plan.samples, options.seed
    task: dict[str, Any] = {"task": options.task, "error_limit": plan.error_limit}
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        exported = []
        for number, network in enumerate(networks):
            place = Path(scratch, str(number)) if number else folder
            place.mkdir(exist_ok=True)
            exported.append(export_network(network, place, *common, **task))
        (first, *others), differences = zip(*exported, strict=True)
        return join_members(first, others), max(differences)


def _fit(plan: Plan, member: int, device: torch.device) -> nn.Sequential:
    if plan.options.members > 1:
        say(f"Member {member + 1} of {plan.options.members}.")
    dataset, checkpoint = plan.dataset, checkpoint_of(plan.options.out, member)
    training, validation = plan.examples(Split.TRAINING), plan.examples(Split.VALIDATION)
    network = trained = plan.setup.build(training, plan.material.task)
    if plan.earlier:
        plan.earlier.load_into(network, dataset.source.classes)
    if plan.options.freeze:
        trained, training, validation = on_features(
            network, training, validation, device, checkpoint.parent
        )
    run = {"data": plan.data_hash, **plan.settings}
    fit(trained, training, validation, plan.schedule, device, checkpoint, run)
    if plan.setup.recipe.half_weights:
        round_to_half(network)
    return network
