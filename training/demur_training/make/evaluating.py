"""`demur evaluate` and `demur compare`."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from demur.bundles import Bundle
from demur.core.errors import DataError
from demur.core.settings import Settings
from demur.models.loading import open_predictor
from demur_training.calibration.storing import replace_policies
from demur_training.data import Source
from demur_training.data.dealing import choose_test_rows
from demur_training.data.history import History
from demur_training.make.finishing import measure, put_to_the_test
from demur_training.options import FinishOptions
from demur_training.reports.files import write_report
from demur_training.reports.metrics import Evaluation
from demur_training.tasks.reading import load_dataset_for


def evaluate(
    bundles: Sequence[Bundle],
    source: Source,
    out: Path,
    settings: Settings,
    *,
    sweep_images: int,
    show_images: bool,
    skip_unreadable: bool,
) -> list[Evaluation]:
    """Measure every bundle on the same images: those that are test images for all of them."""
    out.mkdir(parents=True, exist_ok=True)
    datasets, eligible = [], []
    for bundle in bundles:
        dataset = load_dataset_for(bundle, source, skip_unreadable=skip_unreadable)
        datasets.append(dataset)
        eligible.append(dataset.source_rows[choose_test_rows(dataset, History.of(bundle))])
    shared = functools.reduce(np.intersect1d, eligible)
    if len(shared) == 0:
        raise DataError("These bundles have no test image in common; train them with one --seed.")

    if len(bundles) == 1 and out.samefile(bundles[0].folder):
        predictor = open_predictor(bundles[0], settings, require_noise=False)
        rows = np.searchsorted(datasets[0].source_rows, shared)
        store = functools.partial(replace_policies, bundles[0])
        options = FinishOptions(sweep_images=sweep_images, show_images=show_images)
        evaluations = [put_to_the_test(predictor, datasets[0], rows, options, store)]
        write_report(evaluations, out)
        return evaluations

    evaluations = []
    names = [bundle.name for bundle in bundles]
    for number, (bundle, dataset) in enumerate(zip(bundles, datasets, strict=True), start=1):
        evaluation = measure(
            open_predictor(bundle, settings, require_noise=False),
            dataset,
            np.searchsorted(dataset.source_rows, shared),
            sweep_images,
            show_images,
        )
        if names.count(bundle.name) > 1:
            renamed = replace(evaluation.metrics, model=f"{bundle.name} ({number})")
            evaluation = replace(evaluation, metrics=renamed)
        evaluations.append(evaluation)
    write_report(evaluations, out)
    return evaluations
