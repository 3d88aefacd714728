"""`demur train`: from labelled images to a calibrated, evaluated bundle."""

import torch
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
from demur_training.fitting.costs import familiar_images
from demur_training.fitting.devices import choose_device
from demur_training.fitting.epochs import Examples, on_features
from demur_training.fitting.fit import CHECKPOINT, fit
from demur_training.fitting.options import TrainOptions
from demur_training.fitting.plan import Plan, describe, make_plan
from demur_training.progress import say
from demur_training.writing import refuse_to_overwrite, staging


def train(options: TrainOptions) -> Metrics:
    refuse_to_overwrite(options.out)
    device = choose_device(options.device)
    plan = make_plan(options)
    describe(plan)
    network = _fit(plan, device)
    if plan.setup.recipe.half_weights:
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
        familiar = plan.material.rows(Split.TRAINING, familiar_images(plan.setup, len(training)))
        bundle = add_familiarity(bundle, dataset.pixels, familiar, validation, serving)
        metrics = calibrate_and_report(
            bundle,
            dataset,
            plan.splits,
            serving,
            sweep_images=plan.options.sweep_images,
            show_images=options.show_images,
            defaults=("risk-2",),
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


def _fit(plan: Plan, device: torch.device) -> nn.Sequential:
    dataset, checkpoint = plan.dataset, plan.options.out / CHECKPOINT
    training, validation = (
        Examples(dataset.pixels, dataset.labels, plan.rows(split))
        for split in (Split.TRAINING, Split.VALIDATION)
    )
    network = trained = plan.setup.build(training, len(dataset.source.classes))
    if plan.earlier:
        plan.earlier.load_into(network, dataset.source.classes)
    if plan.options.freeze:
        trained, training, validation = on_features(
            network, training, validation, device, checkpoint.parent
        )
    run = {"data": plan.data_hash, **plan.settings}
    fit(trained, training, validation, plan.schedule, device, checkpoint, run)
    return network
