"""`demur train`: from labelled images to a finished bundle."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from demur.bundles import MODEL_CARD, MOST_MEMBERS, Bundle
from demur.core.files import write_atomically
from demur.core.settings import Settings, read_settings
from demur_training.data import Split
from demur_training.data.cascades import as_served
from demur_training.data.dataset import Rows
from demur_training.data.dealing import SplitData
from demur_training.data.history import History
from demur_training.data.request import DataRequest
from demur_training.make.cascade import join_cascade
from demur_training.make.finishing import add_checks, add_draws, finish
from demur_training.make.training.budget import familiar_images
from demur_training.make.training.checkpoints import checkpoint_of
from demur_training.make.training.choice import make_plan, plan_second
from demur_training.make.training.epochs import on_features
from demur_training.make.training.fit import fit
from demur_training.make.training.good_parts import train_on_good_parts
from demur_training.make.training.plan import Plan
from demur_training.make.views import KINDS, join_members
from demur_training.networks.devices import choose_device
from demur_training.networks.exporting import export_network, round_to_half
from demur_training.options import FinishOptions, TrainOptions
from demur_training.progress import say
from demur_training.reports.metrics import Metrics
from demur_training.reports.model_card import trained_card
from demur_training.writing import refuse_to_overwrite, staging


def train(options: TrainOptions) -> Metrics:
    refuse_to_overwrite(options.out)
    if options.normal:
        return train_on_good_parts(options)
    device = choose_device(options.device)
    plan = make_plan(options)
    plan.describe()
    networks = [_fit(plan.of_member(n), n, device) for n in range(options.members)]

    with staging(options.out) as folder:
        bundle, difference = _export(networks, plan, folder)
        say(f"Exported; ONNX Runtime matches torch to {difference:.1e}.")
        metrics = _finish(bundle, plan, device)
        card = trained_card(
            Bundle.open(folder),
            metrics,
            plan.images.dataset.source.credit or DataRequest.of(options.data).name,
            plan.sizes,
            plan.command,
            difference,
            trained_on_noise="noise" in plan.augmentations,
            origin=plan.recipe.origin,
        )
        write_atomically(folder / MODEL_CARD, card)
    return metrics


def _fit(plan: Plan, member: int, device: torch.device) -> nn.Sequential:
    if plan.options.members > 1:
        say(f"Member {member + 1} of {plan.options.members}.")
    checkpoint = checkpoint_of(plan.options.out, member)
    training, validation = plan.batches(Split.TRAINING), plan.batches(Split.VALIDATION)
    network = trained = plan.build(training)
    if plan.earlier:
        plan.earlier.load_into(network, plan.images.dataset.source.classes)
    if plan.options.freeze:
        trained, training, validation = on_features(
            network, training, validation, device, checkpoint.parent
        )
    fit(trained, training, validation, plan, device, checkpoint)
    if plan.recipe.half_weights:
        round_to_half(network)
    return network


def _export(networks: Sequence[nn.Module], plan: Plan, folder: Path) -> tuple[Bundle, float]:
    """The bundle of them all, and the largest difference of any from torch."""
    rows = np.array([plan.rows(Split.VALIDATION)[0], plan.rows(Split.TRAINING)[-1]])
    export = partial(
        export_network,
        classes=plan.images.dataset.source.classes,
        preprocessing=plan.images.preprocessing,
        probes=plan.batches(Split.TRAINING).pixels(rows),
        samples=plan.samples,
        seed=plan.options.seed,
        task=plan.task.name,
        error_limit=plan.error_limit,
    )
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        exported = []
        for number, network in enumerate(networks):
            place = Path(scratch, str(number)) if number else folder
            place.mkdir(exist_ok=True)
            exported.append(export(network, place))
        (first, *others), differences = zip(*exported, strict=True)
        return join_members(first, others), max(differences)


def _finish(bundle: Bundle, plan: Plan, device: torch.device) -> Metrics:
    options, images = plan.options, plan.images
    history = History.of(plan.earlier.bundle) if plan.earlier else History.empty()
    # Training images that the run had no time for are recorded too, but the bundle keeps none.
    history = history.adding_splits(images.dataset, images.splits)
    unused = images.splits == Split.TRAINING
    unused[plan.rows(Split.TRAINING)] = False
    data: SplitData = images.moving(unused, Split.LEFT_OUT)
    # torch can have CUDA where ONNX Runtime has not, and the answers are the same.
    settings = read_settings(device="cpu" if options.device == "cpu" else "auto")
    # A frozen backbone trains on no changed image, which says nothing of those that suit it.
    changes = KINDS if options.freeze else plan.augmentations
    if not options.then:
        rows = _check_rows(plan)
        return finish(
            bundle, data, history, options, settings, augmentations=changes, check_rows=rows
        )
    first = add_draws(bundle, data, options, settings, changes)
    first = add_checks(first, data, FinishOptions(), settings, _check_rows(plan))
    with tempfile.TemporaryDirectory(dir=bundle.folder.parent) as scratch:
        second = _train_second(plan_second(plan), Path(scratch), device, settings)
        forms = first.manifest.preprocessing, second.manifest.preprocessing
        data = SplitData(as_served(data.dataset, *forms), data.splits)
        cascade, _ = join_cascade(
            first, second, first.folder, data, settings, options.max_unfamiliar
        )
    return finish(cascade, data, history, replace(options, views=1, int8=False), settings)


def _train_second(plan: Plan, folder: Path, device: torch.device, settings: Settings) -> Bundle:
    say(f"The second model: {plan.label}, at {plan.side} pixels.")
    # Its checkpoint comes after that of any member.
    bundle, _ = _export([_fit(plan, MOST_MEMBERS, device)], plan, folder)
    return add_checks(bundle, plan.images, FinishOptions(), settings, _check_rows(plan))


def _check_rows(plan: Plan) -> Rows:
    return plan.images.subset(Split.TRAINING, familiar_images(plan))
