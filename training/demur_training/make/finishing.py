"""How training and importing end: with the usual policies and a report."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from demur.bundles import Bundle
from demur.core.policy import Policy
from demur.core.settings import Settings
from demur.models.loading import open_predictor
from demur.models.predictor import Predictor
from demur_training.calibration.evidence import outcome
from demur_training.calibration.inheriting import Succession, inherited_requests
from demur_training.calibration.policies import fit_policies
from demur_training.calibration.promises import withdraw_broken
from demur_training.calibration.usual import store_usual_policies, usual_requests
from demur_training.data import Dataset, Split
from demur_training.data.dataset import Rows
from demur_training.make.measuring import measure
from demur_training.progress import say
from demur_training.reports.files import write_report
from demur_training.reports.metrics import Evaluation, Metrics, independent_rows


def calibrate_and_report(
    bundle: Bundle,
    dataset: Dataset,
    splits: NDArray[np.int8],
    settings: Settings,
    *,
    sweep_images: int,
    show_images: bool,
    succeeds: Succession | None = None,
) -> Metrics:
    """A bundle that `succeeds` another also gets that one's policies, fitted anew."""
    predictor = open_predictor(bundle, settings, require_noise=False)
    guide, rows, test = (
        np.flatnonzero(dataset.settle(splits) == split)
        for split in (Split.VALIDATION, Split.CALIBRATION, Split.TEST)
    )
    requests = usual_requests(predictor, may_promise=not dataset.source.biased)
    earlier = succeeds.bundle if succeeds else None
    if earlier:
        requests |= inherited_requests(earlier, predictor)
    policies = fit_policies(predictor, dataset, guide, rows, requests, succeeds)
    for name, policy in policies.items():
        say(outcome(name, policy))
    store = partial(store_usual_policies, bundle, earlier=earlier)
    predictor = Predictor(store(policies), predictor.settings, predictor.source)
    return write_own_report(predictor, dataset, test, store, sweep_images, show_images).metrics


def write_own_report(
    predictor: Predictor,
    dataset: Dataset,
    rows: Rows,
    store: Callable[[Mapping[str, Policy]], Bundle],
    sweep_images: int,
    show_images: bool,
) -> Evaluation:
    """Write the report that stays in a bundle, and `store` its policies less what that breaks.

    Bundles are passed on and outlive their cases, so this report names no file and shows no case.
    """
    measured = partial(
        measure,
        dataset=replace(dataset, source=dataset.source.without_names()),
        rows=rows,
        sweep_images=sweep_images,
        show_images=show_images and not dataset.cases[rows].any(),
    )
    evaluation, policies = measured(predictor), predictor.bundle.policies
    standing = withdraw_broken(policies, evaluation.seen.take(independent_rows(dataset, rows)))
    if standing != policies and not dataset.reviewed[rows].all():
        before = evaluation.metrics.policies
        evaluation = measured(Predictor(store(standing), predictor.settings, predictor.source))
        # A withdrawn promise stays in the report, with the figures that broke it.
        outcomes = {
            name: replace(found, promises=before[name].promises)
            for name, found in evaluation.metrics.policies.items()
        }
        evaluation = replace(evaluation, metrics=replace(evaluation.metrics, policies=outcomes))
    write_report([evaluation], predictor.bundle.folder)
    return evaluation
